/* Vectors of 16 bytes, in the compiler's own portable notation. Each lane works on a different GGUF block. */
#pragma once
#include <stdint.h>

/* For a function whose loops and shifts should be compiled anew for each call's constant arguments. */
#define SPECIALISED __attribute__((always_inline)) static inline

enum { LANES = 16 };
typedef uint8_t lanes __attribute__((vector_size(LANES), aligned(1), may_alias));

/* Not every CPU can shift bytes, so these shift whole words. No set bit may cross from one lane to the next. */
typedef uint32_t lane_words __attribute__((vector_size(LANES)));
static inline lanes up(lanes values, int shift) { return (lanes)((lane_words)values << shift); }
static inline lanes bits_of(lanes values, int first, lanes mask) { return (lanes)((lane_words)values >> first) & mask; }

static inline uint8_t *lane_of(lanes *vector, int lane) { return (uint8_t *)vector + lane; }
static inline lanes splat(int value) { return (lanes){0} + (uint8_t)value; }
static inline lanes low_mask(int bits) { return (lanes)((lane_words){0} + 0x01010101u * ((1u << bits) - 1)); }

static inline int any(lanes values) {
  const lane_words words = (lane_words)values;
  return (words[0] | words[1] | words[2] | words[3]) != 0;
}

/* Transposes 16 by 16 bytes: byte j of vector i becomes byte i of vector j. */
SPECIALISED void transpose(lanes square[LANES]) {
#pragma clang loop unroll(full)
  for (int round = 0; round < 4; round++) {
    lanes next[LANES];
#pragma clang loop unroll(full)
    for (int i = 0; i < LANES / 2; i++) {
      const lanes a = square[i], b = square[i + LANES / 2];
      next[2 * i] = __builtin_shufflevector(a, b, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
      next[2 * i + 1] = __builtin_shufflevector(a, b, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31);
    }
#pragma clang loop unroll(full)
    for (int i = 0; i < LANES; i++) square[i] = next[i];
  }
}
