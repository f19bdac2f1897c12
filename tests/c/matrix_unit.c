/* A caller with state of its own, around products on SME. It is built against a bundle with Q4_0. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>

#include "tmac.h"

#define EXPECT(condition) ((condition) ? (void)0 : (printf("line %d: %s\n", __LINE__, #condition), exit(1)))
#define SME(code) ".arch armv9-a+sme\n" code

enum { OUTPUTS = 128, INPUTS = 256, BATCH = 64, SLICES = 64, SET_STREAMING_LENGTH = 63, ZA_IS_ON = 2 };

static uint8_t codes[OUTPUTS * INPUTS], za[SLICES][64], saved[SLICES][64], seen[SLICES][64];
static float scales[OUTPUTS * INPUTS / 32], x[BATCH * INPUTS], y[BATCH * OUTPUTS], expected[BATCH * OUTPUTS];
static _Alignas(64) char packed[1 << 16], workspace[1 << 17];
static _Alignas(16) struct {
  void *buffer;
  uint16_t slices, reserved[3];
} block = {saved, SLICES};
static tmac_layer layer;

static void multiply(int matrix_threads, float *into) {
  memset(into, 0, sizeof y);
  EXPECT(tmac_set_matrix_threads(&layer, matrix_threads) == TMAC_OK);
  EXPECT(tmac_matmul(&layer, x, BATCH, into, workspace, sizeof workspace, NULL) == TMAC_OK);
}

static uint64_t modes(void) {
  uint64_t value;
  __asm__ volatile(SME("mrs %0, SVCR") : "=r"(value));
  return value;
}

static void *lazy_save(void) {
  void *value;
  __asm__ volatile(SME("mrs %0, TPIDR2_EL0") : "=r"(value));
  return value;
}

static void leave_za_dormant(void) {
  __asm__ volatile(SME("smstart za"));
  for (int i = 0; i < SLICES; i++) __asm__ volatile(SME("mov w12, %w0\n ldr za[w12, 0], [%1]") ::"r"(i), "r"(za[i]) : "x12", "memory");
  __asm__ volatile(SME("msr TPIDR2_EL0, %0") ::"r"(&block) : "memory");
}

static int za_is_untouched(void) {
  if (modes() != ZA_IS_ON || lazy_save() != &block) return 0;
  for (int i = 0; i < SLICES; i++) __asm__ volatile(SME("mov w12, %w0\n str za[w12, 0], [%1]") ::"r"(i), "r"(seen[i]) : "x12", "memory");
  return !memcmp(seen, za, sizeof za);
}

int main(void) {
  for (size_t i = 0; i < sizeof codes; i++) codes[i] = rand() % 16, scales[i / 32] = (rand() % 64 + 1) / 64.0f;
  for (int i = 0; i < BATCH * INPUTS; i++) x[i] = rand() % 1000 / 500.0f - 1, za[i / 64 % SLICES][i % 64] = rand();
  const tmac_source source = {.codes = codes, .scales = scales, .zero = 8};
  EXPECT(tmac_find("Q4_0", OUTPUTS, INPUTS, 1, &layer) == TMAC_OK);
  EXPECT(tmac_pack(&layer, &source, packed, sizeof packed) == TMAC_OK);
  EXPECT(tmac_bind(&layer, packed, sizeof packed, NULL, NULL) == TMAC_OK);
  puts(tmac_target(&layer));
  EXPECT(tmac_matmul(&layer, x, BATCH, expected, workspace, sizeof workspace, NULL) == TMAC_OK);
  if (tmac_matrix_threads(&layer) < 0) return tmac_set_matrix_threads(&layer, 1) != TMAC_ERROR_NO_UNIT;
  EXPECT(tmac_matrix_threads(&layer) == 0);

  /* The registers that a callee must keep, and the flags of floating-point errors. */
  register double d8 __asm__("d8") = 1.5, d15 __asm__("d15") = -2.5;
  uint64_t flags;
  __asm__ volatile("msr FPSR, xzr" : "+w"(d8), "+w"(d15));
  multiply(1, y);
  __asm__ volatile("mrs %2, FPSR" : "+w"(d8), "+w"(d15), "=r"(flags));
  EXPECT(d8 == 1.5 && d15 == -2.5 && !(flags & 7) && !modes());
  EXPECT(!memcmp(y, expected, sizeof y));

  /* Untuned, ZA is left alone. Once it is wanted, what lay there is saved first. */
  leave_za_dormant();
  tmac_layer untuned;
  EXPECT(tmac_find("Q4_0", OUTPUTS, INPUTS, 1, &untuned) == TMAC_OK);
  EXPECT(tmac_bind(&untuned, packed, sizeof packed, NULL, NULL) == TMAC_OK);
  EXPECT(tmac_matmul(&untuned, x, BATCH, y, workspace, sizeof workspace, NULL) == TMAC_OK && za_is_untouched());
  block.reserved[1] = 1; /* as a later ABI might */
  multiply(1, y);
  EXPECT(za_is_untouched() && !memcmp(y, expected, sizeof y));
  block.reserved[1] = 0;
  multiply(1, y);
  EXPECT(!modes() && !lazy_save() && !memcmp(saved, za, sizeof za) && !memcmp(y, expected, sizeof y));

  /* A thread may change its length after the layer was found. */
  EXPECT(prctl(SET_STREAMING_LENGTH, 32) == 32);
  multiply(1, y);
  EXPECT(!memcmp(y, expected, sizeof y));
  puts("used the unit");
  return 0;
}
