/* Tells damaged or different bytes from the expected ones, as fast as memory is read. fingerprint.py is the same. */
#pragma once
#include "system.h"

static uint64_t mixed(uint64_t word, uint64_t place) {
  word = (word + place * 0x9E3779B97F4A7C15) * 0xD6E8FEB86659FD93;
  return (word ^ word >> 32) * 0xD6E8FEB86659FD93;
}

static uint64_t fingerprint(const char *data, size_t size) {
  uint64_t sum = size, word;
  for (size_t place = 0; place < size / 8; place++) memcpy(&word, data + 8 * place, 8), sum += mixed(word, place);
  if (size % 8) word = 0, memcpy(&word, data + size / 8 * 8, size % 8), sum += mixed(word, size / 8);
  return sum;
}
