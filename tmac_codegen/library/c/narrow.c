/* GGUF tensors whose codes are narrower, or whose groups are longer, than their type's. `tmac convert` writes those.
 *
 * The types are those with plain codes in blocks of 32. A code less the type's zero point is a *value*.
 *   group  The longest of 256, 128 and 64 inputs whose blocks all share their scale and offset. A short last group is
 *          padded, so it is allowed only in a row of 16 groups or more.
 *   bits   The fewest, from 2, that hold the values. The zero point is the middle code, or 0 with offsets. If it saves a
 *          bit, each group has its own: the least that leaves no code negative.
 * llama-quantize stretches ternary weights to the Q8_0 values -127, 0 and 127. Those take 2 bits, and float32 scales.
 * models/true_formats.py follows the same rules. */
#include "gguf.h"
#include "unpack.h"

enum { BLOCK = 32, LONGEST_GROUP = 256, STRETCH_INPUTS = LANES * BLOCK, TERNARY_STEP = 127 };

typedef struct {
  const tmac_gguf_type *type;
  int bits, has_offsets; /* the type's */
  int64_t outputs, inputs, row_bytes;
} matrix;

/* Up to 16 neighbouring blocks of a row, which are whole groups. */
typedef struct {
  int inputs;
  uint8_t codes[STRETCH_INPUTS];
  uint16_t scales[LANES], offsets[LANES];
} stretch;

static int describe(int id, int64_t outputs, int64_t inputs, size_t size, matrix *m) {
  for (const tmac_gguf_type *type = tmac_gguf_types; type < tmac_gguf_types + tmac_gguf_type_count; type++) {
    const int has_offsets = same_text(type->format + 2, "g32o");
    if (type->id != id || !(has_offsets || same_text(type->format + 2, "g32"))) continue;
    if (outputs < 0 || outputs > (int64_t)1 << 32 || inputs < 1 || inputs > MAX_WIDTH || inputs % BLOCK)
      return TMAC_ERROR_ARGUMENT;
    *m = (matrix){type, type->format[1] - '0', has_offsets, outputs, inputs, inputs / BLOCK * type->bytes};
    return size < (uint64_t)(outputs * m->row_bytes) ? TMAC_ERROR_SIZE : TMAC_OK;
  }
  return TMAC_ERROR_FORMAT;
}

static void read_stretch(const matrix *m, const uint8_t *blocks, int64_t output, int64_t first, stretch *s) {
  const uint8_t *sources[LANES];
  lanes items[ITEMS];
  s->inputs = (int)least(STRETCH_INPUTS, m->inputs - first);
  for (int lane = 0; lane < LANES; lane++)
    sources[lane] = blocks + output * m->row_bytes + (first / BLOCK + least(lane, s->inputs / BLOCK - 1)) * m->type->bytes;
  tmac_gguf_split(m->type, sources, items);
  for (int half = 0; half < BLOCK; half += LANES) {
    transpose(items + AT_CODES + half);
    for (int lane = 0; lane < LANES; lane++) *(lanes *)(s->codes + lane * BLOCK + half) = items[AT_CODES + half + lane];
  }
  for (int lane = 0; lane < LANES; lane++) {
    s->scales[lane] = (uint16_t)(items[AT_SCALE][lane] | items[AT_SCALE + 1][lane] << 8);
    s->offsets[lane] = m->has_offsets ? (uint16_t)(items[AT_OFFSET][lane] | items[AT_OFFSET + 1][lane] << 8) : 0;
  }
}

static int write_stretch(const matrix *m, const stretch *s, uint8_t *blocks) {
  lanes items[ITEMS];
  for (int half = 0; half < BLOCK; half += LANES) {
    for (int lane = 0; lane < LANES; lane++) items[AT_CODES + half + lane] = *(const lanes *)(s->codes + lane * BLOCK + half);
    transpose(items + AT_CODES + half);
  }
  for (int lane = 0; lane < LANES; lane++)
    for (int byte = 0; byte < 2; byte++) {
      *lane_of(items + AT_SCALE + byte, lane) = (uint8_t)(s->scales[lane] >> 8 * byte);
      *lane_of(items + AT_OFFSET + byte, lane) = (uint8_t)(s->offsets[lane] >> 8 * byte);
    }
  return tmac_gguf_join(m->type, items, blocks, s->inputs / BLOCK) ? TMAC_OK : TMAC_ERROR_VALUE;
}

static int shares_scales(const stretch *s, int group) {
  for (int block = 1; block < s->inputs / BLOCK; block++)
    if (block * BLOCK % group && (s->scales[block] != s->scales[block - 1] || s->offsets[block] != s->offsets[block - 1]))
      return 0;
  return 1;
}

static int is_ternary(const matrix *m, const stretch *s) {
  const uint8_t zero = (uint8_t)m->type->zero;
  uint8_t others = m->bits != 8;
  for (int i = 0; m->bits == 8 && i < s->inputs; i++)
    others |= (s->codes[i] != zero) & (s->codes[i] != zero - TERNARY_STEP) & (s->codes[i] != zero + TERNARY_STEP);
  return !others;
}

typedef struct {
  int low, high;
} bounds;

/* The least and the greatest of 0 and a group's values. */
static bounds bounds_of(const matrix *m, const stretch *s, int first, int group) {
  const uint8_t zero = (uint8_t)m->type->zero;
  uint8_t low = zero, high = zero;
  for (int i = first, end = (int)least(first + group, s->inputs); i < end; i++) {
    low = s->codes[i] < low ? s->codes[i] : low;
    high = s->codes[i] > high ? s->codes[i] : high;
  }
  return (bounds){low - zero, high - zero};
}

/* ---- Finding the format. Each search ends at the first stretch that leaves nothing to gain. ---- */

static int longest_group(const matrix *m, const uint8_t *blocks) {
  int group = LONGEST_GROUP;
  stretch s;
  while (m->inputs % group && m->inputs < 16 * group) group /= 2;
  for (int64_t output = 0; group > BLOCK && output < m->outputs; output++)
    for (int64_t first = 0; group > BLOCK && first < m->inputs; first += STRETCH_INPUTS) {
      read_stretch(m, blocks, output, first, &s);
      while (!shares_scales(&s, group)) group /= 2;
    }
  return group;
}

typedef struct {
  int bits, bits_with_zeros, is_ternary;
} widths;

static widths least_widths(const matrix *m, const uint8_t *blocks, int group) {
  widths w = {.bits = 2, .bits_with_zeros = 2, .is_ternary = 1};
  stretch s;
  for (int64_t output = 0; output < m->outputs; output++)
    for (int64_t first = 0; first < m->inputs; first += STRETCH_INPUTS) {
      read_stretch(m, blocks, output, first, &s);
      w.is_ternary = w.is_ternary && is_ternary(m, &s);
      for (int at = 0; at < s.inputs; at += group) {
        const bounds b = bounds_of(m, &s, at, group);
        while ((b.high - b.low) >> w.bits_with_zeros) w.bits_with_zeros++;
        while (b.high >> (w.bits - !m->has_offsets) || -b.low > 1 << (w.bits - 1)) w.bits++;
      }
      if (!w.is_ternary && w.bits_with_zeros == m->bits) return w;
    }
  return w;
}

static char *append(char *to, const char *text) {
  while ((*to = *text++)) to++;
  return to;
}

int tmac_true_format(int type, const void *blocks, size_t blocks_size, int64_t outputs, int64_t inputs, char format[32]) {
  matrix m;
  const int error = blocks && format && outputs ? describe(type, outputs, inputs, blocks_size, &m) : TMAC_ERROR_ARGUMENT;
  if (error) return error;
  const int group = longest_group(&m, blocks);
  const widths w = least_widths(&m, blocks, group);
  char *end = format;
  *end++ = 'w';
  *end++ = (char)('0' + (w.is_ternary ? 2 : least(w.bits, w.bits_with_zeros)));
  end = append(end, group == 256 ? "g256" : group == 128 ? "g128" : group == 64 ? "g64" : "g32");
  append(end, w.is_ternary ? "-f32" : m.has_offsets ? "o" : w.bits_with_zeros < w.bits ? "z" : "");
  return same_text(format, m.type->format) ? TMAC_ERROR_FORMAT : TMAC_OK;
}

/* ---- Packing ---- */

static int describe_for(const tmac_layer *layer, int type, int64_t outputs, size_t size, matrix *m) {
  if (!is_found(layer)) return TMAC_ERROR_ARGUMENT;
  const int error = describe(type, outputs, layer->inputs, size, m);
  if (error) return error;
  const layout *l = layout_of(layer);
  const int is_plain = !l->super_group && !l->grid && !l->head_bytes && l->zeros != REAL;
  const int has_groups = l->group >= BLOCK && LONGEST_GROUP % l->group == 0 && l->inputs == l->group;
  const int has_reals = l->real == FLOAT16 || (l->real == FLOAT32 && m->bits == 8 && l->zeros == CONSTANT);
  return is_plain && has_groups && has_reals && !l->offsets == !m->has_offsets ? TMAC_OK : TMAC_ERROR_FORMAT;
}

static int constant_zero(const layout *l) { return l->offsets ? 0 : 1 << (l->bits - 1); }

typedef struct {
  const tmac_layer *layer;
  matrix m;
  const uint8_t *blocks;
  uint8_t *packed;
  _Atomic int error;
} packing;

static int pack_stretch(const packing *job, int64_t output, int64_t first) {
  const layout *l = layout_of(job->layer);
  const int type_zero = (int)job->m.type->zero, step = l->real == FLOAT32 ? TERNARY_STEP : 1;
  stretch s;
  read_stretch(&job->m, job->blocks, output, first, &s);
  if (!shares_scales(&s, l->group) || (step > 1 && !is_ternary(&job->m, &s))) return TMAC_ERROR_VALUE;
  for (int i = 0; step > 1 && i < s.inputs; i++) s.codes[i] = (uint8_t)(type_zero + (s.codes[i] - type_zero) / TERNARY_STEP);
  for (int at = 0; at < s.inputs; at += l->group) {
    const bounds b = bounds_of(&job->m, &s, at, l->group);
    const int zero = l->zeros == INTEGER ? -b.low : constant_zero(l);
    if (b.low + zero < 0 || (b.high + zero) >> l->bits) return TMAC_ERROR_VALUE;
    for (int i = at, end = (int)least(at + l->group, s.inputs); i < end; i++) s.codes[i] += (uint8_t)(zero - type_zero);
    const float scale = from_real(FLOAT16, s.scales[at / BLOCK]) * (float)step;
    const float offset = from_real(FLOAT16, s.offsets[at / BLOCK]);
    const int error = tmac_pack_group(job->layer, s.codes + at, scale, (float)zero, offset, job->packed, output,
                                      (first + at) / l->group);
    if (error) return error;
  }
  return TMAC_OK;
}

static void pack_block(void *context, int64_t block) {
  packing *job = context;
  const int64_t rows = layout_of(job->layer)->rows, bytes = block_bytes(job->layer);
  uint8_t *start = job->packed + HEADER_BYTES + block * bytes;
  for (int64_t i = 0; i < bytes; i++) start[i] = 0;
  for (int64_t output = block * rows; output < least((block + 1) * rows, job->m.outputs); output++)
    for (int64_t first = 0; first < job->m.inputs && !job->error; first += STRETCH_INPUTS)
      if (pack_stretch(job, output, first)) job->error = TMAC_ERROR_VALUE;
}

int tmac_pack_narrowed(const tmac_layer *layer, int type, const void *blocks, size_t blocks_size, void *packed,
                       size_t packed_size, tmac_pool *pool) {
  matrix m;
  int error = blocks && layer ? describe_for(layer, type, layer->outputs, blocks_size, &m) : TMAC_ERROR_ARGUMENT;
  if (error || (error = check_buffer(packed, packed_size, tmac_packed_size(layer)))) return error;
  clear_header(packed);
  packing job = {.layer = layer, .m = m, .blocks = blocks, .packed = packed, .error = TMAC_OK};
  if (pool) pool->run(pool, (int)layer->threads, pack_block, &job, blocks_of(layer));
  for (int64_t block = 0; !pool && block < blocks_of(layer); block++) pack_block(&job, block);
  if (job.error) return job.error;
  const layout *l = layout_of(layer);
  const cursor top = row_cursor(l, packed, block_bytes(layer), 0);
  write_header(packed, layer, l->zeros == INTEGER ? get_zero(&top) : (float)constant_zero(l));
  return TMAC_OK;
}

/* ---- Unpacking ---- */

static int unpack_stretch(const matrix *m, cursor c, float constant, int64_t first, uint8_t *blocks) {
  const layout *l = c.layout;
  const int step = l->real == FLOAT32 ? TERNARY_STEP : 1;
  stretch s;
  s.inputs = (int)least(STRETCH_INPUTS, m->inputs - first);
  for (int at = 0; at < s.inputs; at += l->group) {
    const int count = (int)least(l->group, s.inputs - at);
    c.record = (first + at) / l->group;
    const float zero = l->zeros == INTEGER ? get_zero(&c) : constant, scale = get_real(&c, SCALES);
    const uint16_t half = (uint16_t)to_real(FLOAT16, scale / (float)step);
    const uint16_t offset = m->has_offsets ? (uint16_t)get_item(&c, OFFSETS, 0) : 0;
    if (!(zero >= 0 && zero < 256) || zero != (float)(int)zero || from_real(FLOAT16, half) * (float)step != scale)
      return TMAC_ERROR_VALUE;
    if (get_codes(&c, 0, count, s.codes + at)) return TMAC_ERROR_VALUE;
    for (int i = at; i < at + count; i++) {
      const int code = (s.codes[i] - (int)zero) * step + (int)m->type->zero;
      if (code < 0 || code >> m->bits) return TMAC_ERROR_VALUE;
      s.codes[i] = (uint8_t)code;
    }
    for (int block = at / BLOCK; block < (at + count) / BLOCK; block++) s.scales[block] = half, s.offsets[block] = offset;
  }
  for (int i = s.inputs; i < STRETCH_INPUTS; i++) s.codes[i] = 0, s.scales[i / BLOCK] = s.offsets[i / BLOCK] = 0;
  return write_stretch(m, &s, blocks + first / BLOCK * m->type->bytes);
}

int tmac_unpack_narrowed(const tmac_layer *layer, int type, const void *packed, size_t packed_size, int64_t first_output,
                         int64_t outputs, void *blocks, size_t blocks_size) {
  matrix m;
  int error = blocks ? describe_for(layer, type, outputs, blocks_size, &m) : TMAC_ERROR_ARGUMENT;
  if (error) return error;
  if (first_output < 0 || outputs > layer->outputs - first_output) return TMAC_ERROR_ARGUMENT;
  if ((error = check_packed(layer, packed, packed_size))) return error;
  for (int64_t row = 0; !error && row < outputs; row++) {
    const cursor c = row_cursor(layout_of(layer), packed, block_bytes(layer), first_output + row);
    for (int64_t first = 0; !error && first < m.inputs; first += STRETCH_INPUTS)
      error = unpack_stretch(&m, c, ((const header *)packed)->zero, first, (uint8_t *)blocks + row * m.row_bytes);
  }
  return error;
}
