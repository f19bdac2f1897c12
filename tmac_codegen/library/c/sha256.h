/* SHA-256 (FIPS 180-4). A layout's id is this hash of its description, and a file has no other check on that text. */
#pragma once
#include <stdint.h>

typedef struct {
  uint32_t state[8], words[16];
  uint64_t length;
} sha256;

static inline uint32_t turned(uint32_t word, int by) { return word >> by | word << (32 - by); }

static inline void sha256_start(sha256 *s) {
  static const uint32_t FIRST[8] = {
      0x6a09e667, 0xbb67ae85, 0x3c6ef372, 0xa54ff53a, 0x510e527f, 0x9b05688c, 0x1f83d9ab, 0x5be0cd19};
  for (int i = 0; i < 8; i++) s->state[i] = FIRST[i], s->words[i] = s->words[i + 8] = 0;
  s->length = 0;
}

static __attribute__((noinline, unused)) void sha256_add(sha256 *s, int byte) {
  static const uint32_t ROUNDS[64] = {
      0x428a2f98, 0x71374491, 0xb5c0fbcf, 0xe9b5dba5, 0x3956c25b, 0x59f111f1, 0x923f82a4, 0xab1c5ed5,
      0xd807aa98, 0x12835b01, 0x243185be, 0x550c7dc3, 0x72be5d74, 0x80deb1fe, 0x9bdc06a7, 0xc19bf174,
      0xe49b69c1, 0xefbe4786, 0x0fc19dc6, 0x240ca1cc, 0x2de92c6f, 0x4a7484aa, 0x5cb0a9dc, 0x76f988da,
      0x983e5152, 0xa831c66d, 0xb00327c8, 0xbf597fc7, 0xc6e00bf3, 0xd5a79147, 0x06ca6351, 0x14292967,
      0x27b70a85, 0x2e1b2138, 0x4d2c6dfc, 0x53380d13, 0x650a7354, 0x766a0abb, 0x81c2c92e, 0x92722c85,
      0xa2bfe8a1, 0xa81a664b, 0xc24b8b70, 0xc76c51a3, 0xd192e819, 0xd6990624, 0xf40e3585, 0x106aa070,
      0x19a4c116, 0x1e376c08, 0x2748774c, 0x34b0bcb5, 0x391c0cb3, 0x4ed8aa4a, 0x5b9cca4f, 0x682e6ff3,
      0x748f82ee, 0x78a5636f, 0x84c87814, 0x8cc70208, 0x90befffa, 0xa4506ceb, 0xbef9a3f7, 0xc67178f2};
  uint32_t *w = s->words, v[8];
  w[s->length / 4 % 16] = w[s->length / 4 % 16] << 8 | (uint8_t)byte;
  if (++s->length % 64) return;
  for (int i = 0; i < 8; i++) v[i] = s->state[i];
  for (int round = 0; round < 64; round++) {
    const uint32_t early = w[(round + 1) % 16], late = w[(round + 14) % 16], a = v[0], e = v[4];
    if (round >= 16)
      w[round % 16] += (turned(early, 7) ^ turned(early, 18) ^ early >> 3) + w[(round + 9) % 16] +
                       (turned(late, 17) ^ turned(late, 19) ^ late >> 10);
    const uint32_t sum = v[7] + (turned(e, 6) ^ turned(e, 11) ^ turned(e, 25)) + ((e & v[5]) ^ (~e & v[6])) +
                         ROUNDS[round] + w[round % 16];
    const uint32_t rest = (turned(a, 2) ^ turned(a, 13) ^ turned(a, 22)) + ((a & v[1]) ^ (a & v[2]) ^ (v[1] & v[2]));
    for (int i = 7; i; i--) v[i] = v[i - 1];
    v[4] += sum, v[0] = sum + rest;
  }
  for (int i = 0; i < 8; i++) s->state[i] += v[i];
}

/* The digest's first eight bytes, the first lowest. */
static inline uint64_t sha256_finish(sha256 *s) {
  const uint64_t bits = 8 * s->length;
  for (sha256_add(s, 0x80); s->length % 64 != 56;) sha256_add(s, 0);
  for (int shift = 56; shift >= 0; shift -= 8) sha256_add(s, (uint8_t)(bits >> shift));
  return __builtin_bswap64((uint64_t)s->state[0] << 32 | s->state[1]);
}
