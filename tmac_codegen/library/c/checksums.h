/* The CRC-32 that zlib computes, with no instruction that needs a test of the CPU.
 *
 * The CRC's polynomial divides x^300 + x^155 + x^117 + x^89 + 1, and so every square of that, up to the one whose
 * exponents count 64-bit words. A word can therefore be dropped, if it is added to the words 145, 183, 211 and 300 places
 * later. That takes only vector XORs, and leaves the last 300 words for the usual table. */
#pragma once
#include <stddef.h>
#include <stdint.h>

enum { CRC_REACH = 300, CRC_CHUNK = 2048 }; /* in words */
typedef uint64_t __attribute__((aligned(1), may_alias)) crc_word;

static inline uint32_t crc_of_bytes(const uint32_t *table, uint32_t crc, const uint8_t *bytes, size_t size) {
  for (size_t i = 0; i < size; i++) crc = crc >> 8 ^ table[(crc ^ bytes[i]) & 0xff];
  return crc;
}

/* What a word receives from those dropped before it. `dropped` starts CRC_REACH words earlier. */
static inline uint64_t crc_carried(const uint64_t *dropped) { return dropped[0] ^ dropped[89] ^ dropped[117] ^ dropped[155]; }

/* Extends `crc`, which is 0 at first, as `zlib.crc32(data, crc)` does. */
static __attribute__((noinline, unused)) uint32_t crc_add(uint32_t crc, const void *data, size_t size) {
  uint32_t table[256];
  for (uint32_t byte = 0; byte < 256; byte++) {
    table[byte] = byte;
    for (int bit = 0; bit < 8; bit++) table[byte] = table[byte] >> 1 ^ (table[byte] & 1 ? 0xedb88320 : 0);
  }
  if (size / 8 < CRC_REACH) return ~crc_of_bytes(table, ~crc, data, size);

  const crc_word *words = data;
  uint64_t dropped[CRC_REACH + CRC_CHUNK];
  for (int i = 0; i < CRC_REACH; i++) dropped[i] = 0;
  dropped[0] = ~crc; /* which only the first word receives */
  for (size_t left = size / 8 - CRC_REACH, count; left; left -= count, words += count) {
    count = left < CRC_CHUNK ? left : CRC_CHUNK;
    for (size_t i = 0; i < count; i++) dropped[CRC_REACH + i] = words[i] ^ crc_carried(dropped + i);
    for (int i = 0; i < CRC_REACH; i++) dropped[i] = dropped[count + i];
  }
  for (int i = 0; i < CRC_REACH; i++) { /* these words stay, so they pass nothing on */
    dropped[CRC_REACH + i] = 0;
    dropped[i] = words[i] ^ crc_carried(dropped + i);
  }
  crc = crc_of_bytes(table, 0, (const uint8_t *)dropped, 8 * CRC_REACH);
  return ~crc_of_bytes(table, crc, (const uint8_t *)(words + CRC_REACH), size % 8);
}
