/* The packer, from arrays. It knows no layout: it follows the description that the kernels were generated from. */
#include "reals.h"

float tmac_round_scale(const tmac_layer *layer, float value) {
  if (!is_found(layer) || value != value) return value;
  return from_real(layout_of(layer)->real, to_real(layout_of(layer)->real, value));
}

/* One row of one record. */
typedef struct {
  const uint8_t *codes, *subs[2];
  int count; /* of codes, where the record is short */
  float scale, zero, offset, factor;
  const float *codebook;
  uint16_t symbols[MAX_SPAN]; /* where the layout has a table */
} strip;

/* Checks that the codes are in the format's grid, and finds their symbols. */
static int read_runs(const layout *l, strip *s) {
  const grid *g = l->grid;
  const int flag_bit = l->bits - 1, level_mask = ((1 << l->bits) - 1) >> (g->flag_run != 0), each = g->run / g->symbol_run;
  for (int first = 0, symbol = 0; first < s->count; first += g->run) {
    const int length = (int)least(g->run, s->count - first);
    uint64_t key = 0;
    for (int i = 0; i < length; i++) {
      const int code = s->codes[first + i];
      if (code >> l->bits || (code & level_mask) > 15) return TMAC_ERROR_VALUE;
      key |= (uint64_t)(code & level_mask) << (60 - 4 * i);
    }
    const int place = find_entry(g, key, length);
    if (place < 0) return TMAC_ERROR_VALUE;
    for (int i = 0; g->symbols && i < each; i++) s->symbols[symbol++] = g->symbols[place * each + i];
  }
  for (int i = 0; g->flag_run > 1 && i < s->count; i++)
    if ((s->codes[i] ^ s->codes[i & -g->flag_run]) >> flag_bit) return TMAC_ERROR_VALUE;
  for (int i = 0; g->flags_in_symbols && i < s->count; i++)
    s->symbols[i / g->symbol_run] |= s->codes[i] >> flag_bit << (i % g->symbol_run * g->level_bits + flag_bit);
  return TMAC_OK;
}

static int put_codes(const layout *l, const piece *p, const strip *s, uint8_t *out, int row) {
  uint32_t seen = 0;
  for (int first = 0; first < s->count; first += 4) {
    uint32_t four = 0;
    if (first + 4 <= s->count)
      four = *(const loose_u32 *)(s->codes + first);
    else
      for (int i = first; i < s->count; i++) four |= (uint32_t)s->codes[i] << 8 * (i - first);
    seen |= four;
    if (l->stored_codes) four = recoded(l->stored_codes, four);
    const int32_t place = p->row_at[row] + p->item_at[first / 4];
    if (!p->planes)
      *(loose_u32 *)(out + (place >> 3)) |= (four >> p->first_bit & 0x01010101u * ((1 << p->bits) - 1)) << (place & 7);
    for (int bit = 0; p->planes && bit < p->bits; bit++) {
      /* The product gathers the low bit of each byte in the top nibble. */
      const uint32_t nibble = (four >> (p->first_bit + bit) & 0x01010101) * 0x10204080 >> 28;
      const int32_t at = place + p->bit_at[bit];
      out[at >> 3] |= (uint8_t)(nibble << (at & 7));
    }
  }
  return seen & 0x01010101u * (0xff << l->bits & 0xff) ? TMAC_ERROR_VALUE : TMAC_OK;
}

/* Which of `count` whole numbers from `lowest` the value is, or -1. */
static int whole(float value, int lowest, int count) {
  return value >= (float)lowest && value < (float)(lowest + count) && value == (float)(int)value ? (int)value - lowest : -1;
}

static int entry_of(const layout *l, float value) {
  return value < (float)l->least_entry || value > (float)l->greatest_entry ? -1 : whole(value, -CODEBOOK_BIAS, 256);
}

/* An item's bits as the layout stores them, or -1 if it can't. */
static int64_t stored(const layout *l, int field, const strip *s, int item) {
  if (field == SUB_SCALES || field == SUB_OFFSETS) {
    const uint8_t *subs = s->subs[field == SUB_OFFSETS];
    const int value = (!subs ? l->sub_odd : l->sub_lowest < 0 ? (int8_t)subs[item] : subs[item]) - l->sub_lowest;
    return value < 0 || value & l->sub_odd || value >> l->sub_odd >> l->sub_bits ? -1 : value >> l->sub_odd;
  }
  if (field == FLAGS) return s->codes[item * l->grid->flag_run] >> (l->bits - 1);
  if (field == SYMBOLS && has_table(l)) return s->symbols[item];
  if (field == SYMBOLS) {
    int index = 0;
    for (int i = 0, at = item * l->run; i < l->run && at < s->count; i++, at++) {
      if (s->codes[at] >> l->bits) return -1;
      index |= s->codes[at] << i * l->bits;
    }
    return l->symbols[index];
  }
  if (field == CODEBOOK) return s->codebook ? entry_of(l, s->codebook[item]) : -1;
  if (field == FACTORS) return s->factor - s->factor == 0 ? (int64_t)to_real(FLOAT32, s->factor) : -1;
  const float value = field == SCALES ? s->scale : field == ZEROS ? s->zero : s->offset;
  if (field == ZEROS && l->zeros == INTEGER) return whole(value, 0, 1 << l->bits);
  const uint32_t bits = to_real(l->real, value);
  return value - value == 0 && from_real(l->real, bits) == value ? (int64_t)bits : -1;
}

static int put_values(const layout *l, const piece *p, const strip *s, uint8_t *out, int row) {
  for (int item = 0, items = items_for(l, p->field, s->count); item < items; item++) {
    const int64_t value = stored(l, p->field, s, item);
    if (value < 0) return TMAC_ERROR_VALUE;
    const int32_t at = p->row_at[row] + p->item_at[item];
    uint64_t bits = (uint64_t)(value >> p->first_bit & (((int64_t)1 << p->bits) - 1)) << (at & 7);
    for (uint8_t *byte = out + (at >> 3); bits; bits >>= 8) *byte++ |= (uint8_t)bits;
  }
  return TMAC_OK;
}

static void read_strip(const tmac_source *source, const tmac_layer *layer, int64_t output, int64_t record, strip *s) {
  const layout *l = layout_of(layer);
  const int64_t at = l->group ? output * records_of(layer) + record : output;
  s->count = (int)least(l->inputs, layer->inputs - record * l->inputs);
  s->codes = source->codes + output * layer->inputs + record * l->inputs;
  s->scale = source->scales[at], s->codebook = source->codebook;
  s->zero = source->zeros ? source->zeros[at] : source->zero;
  s->offset = source->offsets ? source->offsets[at] : 0;
  s->factor = l->real == E4M3 && source->factors ? source->factors[output] : 1;
  if (l->super_group) {
    const int64_t group = output * ceil_div(layer->inputs, l->group) + record * (l->inputs / l->group);
    s->subs[0] = (const uint8_t *)source->sub_scales + group;
    s->subs[1] = source->offsets ? (const uint8_t *)source->sub_offsets + group : 0;
  }
}

int tmac_pack_row(const tmac_layer *layer, const tmac_source *source, int64_t from, float zero, void *packed, int64_t output) {
  const layout *l = layout_of(layer);
  const int row = (int)(output % l->rows);
  const int64_t bytes = block_bytes(layer);
  uint8_t *block = (uint8_t *)packed + HEADER_BYTES + output / l->rows * bytes;
  for (int64_t i = 0; !row && i < bytes; i++) block[i] = 0;
  int error = TMAC_OK;
  for (int64_t record = 0, records = records_of(layer); !error && record < records; record++) {
    strip s;
    read_strip(source, layer, from, record, &s);
    if ((l->zeros == CONSTANT && s.zero != zero) || (!l->offsets && s.offset != 0)) error = TMAC_ERROR_VALUE;
    if (!error && l->grid) error = read_runs(l, &s);
    for (const piece *p = l->pieces; !error && p < l->pieces + l->piece_count; p++)
      if (!p->per_block || !record)
        error = (p->field == CODES ? put_codes : put_values)(l, p, &s, block + p->offset + record * l->record_bytes, row);
  }
  return error;
}

int tmac_pack_group(const tmac_layer *layer, const uint8_t *codes, float scale, float zero, float offset, void *packed,
                    int64_t output, int64_t record) {
  const layout *l = layout_of(layer);
  uint8_t *start = (uint8_t *)packed + HEADER_BYTES + output / l->rows * block_bytes(layer) + record * l->record_bytes;
  strip s; /* an initialiser would call memset */
  s.codes = codes, s.count = (int)least(l->inputs, layer->inputs - record * l->inputs);
  s.scale = scale, s.zero = zero, s.offset = offset;
  int error = TMAC_OK;
  for (const piece *p = l->pieces; !error && p < l->pieces + l->piece_count; p++)
    error = (p->field == CODES ? put_codes : put_values)(l, p, &s, start + p->offset, (int)(output % l->rows));
  return error;
}

int tmac_pack(const tmac_layer *layer, const tmac_source *source, void *packed, size_t packed_size) {
  if (!is_found(layer) || !source || !source->codes || !source->scales) return TMAC_ERROR_ARGUMENT;
  const layout *l = layout_of(layer);
  if (l->super_group && (!source->sub_scales || source->zeros || (source->offsets && !source->sub_offsets)))
    return TMAC_ERROR_ARGUMENT;
  int error = check_buffer(packed, packed_size, tmac_packed_size(layer));
  if (error) return error;
  const float zero = source->zeros ? source->zeros[0] : source->zero;
  if (!takes_zero(l, zero)) return TMAC_ERROR_VALUE;
  clear_header(packed);
  for (int64_t output = 0; !error && output < layer->outputs; output++)
    error = tmac_pack_row(layer, source, output, zero, packed, output);
  if (!error) write_header(packed, layer, zero);
  return error;
}
