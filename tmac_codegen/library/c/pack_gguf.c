/* From GGUF blocks to packed weights, and back. It follows the layout's description, as pack.c does.
 *
 * A record holds one GGUF block from each of its rows, and every record has the same arrangement. So 16 records are
 * packed at once, one in each lane of a vector, and each step of the description moves 16 bytes. Where a GGUF block
 * has several scales, it fills as many of the layout's records, which count as one here. */
#include "gguf_grids.h"
#include "unpack.h"

enum { RECORDS_PER_TASK = 4 * LANES, SYMBOL_BYTES = 4 };

/* Finds the type that ggml numbers `id`, which must be of the layer's format and divide its rows into whole blocks. */
static int find_type(const tmac_layer *layer, int id, const tmac_gguf_type **found) {
  if (!is_found(layer)) return TMAC_ERROR_ARGUMENT;
  for (const tmac_gguf_type *type = tmac_gguf_types; type < tmac_gguf_types + tmac_gguf_type_count; type++)
    if (type->id == id && same_text(type->format, format_of(layer)))
      return *found = type, layer->inputs % type->inputs ? TMAC_ERROR_ARGUMENT : TMAC_OK;
  return TMAC_ERROR_FORMAT;
}

/* How many of the layout's records a GGUF block fills. */
static int shares_of(const layout *l, const tmac_gguf_type *type) { return type->inputs / l->inputs; }

/* The first item of a piece's field, for one share of a block. Where there are several, a scale is one byte. */
static int first_item(const layout *l, const piece *p, int share) {
  switch (p->field) {
    case SCALES: return AT_SCALE + share;
    case OFFSETS: return AT_OFFSET;
    case SUB_SCALES: return AT_SUB_SCALES;
    case SUB_OFFSETS: return AT_SUB_OFFSETS;
    default: return AT_CODES + share * l->inputs;
  }
}

/* The bit at which a piece starts for a row, counted from the start of its record, or of its block if it has none. */
static int piece_start(const layout *l, const piece *p, int row) {
  return 8 * (p->offset - (p->per_block ? 0 : l->head_bytes)) + p->row_at[row];
}

/* How many bits can be moved at once from bit `from` to bit `to` with no byte's end among them, of `left`. */
static int bits_within_bytes(int from, int to, int left) { return (int)least(left, least(8 - from % 8, 8 - to % 8)); }

/* ---- Packing ---- */

/* The records being written. Writing a vector to 16 records is slow, so where it can, each square of 16 bytes of the
 * 16 records is built transposed, in their own memory, and turned over at the end. That needs 16 records with
 * the same number of rows. */
typedef struct {
  uint8_t *starts[LANES];
  int count, is_transposed;
  lanes has_row; /* all ones, but in the records of a last block that ends before the row being written */
} records;

__attribute__((noinline, cold)) static void merge_into_each(const records *out, int at, lanes byte) {
  byte &= out->has_row;
  for (int lane = 0; lane < out->count; lane++) out->starts[lane][at] |= byte[lane];
}

SPECIALISED void merge_byte(const records *out, int at, lanes byte) {
  if (out->is_transposed)
    *(lanes *)(out->starts[at & (LANES - 1)] + (at & -LANES)) |= byte;
  else
    merge_into_each(out, at, byte);
}

/* Writes the piece's bits of a value, which has `bytes` bytes, from bit `at`. */
static inline void put_value(const records *out, const piece *p, int at, const lanes *value, int bytes) {
  const int end = (int)least(p->first_bit + p->bits, 8 * bytes);
  for (int bit = p->first_bit, width; bit < end; bit += width, at += width) {
    width = bits_within_bytes(bit, at, end - bit);
    merge_byte(out, at >> 3, up(bits_of(value[bit >> 3], bit & 7, low_mask(width)), at & 7));
  }
}

/* One bit of four codes makes a nibble. */
SPECIALISED void put_plane(const records *out, const int32_t *item_at, int start, const lanes *codes, int fours, int bit) {
  for (int four = 0; four < fours; four++, codes += 4) {
    const int at = start + item_at[four];
    lanes nibble = {0};
    for (int i = 0; i < 4; i++) nibble |= up(bits_of(codes[i], bit, splat(1)), i);
    merge_byte(out, at >> 3, up(nibble, at & 7));
  }
}

static void put_planes(const records *out, const piece *p, int start, const lanes *codes, int fours) {
  for (int plane = 0; plane < p->bits; plane++) {
    const int bit = p->first_bit + plane, at = start + p->bit_at[plane];
    switch (bit) {
      case 0: put_plane(out, p->item_at, at, codes, fours, 0); break;
      case 1: put_plane(out, p->item_at, at, codes, fours, 1); break;
      case 2: put_plane(out, p->item_at, at, codes, fours, 2); break;
      default: put_plane(out, p->item_at, at, codes, fours, bit);
    }
  }
}

/* From what to_planes left. */
static void put_weighted_planes(const records *out, const layout *l, const piece *p, int start, const lanes *bytes) {
  const int32_t *item_at = p->item_at;
  const int fours = l->inputs / 4, step = l->grid->run / 4;
  for (int plane = 0; plane < p->bits; plane++) {
    const lanes *byte = bytes + p->first_bit + plane;
    for (int four = 0, first = start + p->bit_at[plane]; four < fours; four += step, byte += 4) {
      const int at = first + item_at[four], next = first + item_at[four + step - 1];
      if (next == at + 4 && at % 8 == 0) {
        merge_byte(out, at >> 3, *byte);
        continue;
      }
      merge_byte(out, at >> 3, up(*byte & 15, at & 7));
      if (step == 2) merge_byte(out, next >> 3, up(bits_of(*byte, 4, splat(15)), next & 7));
    }
  }
}

/* Four codes go to one place in four neighbouring bytes, which the next fours often share. */
static void put_codes(const records *out, const piece *p, int start, const lanes *codes, int fours) {
  const lanes mask = low_mask(p->bits);
  const int first_bit = p->first_bit;
  for (int four = 0; four < fours;) {
    const int byte = (start + p->item_at[four]) >> 3;
    lanes bytes[4] = {0};
    for (int at; four < fours && (at = start + p->item_at[four]) >> 3 == byte; four++)
      for (int i = 0; i < 4; i++) bytes[i] |= up(bits_of(codes[4 * four + i], first_bit, mask), at & 7);
    for (int i = 0; i < 4; i++) merge_byte(out, byte + i, bytes[i]);
  }
}

static int put_symbols(const records *out, const layout *l, const piece *p, int start, const lanes *codes) {
  for (int item = 0, first = 0; first < l->inputs; item++, first += l->run) {
    lanes symbol[SYMBOL_BYTES];
    for (int lane = 0; lane < LANES; lane++) {
      int index = 0;
      for (int i = 0; i < least(l->run, l->inputs - first); i++) index |= codes[first + i][lane] << i * l->bits;
      if (l->symbols[index] < 0) return TMAC_ERROR_VALUE;
      for (int i = 0; i < SYMBOL_BYTES; i++) *lane_of(symbol + i, lane) = (uint8_t)(l->symbols[index] >> 8 * i);
    }
    put_value(out, p, start + p->item_at[item], symbol, SYMBOL_BYTES);
  }
  return TMAC_OK;
}

/* A piece's bits of `together` neighbouring symbols lie side by side in one byte. */
SPECIALISED void put_symbol_bits(const records *out, const piece p, int start, const symbol *symbols, int count, int together) {
  const lanes mask = low_mask(p.bits);
  for (int item = 0; item < count; item += together) {
    const int at = start + p.item_at[item];
    lanes bits = {0};
    for (int i = 0; i < together; i++) bits |= up(bits_of(symbols[item + i][p.first_bit >> 3], p.first_bit & 7, mask), i * p.bits);
    merge_byte(out, at >> 3, up(bits, at & 7));
  }
}

static void put_table_symbols(const records *out, const layout *l, const piece *p, int start, const symbol *symbols) {
  const int count = l->inputs / l->grid->symbol_run;
  switch (p->together) {
    case 4: put_symbol_bits(out, *p, start, symbols, count, 4); break;
    case 2: put_symbol_bits(out, *p, start, symbols, count, 2); break;
    case 1: put_symbol_bits(out, *p, start, symbols, count, 1); break;
    default:
      for (int item = 0; item < count; item++) put_value(out, p, start + p->item_at[item], symbols[item], 2);
  }
}

/* Neighbouring flags often share a byte. */
static void put_flags(const records *out, const layout *l, const piece *p, int start, const lanes items[ITEMS]) {
  const int32_t *item_at = p->item_at;
  const int flag_run = l->grid->flag_run, count = l->inputs / flag_run;
  for (int item = 0; item < count;) {
    const int byte = (start + item_at[item]) >> 3;
    lanes flags = {0};
    for (int at; item < count && (at = start + item_at[item]) >> 3 == byte; item++)
      flags |= up(flag_of(flag_run, items, item), at & 7);
    merge_byte(out, byte, flags);
  }
}

static void put_factor(const records *out, const piece *p, int start, float factor) {
  lanes bytes[sizeof factor];
  for (size_t i = 0; i < sizeof factor; i++) bytes[i] = splat(((const uint8_t *)&factor)[i]);
  put_value(out, p, start, bytes, sizeof factor);
}

static void put_codebook(const records *out, const layout *l, const piece *p, int start, const tmac_gguf_type *type) {
  for (int item = 0; item < 1 << l->bits; item++) {
    const lanes entry = splat(type->codebook[item] + CODEBOOK_BIAS);
    put_value(out, p, start + p->item_at[item], &entry, 1);
  }
}

static int is_finite(const layout *l, const lanes real[2]) {
  if (l->real == E8M0 || l->real == E4M3) return 1;
  if (l->real == FLOAT16) return !any((lanes)((real[1] & 0x7c) == 0x7c));
  return !any((lanes)((real[1] & 0x7f) == 0x7f) & (lanes)(real[0] > 0x7f));
}

static int put_piece(const records *out, const layout *l, const piece *p, int row, int share,
                     const tmac_gguf_type *type, const lanes items[ITEMS], const symbol *symbols) {
  const int start = piece_start(l, p, row) + 8 * share * l->record_bytes;
  const lanes *values = items + first_item(l, p, share);
  switch (p->field) {
    case CODES:
      if (l->stored_codes)
        put_weighted_planes(out, l, p, start, values);
      else
        (p->planes ? put_planes : put_codes)(out, p, start, values, l->inputs / 4);
      break;
    case SYMBOLS:
      if (!has_table(l)) return put_symbols(out, l, p, start, values);
      put_table_symbols(out, l, p, start, symbols);
      break;
    case FLAGS: put_flags(out, l, p, start, items); break;
    case CODEBOOK: put_codebook(out, l, p, start, type); break;
    case SUB_SCALES:
    case SUB_OFFSETS:
      for (int i = 0, groups = l->inputs / l->group; i < groups; i++) put_value(out, p, start + p->item_at[i], values + i, 1);
      break;
    default:
      if (!is_finite(l, values)) return TMAC_ERROR_VALUE;
      put_value(out, p, start + p->item_at[0], values, 2);
  }
  return TMAC_OK;
}

typedef struct {
  const tmac_layer *layer;
  const tmac_gguf_type *type;
  const uint8_t *source;
  uint8_t *blocks;
  int64_t record_count; /* in all the blocks */
  _Atomic int error;
} packing;

/* What a block holds before its records is the same for every block: the codebook and the factors. */
static void put_head(const packing *job, uint8_t *block, int rows) {
  const layout *l = layout_of(job->layer);
  records out;
  out.starts[0] = block, out.count = 1, out.is_transposed = 0, out.has_row = splat(0xff);
  for (int i = 0; i < l->head_bytes; i++) block[i] = 0;
  for (const piece *p = l->pieces; p < l->pieces + l->piece_count; p++)
    for (int row = 0; p->per_block && row < rows; row++)
      if (p->field == FACTORS)
        put_factor(&out, p, piece_start(l, p, row), job->type->factor);
      else if (!row || p->row_at[row] != p->row_at[0])
        put_codebook(&out, l, p, piece_start(l, p, row), job->type);
}

/* The bytes may lie past the end of the buffer, which is harmless. */
static void prefetch(const uint8_t *base, int64_t from, int bytes) {
  for (int at = 0; at < bytes; at += 64) __builtin_prefetch((const void *)((uintptr_t)base + from + at), 0, 2);
}

/* Packs up to 16 records, which are numbered on from one block to the next. */
static int pack_records(const packing *job, int64_t first, int count) {
  const tmac_layer *layer = job->layer;
  const layout *l = layout_of(layer);
  const int shares = shares_of(l, job->type), record_bytes = shares * l->record_bytes;
  const int64_t per_block = records_of(layer) / shares, row_bytes = per_block * job->type->bytes, stride = block_bytes(layer);
  const uint8_t *sources[LANES];
  lanes rows, items[ITEMS];
  symbol symbols[MOST_SYMBOLS];
  records out;
  int64_t block = first / per_block, record = first % per_block;
  for (int lane = 0; lane < LANES; lane++) { /* spare lanes repeat the last record, and aren't written */
    rows[lane] = (uint8_t)least(l->rows, layer->outputs - block * l->rows);
    sources[lane] = job->source + block * l->rows * row_bytes + record * job->type->bytes;
    out.starts[lane] = job->blocks + block * stride + l->head_bytes + record * record_bytes;
    if (!record && l->head_bytes) put_head(job, job->blocks + block * stride, rows[lane]);
    if (lane + 1 < count && ++record == per_block) block++, record = 0;
  }
  out.count = count, out.is_transposed = count == LANES && rows[0] == rows[LANES - 1] && record_bytes % LANES == 0;
  for (int lane = 0, bytes = record_bytes; lane < count; lane++) {
    uint8_t *start = out.starts[lane];
    for (int at = 0; at + LANES <= bytes; at += LANES) *(lanes *)(start + at) = splat(0);
    for (int at = bytes & -LANES; at < bytes; at++) start[at] = 0;
  }

  const int ahead = LANES * record_bytes / l->rows; /* of the next 16 records, to fetch during each row */
  for (int row = 0; row < rows[0]; row++) {
    out.has_row = (lanes)(splat(row) < rows);
    if (row + 1 < rows[0]) prefetch(sources[0], row_bytes, LANES * job->type->bytes);
    prefetch(out.starts[LANES - 1], record_bytes + row * ahead, ahead);
    tmac_gguf_split(job->type, sources, items);
    if (has_table(l)) to_symbols(l, job->type, items, symbols);
    if (l->stored_codes) to_planes(l, items);
    for (const piece *p = l->pieces; p < l->pieces + l->piece_count; p++)
      for (int share = 0; !p->per_block && share < shares; share++)
        if (put_piece(&out, l, p, row, share, job->type, items, symbols)) return TMAC_ERROR_VALUE;
    for (int lane = 0; lane < LANES; lane++) sources[lane] += row + 1 < rows[lane] ? row_bytes : 0;
  }

  for (int at = 0; out.is_transposed && at < record_bytes; at += LANES) {
    lanes square[LANES];
    for (int lane = 0; lane < LANES; lane++) square[lane] = *(lanes *)(out.starts[lane] + at);
    transpose(square);
    for (int lane = 0; lane < LANES; lane++) *(lanes *)(out.starts[lane] + at) = square[lane];
  }
  return TMAC_OK;
}

static void pack_task(void *context, int64_t task) {
  packing *job = context;
  const int64_t end = least((task + 1) * RECORDS_PER_TASK, job->record_count);
  for (int64_t first = task * RECORDS_PER_TASK; first < end && !job->error; first += LANES)
    if (pack_records(job, first, (int)least(LANES, end - first))) job->error = TMAC_ERROR_VALUE;
}

int tmac_pack_gguf(const tmac_layer *layer, int type, const void *blocks, size_t blocks_size, void *packed,
                   size_t packed_size, tmac_pool *pool) {
  const tmac_gguf_type *found;
  int error = blocks ? find_type(layer, type, &found) : TMAC_ERROR_ARGUMENT;
  if (error) return error;
  const int64_t per_block = layer->inputs / found->inputs;
  if (blocks_size < (size_t)(layer->outputs * per_block * found->bytes)) return TMAC_ERROR_SIZE;
  if ((error = check_buffer(packed, packed_size, tmac_packed_size(layer)))) return error;
  clear_header(packed);
  const int64_t count = blocks_of(layer) * per_block;
  packing job = {layer, found, blocks, (uint8_t *)packed + HEADER_BYTES, count, TMAC_OK};
  const int64_t tasks = ceil_div(count, RECORDS_PER_TASK);
  if (pool) pool->run(pool, (int)layer->threads, pack_task, &job, tasks);
  for (int64_t task = 0; !pool && task < tasks; task++) pack_task(&job, task);
  if (!job.error) write_header(packed, layer, found->zero);
  return job.error;
}

/* ---- Unpacking: 16 records of one row at a time. ---- */

typedef struct {
  const uint8_t *starts[LANES];
} sources;

static inline lanes byte_at(const sources *in, int at) {
  lanes byte;
  for (int lane = 0; lane < LANES; lane++) byte[lane] = in->starts[lane][at];
  return byte;
}

/* Adds the piece's bits, from bit `at`, to a value of `bytes` bytes. */
static void get_value(const sources *in, const piece *p, int at, lanes *value, int bytes) {
  const int end = (int)least(p->first_bit + p->bits, 8 * bytes);
  for (int bit = p->first_bit, width; bit < end; bit += width, at += width) {
    width = bits_within_bytes(bit, at, end - bit);
    value[bit >> 3] |= up(bits_of(byte_at(in, at >> 3), at & 7, low_mask(width)), bit & 7);
  }
}

/* Four codes lie in four neighbouring bytes, so one load from each record brings them all. */
static void gather_codes(const sources *in, const piece p, int start, lanes *codes, int fours) {
  for (int four = 0; four < fours; four++, codes += 4) {
    const int at = start + p.item_at[four];
    uint32_t __attribute__((vector_size(4 * LANES))) words;
#pragma clang loop unroll(full)
    for (int lane = 0; lane < LANES; lane++) words[lane] = *(const loose_u32 *)(in->starts[lane] + (at >> 3));
    for (int i = 0; i < 4; i++)
      codes[i] |= up(bits_of(__builtin_convertvector(words >> 8 * i, lanes), at & 7, low_mask(p.bits)), p.first_bit);
  }
}

static void gather_planes(const sources *in, const piece p, int start, lanes *codes, int fours) {
  for (int plane = 0; plane < p.bits; plane++)
    for (int four = 0, first = start + p.bit_at[plane]; four < fours; four++) {
      const int at = first + p.item_at[four];
      const lanes byte = byte_at(in, at >> 3);
      for (int i = 0; i < 4; i++) codes[4 * four + i] |= up(bits_of(byte, (at & 7) + i, splat(1)), p.first_bit + plane);
    }
}

/* A symbol may be spread over several pieces, so this reads them all. */
SPECIALISED void get_symbol(const sources *in, const layout *l, int row, int item, lanes *bytes, int count) {
  for (int i = 0; i < count; i++) bytes[i] = splat(0);
  for (const piece *p = l->pieces; p < l->pieces + l->piece_count; p++)
    if (p->field == SYMBOLS) get_value(in, p, piece_start(l, p, row) + p->item_at[item], bytes, count);
}

/* For a layout with symbols and no table, such as one in base 3. */
static int get_symbols(const sources *in, const layout *l, int row, lanes *codes) {
  const spelling s = l->spelling;
  for (int item = 0, first = 0; first < l->inputs; item++, first += s.run) {
    lanes bytes[SYMBOL_BYTES];
    get_symbol(in, l, row, item, bytes, SYMBOL_BYTES);
    for (int lane = 0, count = (int)least(s.run, l->inputs - first); lane < LANES; lane++) {
      uint32_t symbol = 0;
      for (int i = 0; i < SYMBOL_BYTES; i++) symbol |= (uint32_t)bytes[i][lane] << 8 * i;
      if (symbol >= (uint32_t)s.count || (uint32_t)l->symbols[s.entries[symbol]] != symbol) return TMAC_ERROR_VALUE;
      for (int i = 0; i < count; i++) *lane_of(codes + first + i, lane) = s.entries[symbol] >> i * s.width & ((1 << s.width) - 1);
    }
  }
  return TMAC_OK;
}

/* Weights from tmac_pack may have any codebook. It is the same in every block and row, so one will do. */
static int has_codebook_of(const cursor *c, const tmac_gguf_type *type) {
  for (int code = 0; has_field(c->layout, CODEBOOK) && code < 1 << c->layout->bits; code++)
    if (get_codebook(c, code) != type->codebook[code]) return 0;
  return 1;
}

static int get_table_symbols(const sources *in, const layout *l, int row, const tmac_gguf_type *type, lanes items[ITEMS]) {
  symbol symbols[MOST_SYMBOLS];
  for (int item = 0; item < l->inputs / l->grid->symbol_run; item++) get_symbol(in, l, row, item, symbols[item], 2);
  return from_symbols(l, type, symbols, items);
}

static void get_flags(const sources *in, const layout *l, const piece *p, int start, lanes items[ITEMS]) {
  for (int item = 0; item < l->inputs / l->grid->flag_run; item++) {
    const int at = start + p->item_at[item];
    add_flag(l->grid, items, item, bits_of(byte_at(in, at >> 3), at & 7, splat(1)));
  }
}

static int get_share(const sources *in, const layout *l, int row, int share, const tmac_gguf_type *type, lanes items[ITEMS]) {
  for (const piece *p = l->pieces; p < l->pieces + l->piece_count; p++) {
    const int start = piece_start(l, p, row);
    lanes *values = items + first_item(l, p, share);
    switch (p->field) {
      case CODES: (p->planes ? gather_planes : gather_codes)(in, *p, start, values, l->inputs / 4); break;
      case FLAGS: get_flags(in, l, p, start, items); break;
      case SYMBOLS:
      case CODEBOOK:
      case FACTORS: break;
      case SUB_SCALES:
      case SUB_OFFSETS:
        for (int i = 0; i < l->inputs / l->group; i++) get_value(in, p, start + p->item_at[i], values + i, 1);
        break;
      default: get_value(in, p, start + p->item_at[0], values, 2);
    }
  }
  if (has_table(l)) return get_table_symbols(in, l, row, type, items);
  if (l->own_codes) return from_planes(l, items);
  return l->spelling.run ? get_symbols(in, l, row, items + AT_CODES + share * l->inputs) : TMAC_OK;
}

static int unpack_records(const layout *l, const tmac_gguf_type *type, const uint8_t *first, int count, int row,
                          uint8_t *blocks) {
  lanes items[ITEMS];
  for (int i = 0; i < type->inputs; i++) items[AT_CODES + i] = splat(0);
  for (int i = AT_SUB_SCALES; i < (type->has_places ? ITEMS : AT_PLACES); i++) items[i] = splat(0);
  for (int share = 0, shares = shares_of(l, type); share < shares; share++) {
    sources in;
    for (int lane = 0; lane < LANES; lane++) in.starts[lane] = first + (least(lane, count - 1) * shares + share) * l->record_bytes;
    if (get_share(&in, l, row, share, type, items)) return TMAC_ERROR_VALUE;
  }
  return tmac_gguf_join(type, items, blocks, count) ? TMAC_OK : TMAC_ERROR_VALUE;
}

int tmac_unpack_gguf(const tmac_layer *layer, int type, const void *packed, size_t packed_size, int64_t first_output,
                     int64_t outputs, void *blocks, size_t blocks_size) {
  const tmac_gguf_type *found;
  int error = blocks ? find_type(layer, type, &found) : TMAC_ERROR_ARGUMENT;
  if (error) return error;
  if (first_output < 0 || outputs < 0 || outputs > layer->outputs - first_output) return TMAC_ERROR_ARGUMENT;
  if ((error = check_packed(layer, packed, packed_size))) return error;
  const layout *l = layout_of(layer);
  const int64_t per_block = layer->inputs / found->inputs, record_bytes = shares_of(l, found) * l->record_bytes;
  if (blocks_size < (size_t)(outputs * per_block * found->bytes)) return TMAC_ERROR_SIZE;
  const cursor top = row_cursor(l, packed, block_bytes(layer), 0);
  if (((const header *)packed)->zero != found->zero || !has_codebook_of(&top, found)) return TMAC_ERROR_VALUE;

  uint8_t *next = blocks;
  for (int64_t output = first_output; output < first_output + outputs; output++) {
    const cursor c = row_cursor(l, packed, block_bytes(layer), output);
    if (l->real == E4M3 && get_real(&c, FACTORS) != found->factor) return TMAC_ERROR_VALUE;
    for (int64_t record = 0; !error && record < per_block; record += LANES) {
      const int count = (int)least(LANES, per_block - record);
      error = unpack_records(l, found, c.block + l->head_bytes + record * record_bytes, count, c.row, next);
      next += count * found->bytes;
    }
  }
  return error;
}
