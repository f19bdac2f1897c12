/* It knows no block type: it follows the table. Blocks are transposed first, so that raw[i] is byte i of all 16. */
#include "gguf.h"

enum { HALF_SIGN = 0x8000, HALF_INFINITY = 0x7c00, HALF_EXPONENT_ONE = 0x0400 };

/* Our scale, from the one that the block stores. */
static unsigned our_scale(int coding, unsigned stored) {
  if (coding == SCALE_EXPONENT) { /* 2^(exponent - 128) in bfloat16, where the two least are subnormal */
    const unsigned exponent = stored & 0xff;
    return exponent < 2 ? 0x20u << exponent : (exponent - 1) << 7;
  }
  unsigned size = stored & ~HALF_SIGN;
  size += size < HALF_EXPONENT_ONE ? size : HALF_EXPONENT_ONE; /* to double it; a subnormal has no exponent to raise */
  return (stored & HALF_SIGN) | (size < HALF_INFINITY ? size : HALF_INFINITY);
}

/* The inverse, for a scale that the block can store. */
static unsigned stored_scale(int coding, unsigned ours) {
  if (coding == SCALE_EXPONENT) return ours < 0x80 ? ours >> 6 : (ours >> 7) + 1;
  const unsigned size = ours & ~HALF_SIGN;
  return (ours & HALF_SIGN) | (size < 2 * HALF_EXPONENT_ONE ? size / 2 : size - HALF_EXPONENT_ONE);
}

static int has_coded_scale(const tmac_gguf_type *type) {
  return type->scale_coding == SCALE_HALVED || type->scale_coding == SCALE_EXPONENT;
}

static unsigned scale_in(const lanes *items, int lane) { return items[AT_SCALE][lane] | items[AT_SCALE + 1][lane] << 8; }

static void set_scale(lanes *items, int lane, unsigned scale) {
  *lane_of(items + AT_SCALE, lane) = (uint8_t)scale;
  *lane_of(items + AT_SCALE + 1, lane) = (uint8_t)(scale >> 8);
}

SPECIALISED void read_runs(const tmac_gguf_part part, const lanes *raw, lanes *items, int per_byte, int is_first) {
  const lanes mask = low_mask(per_byte == 1 ? part.width : 8 / per_byte), flip = splat(part.flip);
  for (const lanes *end = raw + part.size; raw < end; items += (per_byte - 1) * part.run)
    for (int i = 0; i < part.run; i++, items++) {
      const lanes byte = *raw++ ^ flip;
      for (int place = 0; place < per_byte; place++) {
        const lanes bits = bits_of(byte, per_byte == 1 ? part.shift : 8 / per_byte * place, mask);
        lanes *item = items + place * part.run;
        *item = is_first ? bits : *item | up(bits, part.first_bit);
      }
    }
}

SPECIALISED void read_places(const tmac_gguf_part part, const lanes *raw, lanes *items, int per_byte) {
  if (part.first_bit)
    read_runs(part, raw, items, per_byte, 0);
  else
    read_runs(part, raw, items, per_byte, 1);
}

static void read_bits(const tmac_gguf_part part, const lanes *raw, lanes *items) {
  switch (part.per_byte) {
    case 1: read_places(part, raw, items, 1); break;
    case 2: read_places(part, raw, items, 2); break;
    case 4: read_places(part, raw, items, 4); break;
    default: read_places(part, raw, items, 8);
  }
}

static void write_bits(const tmac_gguf_part part, const lanes *items, lanes *raw) {
  const lanes mask = low_mask(part.width);
  for (int start = 0; start < part.size; start += part.run)
    for (int place = 0; place < part.per_byte; place++)
      for (int i = 0; i < part.run; i++)
        raw[start + i] |= up(bits_of(*items++, part.first_bit, mask), part.shift + place * part.width);
  for (int i = 0; i < part.size; i++) raw[i] ^= splat(part.flip);
}

static void read_scattered(const tmac_gguf_part part, const lanes *raw, lanes *items) {
  for (int i = 0; i < part.size; i++) {
    const int byte = part.starts[i] >> 3, shift = part.starts[i] & 7, beyond = shift + part.width - 8;
    items[i] = bits_of(raw[byte], shift, low_mask(beyond > 0 ? 8 - shift : part.width));
    if (beyond > 0) items[i] |= up(raw[byte + 1] & low_mask(beyond), 8 - shift);
  }
}

static void write_scattered(const tmac_gguf_part part, const lanes *items, lanes *raw) {
  for (int i = 0; i < part.size; i++) {
    const int byte = part.starts[i] >> 3, shift = part.starts[i] & 7, beyond = shift + part.width - 8;
    raw[byte] |= up(items[i] & low_mask(beyond > 0 ? 8 - shift : part.width), shift);
    if (beyond > 0) raw[byte + 1] |= bits_of(items[i], 8 - shift, low_mask(beyond));
  }
}

/* 1 where a byte has an odd number of bits set. */
static lanes parity(lanes bytes) {
  for (int shift = 4; shift; shift /= 2) bytes ^= bits_of(bytes, shift, low_mask(shift));
  return bytes & 1;
}

static void read_trits(const tmac_gguf_part part, const lanes *raw, lanes *codes) {
  for (int i = 0; i < part.size; i++) {
    lanes fraction = raw[i];
    for (int digit = 0; digit < part.per_byte; digit++, fraction *= 3) /* a true comparison is -1 */
      codes[digit * part.size + i] = -(lanes)(fraction > 85) - (lanes)(fraction > 170);
  }
}

/* The least fraction that starts with these digits, which is the one that ggml writes. Returns 0 if one is no trit. */
static int write_trits(const tmac_gguf_part part, const lanes *codes, lanes *raw) {
  lanes too_large = {0};
  for (int i = 0; i < part.size; i++) {
    lanes number = {0};
    for (int digit = 0; digit < 5; digit++) {
      const lanes code = digit < part.per_byte ? codes[digit * part.size + i] : splat(0);
      number = number * 3 + code, too_large |= (lanes)(code > 2);
    }
    for (int lane = 0; lane < LANES; lane++) *lane_of(raw + i, lane) = (uint8_t)((number[lane] * 256 + 242) / 243);
  }
  return !any(too_large);
}

/* Blocks are transposed in squares of 16 bytes. The last square steps back, to end where the block does. */
static int square_start(const tmac_gguf_type *type, int at) { return at + LANES > type->bytes ? type->bytes - LANES : at; }

void tmac_gguf_split(const tmac_gguf_type *type, const uint8_t *const blocks[LANES], lanes items[ITEMS]) {
  lanes raw[MAX_BLOCK_BYTES];
  for (int at = 0; at < type->bytes; at += LANES) {
    const int start = square_start(type, at);
    lanes square[LANES];
    for (int lane = 0; lane < LANES; lane++) square[lane] = *(const lanes *)(blocks[lane] + start);
    transpose(square);
    for (int i = 0; i < LANES; i++) raw[start + i] = square[i];
  }
  items[AT_SCALE + 1] = splat(0); /* a stored scale may have only one byte */
  for (const tmac_gguf_part *part = type->parts; part < type->parts + type->part_count; part++)
    if (part->is_trits)
      read_trits(*part, raw + part->at, items + part->first_item);
    else if (part->starts)
      read_scattered(*part, raw, items + part->first_item);
    else
      read_bits(*part, raw + part->at, items + part->first_item);
  for (int i = AT_FLAGS; type->even_flags && i < ITEMS; i++) items[i] |= up(parity(items[i]), 7);
  for (int i = AT_SCALE; type->scale_coding == SCALE_UE4M3 && i < AT_OFFSET; i++) items[i] &= (lanes)(items[i] != 0x7f) & 0x7f;
  if (!has_coded_scale(type)) return;
  for (int lane = 0; lane < LANES; lane++) set_scale(items, lane, our_scale(type->scale_coding, scale_in(items, lane)));
}

int tmac_gguf_join(const tmac_gguf_type *type, lanes items[ITEMS], uint8_t *blocks, int count) {
  for (int i = AT_FLAGS; type->even_flags && i < ITEMS; i++)
    if (any(parity(items[i]))) return 0;
  for (int i = AT_SCALE; type->scale_coding == SCALE_UE4M3 && i < AT_OFFSET; i++) items[i] |= (lanes)(items[i] == 0x7f);
  for (int lane = 0; has_coded_scale(type) && lane < count; lane++) {
    const unsigned ours = scale_in(items, lane), stored = stored_scale(type->scale_coding, ours);
    if (our_scale(type->scale_coding, stored) != ours) return 0;
    set_scale(items, lane, stored);
  }
  lanes raw[MAX_BLOCK_BYTES];
  for (int i = 0; i < type->bytes; i++) raw[i] = splat(0);
  for (const tmac_gguf_part *part = type->parts; part < type->parts + type->part_count; part++)
    if (part->starts)
      write_scattered(*part, items + part->first_item, raw);
    else if (!part->is_trits)
      write_bits(*part, items + part->first_item, raw + part->at);
    else if (!write_trits(*part, items + part->first_item, raw + part->at))
      return 0;
  for (int at = 0; at < type->bytes; at += LANES) {
    const int start = square_start(type, at);
    lanes square[LANES];
    for (int i = 0; i < LANES; i++) square[i] = raw[start + i];
    transpose(square);
    for (int lane = 0; lane < count; lane++) *(lanes *)(blocks + lane * type->bytes + start) = square[lane];
  }
  return 1;
}
