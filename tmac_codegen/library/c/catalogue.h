/* What a bundle holds. The generator writes these tables, and the rest of the library reads them. */
#pragma once
#include "machine.h"
#include "tmac.h"

enum { ALIGNMENT = 64, HEADER_BYTES = 64, MAX_ROWS = 64, MAX_SPAN = 512, MAX_WIDTH = 1 << 24 };
enum { CODES, SCALES, ZEROS, OFFSETS, SUB_SCALES, SUB_OFFSETS, CODEBOOK, SYMBOLS, FLAGS, FACTORS };
enum { CODEBOOK_BIAS = 128, GRID_CODES = 16 };
enum { FLOAT16, BFLOAT16, FLOAT32, E8M0, E4M3 };
enum { CONSTANT, INTEGER, REAL };

/* A bit lies row_at[row] + item_at[item] + bit_at[bit] bits past `offset`. For codes, item_at counts in fours:
 * with `planes`, a nibble holds one bit of the four; without, they lie at one place in four neighbouring bytes. */
typedef struct {
  int field, per_block, offset, first_bit, bits, planes;
  const int32_t *row_at, *item_at, *bit_at;
  int together; /* for the packer: the neighbouring items, up to 4, that share a byte. 0 if an item may cross bytes. */
} piece;

/* A format's grid. A key is an entry's levels, four bits each, with the first at the very top. */
typedef struct {
  int run, count, flag_run;
  const uint64_t *keys;
  const uint16_t *sorted; /* the entries' places, in the order of their keys */
  /* The layout's table, if `symbols` isn't NULL. */
  int symbol_run, level_bits, flags_in_symbols;
  int symbols_are_places;  /* whether the table is the grid itself */
  const uint16_t *symbols; /* [count][run / symbol_run] */
  const int8_t *values; /* [2^bits], or NULL */
  int divisor;
  /* On weighted planes, for each entry of up to 8 codes: a byte of each of four planes, and then the bits that flags change. */
  const uint64_t *planes;
} grid;

/* The place of an entry that starts with the first `length` levels of a key, whose others are 0. If there is none, -1. */
static inline int find_entry(const grid *g, uint64_t key, int length) {
  const uint16_t *place = g->sorted;
  for (int left = g->count; left > 1; left -= left / 2) place += g->keys[place[left / 2 - 1]] < key ? left / 2 : 0;
  return (g->keys[*place] ^ key) >> (64 - 4 * length) ? -1 : *place;
}

/* The way back from a layout's symbols, if it has any: each stands for `run` numbers of `width` bits, the first lowest. */
typedef struct {
  int run, width, count;
  const uint32_t *entries;
} spelling;

typedef struct {
  uint64_t id;
  int bits, group, zeros, offsets, real, super_group, sub_bits, sub_lowest, fixed_zero;
  int rows, inputs, span, spans, head_bytes, record_bytes, piece_count;
  const piece *pieces;
  int run; /* codes in a symbol */
  const int32_t *symbols;
  int sub_odd, zero_is_fixed;
  int least_entry, greatest_entry; /* of a codebook */
  const grid *grid; /* or NULL */
  spelling spelling;
  const uint8_t *stored_codes, *own_codes; /* on weighted planes, from a format's code to its bits, and back */
} layout;

/* Four codes, each through one of those tables. */
static inline uint32_t recoded(const uint8_t table[GRID_CODES], uint32_t four) {
  uint32_t result = 0;
  for (int shift = 0; shift < 32; shift += 8) result |= (uint32_t)table[four >> shift & (GRID_CODES - 1)] << shift;
  return result;
}

typedef struct {
  uint64_t id;
  void (*run)(const float *x, void *workspace, int64_t spans);
  int span_bytes;
} tables;

typedef struct kernel {
  void (*run)(const void *weights, const void *workspace, float *y, const void *constants, int64_t blocks,
              int64_t records, int64_t tiles, int64_t token_lines, int64_t y_stride, float zero, int64_t first,
              int64_t all_records);
  int streams, tokens;
  int elastic; /* whether it takes one tile of any size up to `tokens`. It is then given that size as `tiles`. */
  const void *constants;
  const tables *tables;
  const struct kernel *plainest; /* one stream and one token, from the same tables */
  const struct kernel *on_cores; /* NULL, unless this needs a matrix unit: then one with the same bits that doesn't */
} kernel;

/* Serves the batches from `batch` up that no later choice serves. A plan's first choice has a batch of 1. */
typedef struct {
  int64_t batch, panel;
  int64_t panel_inputs; /* about how many inputs a call of the kernel takes. With 0, it can only take them all. */
  const kernel *kernel;
  const int32_t *left_over; /* the tokens that its kernel leaves of a batch of one tile, and of each up to three tiles */
  int64_t matrix_threads;   /* how many threads run a kernel that needs a matrix unit */
} choice;

typedef struct {
  int64_t outputs, inputs, threads;
  int choice_count;
  const choice *choices;
} plan;

/* One format on one target. Better targets come first. */
typedef struct {
  const char *const *names; /* ends in NULL; the first is the format's own */
  const char *target;
  uint32_t features;
  const layout *layout;
  int plan_count;
  const plan *plans;
} entry;

extern const entry tmac_entries[];
extern const int tmac_entry_count;

/* Which of the `wanted` features this process may use. Each architecture has its own, in features.c. */
uint32_t tmac_cpu_features(uint32_t wanted);

/* The first bytes of packed weights. */
enum { PACKED_VERSION = 1 };
#define PACKED_MAGIC 0x4b43415043414d54ull /* "TMACPACK" */
typedef struct __attribute__((may_alias)) {
  uint64_t magic;
  uint32_t version;
  float zero;
  uint64_t layout;
  int64_t outputs, inputs;
} header;

typedef uint32_t __attribute__((aligned(1), may_alias)) loose_u32;

/* The slots of tmac_layer.internal. */
enum { ENTRY, PLAN, PACKED, BIAS, ORDER, MATRIX_THREADS /* one more than tmac_set_matrix_threads was given, or 0 */ };

typedef struct {
  int64_t first, end;
} range;

static inline int64_t most(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
static inline int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int is_found(const tmac_layer *layer) { return layer && layer->internal[ENTRY]; }
static inline const layout *layout_of(const tmac_layer *layer) { return ((const entry *)layer->internal[ENTRY])->layout; }
static inline int has_table(const layout *l) { return l->grid && l->grid->symbols; }
static inline const char *format_of(const tmac_layer *layer) { return ((const entry *)layer->internal[ENTRY])->names[0]; }
static inline int64_t blocks_of(const tmac_layer *layer) { return ceil_div(layer->outputs, layout_of(layer)->rows); }
static inline int64_t records_of(const tmac_layer *layer) { return ceil_div(layer->inputs, layout_of(layer)->inputs); }
static inline int64_t block_bytes(const tmac_layer *layer) {
  return layout_of(layer)->head_bytes + records_of(layer) * layout_of(layer)->record_bytes;
}

static inline int64_t matrix_threads_of(const tmac_layer *layer, const choice *c) {
  return layer->internal[MATRIX_THREADS] ? (intptr_t)layer->internal[MATRIX_THREADS] - 1 : c->matrix_threads;
}

static inline int takes_zero(const layout *l, float zero) {
  return zero - zero == 0 && (!l->zero_is_fixed || zero == (float)l->fixed_zero);
}

/* How many items of a field go with the first `inputs` of a record. */
static inline int items_for(const layout *l, int field, int inputs) {
  if (field == CODEBOOK) return 1 << l->bits;
  if (field == SYMBOLS) return (int)ceil_div(inputs, l->spelling.run);
  if (field == FLAGS) return (int)ceil_div(inputs, l->grid->flag_run);
  if (field == SUB_SCALES || field == SUB_OFFSETS) return (int)ceil_div(inputs, l->group);
  return field == CODES ? inputs : 1;
}

/* Packs row `from` of the source as the layer's `output`. The outputs of a block must come in order. */
int tmac_pack_row(const tmac_layer *layer, const tmac_source *source, int64_t from, float zero, void *packed, int64_t output);

/* Adds one whole record of an output to a block that was cleared, in a layout with no head, grid or second level. */
int tmac_pack_group(const tmac_layer *layer, const uint8_t *codes, float scale, float zero, float offset, void *packed,
                    int64_t output, int64_t record);

static inline int check_buffer(const void *buffer, size_t size, size_t needed) {
  if (!buffer || !needed) return TMAC_ERROR_ARGUMENT;
  if ((uintptr_t)buffer % ALIGNMENT) return TMAC_ERROR_ALIGNMENT;
  return size < needed ? TMAC_ERROR_SIZE : TMAC_OK;
}

/* Packing clears the header first and writes it last, so that weights whose packing failed can't be bound. */
static inline void clear_header(void *packed) {
  for (int i = 0; i < HEADER_BYTES; i++) ((uint8_t *)packed)[i] = 0;
}

static inline void write_header(header *head, const tmac_layer *layer, float zero) {
  head->magic = PACKED_MAGIC, head->version = PACKED_VERSION, head->zero = zero, head->layout = layout_of(layer)->id;
  head->outputs = layer->outputs, head->inputs = layer->inputs;
}

/* Whether these are whole packed weights of the layer's layout and shape. */
static inline int check_packed(const tmac_layer *layer, const header *head, size_t size) {
  const int error = check_buffer(head, size, HEADER_BYTES);
  if (error) return error;
  if (head->magic != PACKED_MAGIC || head->version != PACKED_VERSION || head->layout != layout_of(layer)->id ||
      head->outputs != layer->outputs || head->inputs != layer->inputs)
    return TMAC_ERROR_LAYOUT;
  return size < tmac_packed_size(layer) ? TMAC_ERROR_SIZE : TMAC_OK;
}

static inline int same_text(const char *a, const char *b) {
  while (*a && *a == *b) a++, b++;
  return *a == *b;
}

static inline int answers_to(const entry *e, const char *format) {
  const char *const *name = e->names;
  while (*name && !same_text(*name, format)) name++;
  return *name != 0;
}
