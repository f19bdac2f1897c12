/* Reads packed weights back, a few of one row's at a time. Like the packer, it follows a layout's description. */
#pragma once
#include "reals.h"

enum { WINDOW = 256 }; /* the most inputs that are read at once */

typedef struct {
  const layout *layout;
  const uint8_t *block;
  int row;        /* in the block */
  int64_t record;
} cursor;

/* At the first record of one output of packed weights. */
static inline cursor row_cursor(const layout *l, const void *packed, int64_t bytes_of_block, int64_t output) {
  return (cursor){l, (const uint8_t *)packed + HEADER_BYTES + output / l->rows * bytes_of_block, (int)(output % l->rows), 0};
}

static inline int has_field(const layout *l, int field) {
  for (int i = 0; i < l->piece_count; i++)
    if (l->pieces[i].field == field) return 1;
  return 0;
}

static inline const uint8_t *start_of(const cursor *c, const piece *p) {
  return c->block + p->offset + (p->per_block ? 0 : c->record * c->layout->record_bytes);
}

/* Items of any field but the codes. Those of a field that the layout lacks are 0. */
static __attribute__((noinline)) void get_items(const cursor *c, int field, int first, int count, uint32_t *items) {
  for (int i = 0; i < count; i++) items[i] = 0;
  for (const piece *p = c->layout->pieces; p < c->layout->pieces + c->layout->piece_count; p++) {
    if (p->field != field) continue;
    const uint8_t *start = start_of(c, p);
    for (int i = 0; i < count; i++) {
      const int32_t at = p->row_at[c->row] + p->item_at[first + i];
      uint64_t bits = 0;
      for (int byte = 0; 8 * byte < (at & 7) + p->bits; byte++) bits |= (uint64_t)start[(at >> 3) + byte] << 8 * byte;
      items[i] |= (uint32_t)(bits >> (at & 7) & (((uint64_t)1 << p->bits) - 1)) << p->first_bit;
    }
  }
}

static inline uint32_t get_item(const cursor *c, int field, int item) {
  uint32_t value;
  return get_items(c, field, item, 1, &value), value;
}

static inline float get_real(const cursor *c, int field) {
  return from_real(field == FACTORS ? FLOAT32 : c->layout->real, get_item(c, field, 0));
}

/* Unless the format's is constant. */
static inline float get_zero(const cursor *c) {
  return c->layout->zeros == INTEGER ? (float)get_item(c, ZEROS, 0) : get_real(c, ZEROS);
}

static inline int get_sub(const cursor *c, int field, int group) {
  return (int)((get_item(c, field, group) & 0xff) << c->layout->sub_odd) + c->layout->sub_lowest;
}

static inline float get_codebook(const cursor *c, int code) { return (float)get_item(c, CODEBOOK, code) - CODEBOOK_BIAS; }

static inline void get_plain_codes(const cursor *c, int first, int count, uint8_t *codes) {
  uint32_t fours[WINDOW / 4];
  const int length = (count + 3) / 4;
  for (int i = 0; i < length; i++) fours[i] = 0;
  for (const piece *p = c->layout->pieces; p < c->layout->pieces + c->layout->piece_count; p++) {
    if (p->field != CODES) continue;
    const uint8_t *start = start_of(c, p);
    const int32_t row = p->row_at[c->row], *items = p->item_at + first / 4;
    const uint32_t mask = 0x01010101u * ((1 << p->bits) - 1);
    for (int i = 0; !p->planes && i < length; i++) {
      const int32_t at = row + items[i];
      fours[i] |= (*(const loose_u32 *)(start + (at >> 3)) >> (at & 7) & mask) << p->first_bit;
    }
    for (int bit = 0; p->planes && bit < p->bits; bit++)
      for (int i = 0; i < length; i++) { /* the product spreads a nibble over the low bits of four bytes */
        const int32_t at = row + items[i] + p->bit_at[bit];
        fours[i] |= ((start[at >> 3] >> (at & 7) & 15) * 0x00204081u & 0x01010101) << (p->first_bit + bit);
      }
  }
  for (int i = 0; c->layout->own_codes && i < length; i++) fours[i] = recoded(c->layout->own_codes, fours[i]);
  for (int i = 0; i < count; i++) codes[i] = ((const uint8_t *)fours)[i];
}

/* Up to WINDOW codes of the record, from a multiple of WINDOW. */
static inline int get_codes(const cursor *c, int first, int count, uint8_t *codes) {
  const layout *l = c->layout;
  const spelling s = l->spelling;
  if (!s.run) return get_plain_codes(c, first, count, codes), TMAC_OK;
  uint32_t items[WINDOW];
  get_items(c, SYMBOLS, first / s.run, (first + count - 1) / s.run - first / s.run + 1, items);
  for (int i = 0, item = 0, place = first % s.run; i < count; item++, place = 0) {
    if (items[item] >= (uint32_t)s.count) return TMAC_ERROR_VALUE;
    for (uint32_t entry = s.entries[items[item]] >> place * s.width; place < s.run && i < count; place++, entry >>= s.width)
      codes[i++] = (uint8_t)(entry & ((1 << s.width) - 1));
  }
  if (!l->grid || !has_field(l, FLAGS)) return TMAC_OK;
  const int shift = __builtin_ctz(l->grid->flag_run);
  get_items(c, FLAGS, first >> shift, ((count - 1) >> shift) + 1, items);
  for (int i = 0; i < count; i++) codes[i] |= (uint8_t)(items[i >> shift] << (l->bits - 1));
  return TMAC_OK;
}
