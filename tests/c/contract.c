/* What tmac.h promises, for the format in argv[1]. Every buffer ends at a page that can't be touched. */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "tmac.h"

#define EXPECT(condition) \
  if (!(condition)) printf("line %d: %s\n", __LINE__, #condition), exit(1)

enum { PAGE = 4096, STACK = 128 << 10, PROMISED_STACK = 32 << 10, THREAD_OVERHEAD = 8 << 10, PAINT = 0xa5 };

static const char *format;
static int group, scale_group, has_offsets;
static float zero;

static void *guarded(size_t size, size_t alignment) {
  const size_t used = (size + alignment - 1) / alignment * alignment, room = (used + PAGE - 1) / PAGE * PAGE;
  char *start = mmap(NULL, room + 2 * PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  EXPECT(start != MAP_FAILED && !mprotect(start + PAGE, room, PROT_READ | PROT_WRITE));
  return start + PAGE + room - used;
}

static float *floats(size_t count, int modulus) {
  float *values = guarded(count * sizeof(float), sizeof(float));
  for (size_t i = 0; i < count; i++) values[i] = (float)(rand() % modulus);
  return values;
}

static uint8_t *bits(size_t count) {
  uint8_t *values = guarded(count, 1);
  for (size_t i = 0; i < count; i++) values[i] = rand() & 1;
  return values;
}

static void run(int64_t outputs, int64_t inputs, int64_t batch) {
  tmac_layer layer, other;
  EXPECT(tmac_find(format, outputs, inputs, 1, &layer) == TMAC_OK);
  const size_t groups = outputs * ((inputs + group - 1) / group), scales = outputs * ((inputs + scale_group - 1) / scale_group);
  const size_t size = tmac_packed_size(&layer), room = tmac_workspace_size(&layer, batch), y_size = batch * outputs * sizeof(float);
  tmac_source source = {bits(outputs * inputs), floats(scales, 4), NULL, zero, has_offsets ? floats(scales, 3) : NULL,
                        bits(groups), bits(groups), floats(16, 100)};
  char *packed = guarded(size, tmac_alignment()), *workspace = guarded(room, tmac_alignment());
  float *x = floats(batch * inputs, 9), *y = floats(batch * outputs, 1), *again = floats(batch * outputs, 1);

  EXPECT(tmac_pack(&layer, &source, packed, size - 1) == TMAC_ERROR_SIZE);
  EXPECT(tmac_bind(&layer, packed, size, NULL, NULL) == TMAC_ERROR_LAYOUT);
  EXPECT(tmac_pack(&layer, &source, packed, size) == TMAC_OK);
  EXPECT(tmac_matmul(&layer, x, batch, y, workspace, room, NULL) == TMAC_ERROR_ARGUMENT);
  EXPECT(tmac_bind(&layer, packed, size - 1, NULL, NULL) == TMAC_ERROR_SIZE);
  EXPECT(tmac_bind(&layer, packed + 4, size, NULL, NULL) == TMAC_ERROR_ALIGNMENT);
  EXPECT(tmac_find(format, outputs + 1, inputs, 1, &other) == TMAC_OK);
  EXPECT(tmac_bind(&other, packed, size, NULL, NULL) == TMAC_ERROR_LAYOUT);
  EXPECT(tmac_bind(&layer, packed, size, floats(outputs, 5), NULL) == TMAC_OK);

  EXPECT(tmac_matmul(&layer, x, batch, y, workspace, room - 1, NULL) == TMAC_ERROR_SIZE);
  EXPECT(tmac_matmul(&layer, x, batch, y, workspace + 4, room, NULL) == TMAC_ERROR_ALIGNMENT);
  EXPECT(tmac_matmul(&layer, (float *)((char *)x + 1), batch, y, workspace, room, NULL) == TMAC_ERROR_ALIGNMENT);
  EXPECT(tmac_matmul(&layer, x, -1, y, workspace, room, NULL) == TMAC_ERROR_ARGUMENT);
  EXPECT(tmac_accumulate(&layer, workspace, room, batch, 0, outputs, y, outputs) == TMAC_ERROR_TABLES);
  EXPECT(tmac_matmul(&layer, x, batch, y, workspace, room, NULL) == TMAC_OK);

  /* The two halves, a token and a tile at a time, last first. */
  memset(workspace, 0, room);
  for (int64_t token = batch; token--;) EXPECT(tmac_precompute(&layer, x, inputs, batch, token, 1, workspace, room) == TMAC_OK);
  for (int64_t first = 0; first < outputs; first += layer.output_tile) {
    const int64_t count = outputs - first < layer.output_tile ? outputs - first : layer.output_tile;
    EXPECT(tmac_accumulate(&layer, workspace, room, batch, first, count, again, outputs) == TMAC_OK);
  }
  for (int64_t i = 0; i < batch * outputs; i++) EXPECT(__builtin_fabsf(again[i] - y[i]) <= 1e-4f * (__builtin_fabsf(y[i]) + 1000));
  EXPECT(tmac_accumulate(&layer, workspace, room, batch, 0, outputs + 1, again, outputs) == TMAC_ERROR_ARGUMENT);

  float *both = floats(batch * (inputs > outputs ? inputs : outputs), 1);
  memcpy(both, x, batch * inputs * sizeof(float));
  EXPECT(tmac_matmul(&layer, both, batch, both, workspace, room, NULL) == TMAC_OK && !memcmp(both, y, y_size));
}

static void *run_all(void *unused) {
  const int64_t shapes[][2] = {{1, 1}, {33, 100}, {256, 512}, {307, 1001}}, batches[] = {1, 2, 7, 16, 63};
  for (int shape = 0; shape < 4; shape++)
    for (int batch = 0; batch < 5; batch++) run(shapes[shape][0], shapes[shape][1], batches[batch]);
  return unused;
}

int main(int argc, char **argv) {
  EXPECT(argc == 6);
  format = argv[1], group = atoi(argv[2]), scale_group = atoi(argv[3]), has_offsets = atoi(argv[4]), zero = atoi(argv[5]);
  tmac_layer layer;
  EXPECT(tmac_find("w9g1", 8, 8, 1, &layer) == TMAC_ERROR_FORMAT && !tmac_packed_size(&layer) && !tmac_target(&layer));
  EXPECT(tmac_find(format, 0, 8, 1, &layer) == TMAC_ERROR_ARGUMENT);

  unsigned char *stack = memset(guarded(STACK, PAGE), PAINT, STACK);
  pthread_attr_t attributes;
  pthread_t thread;
  EXPECT(!pthread_attr_init(&attributes) && !pthread_attr_setstack(&attributes, stack, STACK));
  EXPECT(!pthread_create(&thread, &attributes, run_all, NULL) && !pthread_join(thread, NULL));
  for (int i = 0; i < STACK - PROMISED_STACK - THREAD_OVERHEAD; i++) EXPECT(stack[i] == PAINT);
  return 0;
}
