/* Quantises a layer to 4 bits, packs it, runs it on two threads, and compares with plain floats.
 *
 *   tmac export w4g32:1024x4096 -o out
 *   cc -O2 -Iout examples/layer.c out/libtmac.a -lm -o layer && ./layer
 */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "tmac.h"

enum { OUTPUTS = 1024, INPUTS = 4096, GROUP = 32, GROUPS = INPUTS / GROUP, ZERO = 8, BATCH = 3, THREADS = 2 };

static uint8_t codes[OUTPUTS][INPUTS];
static float scales[OUTPUTS][GROUPS], x[BATCH][INPUTS], y[BATCH][OUTPUTS];

static void check(int error) {
  if (error == TMAC_OK) return;
  fprintf(stderr, "tmac: %s\n", tmac_error_text(error));
  exit(1);
}

static float noise(void) { return (float)rand() / (float)RAND_MAX - 0.5f; }

#ifdef _WIN32
#include <malloc.h>
#define aligned_alloc(alignment, size) _aligned_malloc(size, alignment)
#define free _aligned_free
#endif

static void *aligned(size_t size) {
  const size_t unit = tmac_alignment();
  return aligned_alloc(unit, (size + unit - 1) / unit * unit);
}

static void quantise_random_weights(const tmac_layer *layer) {
  for (int o = 0; o < OUTPUTS; o++)
    for (int g = 0; g < GROUPS; g++) {
      float dense[GROUP], peak = 0;
      for (int i = 0; i < GROUP; i++) peak = fmaxf(peak, fabsf(dense[i] = noise()));
      /* Packing never rounds, so take a scale that the format can hold. */
      const float scale = scales[o][g] = tmac_round_scale(layer, peak / (ZERO - 1));
      for (int i = 0; i < GROUP; i++) codes[o][g * GROUP + i] = (uint8_t)(ZERO + lrintf(dense[i] / scale));
    }
}

int main(void) {
  tmac_layer layer;
  check(tmac_find("w4g32", OUTPUTS, INPUTS, THREADS, &layer));
  quantise_random_weights(&layer);
  for (int t = 0; t < BATCH; t++)
    for (int i = 0; i < INPUTS; i++) x[t][i] = noise();

  const size_t packed_size = tmac_packed_size(&layer), workspace_size = tmac_workspace_size(&layer, BATCH);
  void *packed = aligned(packed_size), *workspace = aligned(workspace_size);
  const tmac_source source = {.codes = &codes[0][0], .scales = &scales[0][0], .zero = ZERO};
  check(tmac_pack(&layer, &source, packed, packed_size));
  check(tmac_bind(&layer, packed, packed_size, NULL, NULL));

  tmac_pool *pool;
  check(tmac_pool_create(THREADS, &pool));
  check(tmac_matmul(&layer, &x[0][0], BATCH, &y[0][0], workspace, workspace_size, pool));
  tmac_pool_destroy(pool);

  double error = 0, size = 0;
  for (int t = 0; t < BATCH; t++)
    for (int o = 0; o < OUTPUTS; o++) {
      double exact = 0;
      for (int i = 0; i < INPUTS; i++) exact += (double)scales[o][i / GROUP] * (codes[o][i] - ZERO) * x[t][i];
      error += (y[t][o] - exact) * (y[t][o] - exact), size += exact * exact;
    }
  printf("%s kernels, NMSE %.1e\n", tmac_target(&layer), error / size);
  free(packed), free(workspace);
  return !(error / size < 1.2e-4);
}
