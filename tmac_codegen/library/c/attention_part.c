/* One thread's part of attention: it reads the mask, gathers the queries, calls the kernels, and writes the results. */
#include "attention.h"
#include "reals.h"

#define LOG2_E 1.44269504f
#define NO_TOP (-1e30f) /* finite, so that the difference of two is */
#define HIDING (-__builtin_inff())
enum { HALF_HIDING = 0xfc00 };

/* Rounding moves a logit by about |q| |key| / 80,000, as definitions/attention/shorts.py derives. This keeps the NMSE that
 * follows under 1e-5. A value that is shorter than the second number has lost digits. */
#define MOST_FOR_ROUNDING (200 * LOG2_E)
#define SHORTEST_FOR_ROUNDING 1e-15f

/* How much of a tile a token sees. */
typedef enum { NOTHING, ALL, SOME } sight;

typedef struct {
  int64_t *key_starts, *value_starts;
  uint8_t *sights;  /* of each token */
  float *masks;     /* [token][key], for those that see SOME */
  float *bias;      /* of a block */
  char *queries;    /* each block's floats, and then the same rounded */
  float *longest;   /* each block's longest query */
  float *tile;      /* as `prepare` leaves it */
  float *rounded;   /* as `round_tile` does */
  char *end;
} scratch;

static int64_t whole_lines(int64_t bytes) { return ceil_div(bytes, ALIGNMENT) * ALIGNMENT; }
static float greater(float a, float b) { return b > a ? b : a; }

static void *take(uintptr_t *next, int64_t bytes) {
  const uintptr_t start = *next;
  *next += (uintptr_t)whole_lines(bytes);
  return (void *)start;
}

static void lay_out(const attention_call *call, char *memory, scratch *s) {
  const attention_kernels *k = call->kernels;
  const int64_t blocks = call->part_groups * call->blocks, sizes = call->entry->key_size + call->entry->value_size;
  uintptr_t next = (uintptr_t)memory;
  s->key_starts = take(&next, 8 * k->keys);
  s->value_starts = take(&next, 8 * k->keys);
  s->sights = take(&next, call->part_tokens);
  s->masks = take(&next, 4 * call->part_tokens * k->keys);
  s->bias = take(&next, 4 * k->rows * k->keys);
  s->queries = take(&next, blocks * call->query_bytes * (k->round_queries ? 2 : 1));
  s->longest = take(&next, 4 * blocks);
  s->tile = take(&next, k->prepare ? 4 * k->keys * sizes : 0);
  s->rounded = take(&next, k->round_tile ? k->keys * (8 + 2 * sizes) : 0);
  s->end = (char *)next;
}

int64_t tmac_part_scratch_bytes(const attention_call *call) {
  scratch s;
  lay_out(call, 0, &s);
  return (int64_t)(uintptr_t)s.end;
}

int64_t tmac_part_state_bytes(const attention_call *call) {
  return ALIGNMENT + 4 * call->part_groups * call->blocks * call->state_floats;
}

/* For x up to 0. */
static float two_to(float x) {
  if (x < -100) return 0;
  const word shifted = {x + (0x1.8p23f + 127)}, whole = {.bits = shifted.bits << 23};
  const float y = (x - (shifted.value - (0x1.8p23f + 127))) / LOG2_E;
  return whole.value * (1 + y * (1 + y * (1 / 2.f + y * (1 / 6.f + y * (1 / 24.f + y * (1 / 120.f + y / 720.f))))));
}

/* ALiBi's. The first power of two of the heads take whole steps, and the rest the half steps between. */
static float slope_of(const tmac_heads *in, int64_t head) {
  if (!(in->max_bias > 0)) return 1;
  const int64_t whole = (int64_t)1 << (63 - __builtin_clzll((uint64_t)in->heads));
  const float steps = head < whole ? (float)(head + 1) : (float)(head - whole) + 0.5f;
  return two_to(-in->max_bias * steps / (float)whole);
}

static const char *row_of(const tmac_rows *rows, int64_t sequence, int64_t head, int64_t row) {
  return (const char *)rows->data + sequence * rows->sequence + head * rows->head + row * rows->row;
}

static int64_t rows_in(const attention_call *call, const attention_part *part) {
  return (part->tokens.end - part->tokens.first) * call->sharing;
}

/* ---- The mask ---- */

static const uint16_t *mask_of(const attention_call *call, const attention_part *part, int64_t token) {
  const tmac_heads *in = &call->in;
  const int64_t head = part->groups.first * call->sharing % in->mask_heads;
  return (const uint16_t *)row_of(&in->mask, part->sequence % in->mask_sequences, head, token);
}

static sight sight_of(const uint16_t *mask, int64_t count) {
  uint16_t any = 0, shown = 0;
  for (int64_t key = 0; key < count; key++) {
    any |= mask[key];
    shown |= mask[key] ^ HALF_HIDING;
  }
  return !shown ? NOTHING : any ? SOME : ALL;
}

static int64_t place_in_cache(const tmac_heads *in, int64_t sequence, int64_t key) {
  return in->key_rows ? in->key_rows[sequence * in->keys + key] : key;
}

/* Fills the sights, masks and starts for the tile from `first`, and returns whether any token sees any of it.
 * A key that none sees, or that lies past the last, is replaced by one that is seen. So it is never read. */
static int look_at_tile(const attention_call *call, const attention_part *part, int64_t first, const scratch *s) {
  const tmac_heads *in = &call->in;
  const int64_t keys = call->kernels->keys, count = least(keys, part->keys.end - first);
  uint64_t present = 0, seen = 0;
  for (int64_t key = 0; in->key_rows && key < count; key++)
    present |= (uint64_t)(place_in_cache(in, part->sequence, first + key) >= 0) << key;
  if (!in->key_rows) present = ~0ull >> (64 - count);
  const int is_whole = present == ~0ull >> (64 - keys);
  for (int64_t token = 0; token < part->tokens.end - part->tokens.first; token++) {
    const uint16_t *mask = in->mask.data ? mask_of(call, part, part->tokens.first + token) + first : 0;
    const sight found = mask ? sight_of(mask, count) : ALL;
    s->sights[token] = found == ALL && !is_whole ? SOME : found;
    if (s->sights[token] == ALL) seen = present;
    for (int64_t key = 0; s->sights[token] == SOME && key < keys; key++) {
      const uint16_t half = !(present >> key & 1) ? HALF_HIDING : mask ? mask[key] : 0;
      s->masks[token * keys + key] = from_half(half);
      seen |= (uint64_t)(half != HALF_HIDING) << key;
    }
  }
  if (!seen) return 0;
  const int stand_in = __builtin_ctzll(seen);
  for (int64_t key = 0; key < keys; key++) {
    const int64_t row = place_in_cache(in, part->sequence, first + (seen >> key & 1 ? key : stand_in));
    s->key_starts[key] = row * (in->k.row / 2);
    s->value_starts[key] = row * (in->v.row / 2);
  }
  return 1;
}

/* What the tokens of some rows see together. */
static sight sight_of_rows(const attention_call *call, range rows, const scratch *s) {
  const uint32_t first = (uint32_t)rows.first / (uint32_t)call->sharing;
  for (int64_t token = first + 1; token * call->sharing < rows.end; token++)
    if (s->sights[token] != s->sights[first]) return SOME;
  return s->sights[first];
}

/* Rows past the end see nothing. */
static void write_bias(const attention_call *call, int64_t group, range rows, const scratch *s) {
  const attention_kernels *k = call->kernels;
  const int64_t keys = k->keys, step = k->rows_last ? k->rows : 1;
  for (int64_t row = rows.first; row < rows.first + k->rows; row++) {
    const int64_t token = row / call->sharing;
    const sight own = row < rows.end ? s->sights[token] : NOTHING;
    float *bias = s->bias + (row - rows.first) * (k->rows_last ? 1 : keys);
    if (own == SOME) {
      const float slope = greater(slope_of(&call->in, group * call->sharing + row % call->sharing), 1e-30f) * LOG2_E;
      for (int64_t key = 0; key < keys; key++) bias[key * step] = s->masks[token * keys + key] * slope;
    } else {
      for (int64_t key = 0; key < keys; key++) bias[key * step] = own == ALL ? 0 : HIDING;
    }
  }
}

/* ---- The kernels ---- */

/* NaN doesn't count. */
static float greatest_of(const float *values, int64_t count) {
  float most[4] = {0, 0, 0, 0};
  for (int64_t at = 0; at < count; at += 4)
    for (int lane = 0; lane < 4; lane++) most[lane] = greater(most[lane], values[at + lane]);
  return greater(greater(most[0], most[1]), greater(most[2], most[3]));
}

static char *queries_of(const attention_call *call, const scratch *s, int64_t block, int rounded) {
  return s->queries + (rounded * call->part_groups * call->blocks + block) * call->query_bytes;
}

/* Gathers a block's queries, scaled so that their products are logits in powers of two, and clears its state. */
static void start_block(const attention_call *call, const attention_part *part, int64_t group, int64_t first_row,
                        float *queries, float *state) {
  const attention_kernels *k = call->kernels;
  const int64_t size = call->entry->key_size, step = k->rows_last ? k->rows : 1;
  const float scale = call->in.scale * LOG2_E;
  for (int64_t row = 0; row < k->rows; row++) {
    const int64_t own = least(first_row + row, rows_in(call, part) - 1), token = part->tokens.first + own / call->sharing;
    const float *q = (const float *)row_of(&call->in.q, part->sequence, group * call->sharing + own % call->sharing, token);
    float *to = queries + row * (k->rows_last ? 1 : size);
    for (int64_t channel = 0; channel < size; channel++) to[channel * step] = q[channel] * scale;
    state[row] = NO_TOP;
  }
  for (int64_t at = k->rows, end = call->state_floats; at < end; at++) state[at] = 0;
}

static void start_part(const attention_call *call, const attention_part *part, float *states, const scratch *s) {
  const attention_kernels *k = call->kernels;
  for (int64_t group = part->groups.first; group < part->groups.end; group++) {
    int64_t block = (group - part->groups.first) * call->blocks;
    for (int64_t row = 0; row < rows_in(call, part); row += k->rows, block++) {
      float *queries = (float *)queries_of(call, s, block, 0);
      start_block(call, part, group, row, queries, states + block * call->state_floats);
      if (!k->round_queries) continue;
      k->round_queries(queries, queries_of(call, s, block, 1));
      s->longest[block] = greatest_of((const float *)queries_of(call, s, block, 1), k->rows);
    }
  }
}

typedef struct {
  const char *start;
  int64_t step;
} stretch;

/* What a group's kernels prefetch. Where the part reads every byte of the next tile, its groups fetch equal shares of that,
 * in the order of memory. Otherwise each fetches its own next rows. */
static stretch ahead_of(const attention_call *call, const attention_part *part, const tmac_rows *rows, int64_t row_bytes,
                        int64_t head, int64_t next) {
  const tmac_heads *in = &call->in;
  const int64_t row = next < in->keys ? place_in_cache(in, part->sequence, next) : 0;
  if (call->part_groups == in->key_heads && rows->head == row_bytes && rows->row == in->key_heads * row_bytes)
    return (stretch){row_of(rows, part->sequence, head * call->kernels->keys, row), row_bytes};
  return (stretch){row_of(rows, part->sequence, head, row), rows->row};
}

static void meet_tile(const attention_call *call, const attention_part *part, int64_t group, int64_t first, float *states,
                      const scratch *s) {
  const tmac_heads *in = &call->in;
  const attention_kernels *k = call->kernels;
  const int64_t head = group * call->sharing / (in->heads / in->key_heads);
  const char *keys = row_of(&in->k, part->sequence, head, 0), *values = row_of(&in->v, part->sequence, head, 0);
  stretch next_keys = ahead_of(call, part, &in->k, call->entry->key_bytes, head, first + k->keys);
  stretch next_values = ahead_of(call, part, &in->v, call->entry->value_bytes, head, first + k->keys);

  float longest_key = __builtin_inff();
  if (k->round_tile) {
    k->round_tile(keys, values, s->key_starts, s->value_starts, s->rounded);
    const float longest_value = greatest_of(s->rounded + k->keys, k->keys);
    if (longest_value > SHORTEST_FOR_ROUNDING && longest_value < 1e18f) longest_key = greatest_of(s->rounded, k->keys);
  }
  int is_prepared = 0;
  int64_t block = (group - part->groups.first) * call->blocks;
  for (int64_t row = 0; row < rows_in(call, part); row += k->rows, block++) {
    const range rows = {row, least(row + k->rows, rows_in(call, part))};
    const sight seen = sight_of_rows(call, rows, s);
    if (seen == NOTHING) continue;
    if (seen == SOME) write_bias(call, group, rows, s);
    const int rounds = k->round_tile && s->longest[block] * longest_key <= MOST_FOR_ROUNDING;
    if (!rounds && k->prepare && !is_prepared++) k->prepare(keys, values, s->key_starts, s->value_starts, s->tile);
    const void *tile = rounds ? s->rounded : k->prepare ? s->tile : (const void *)keys;
    (rounds ? k->attend_rounded : k->attend)(
        queries_of(call, s, block, rounds), tile, values, s->key_starts, s->value_starts, s->bias,
        states + block * call->state_floats, next_keys.start, next_values.start, next_keys.step, next_values.step,
        seen == SOME, in->soft_cap * LOG2_E);
    next_keys.step = next_values.step = 0; /* once is enough */
  }
}

void tmac_part_attend(const attention_call *call, const attention_part *part, char *state, char *memory) {
  scratch s;
  lay_out(call, memory, &s);
  float *states = (float *)(state + ALIGNMENT);
  *state = 0;
  for (int64_t first = part->keys.first; first < part->keys.end; first += call->kernels->keys) {
    if (!look_at_tile(call, part, first, &s)) continue;
    if (!*state) start_part(call, part, states, &s);
    *state = 1;
    for (int64_t group = part->groups.first; group < part->groups.end; group++) meet_tile(call, part, group, first, states, &s);
  }
}

/* ---- Results ---- */

/* Merges a row's states, and returns whether its result is finite. A row that saw no key is 0. */
static int finish_row(const attention_call *call, const attention_part *part, int64_t group, int64_t row,
                      const char *states, int64_t count) {
  const tmac_heads *in = &call->in;
  const attention_kernels *k = call->kernels;
  const int64_t size = call->entry->value_size, step = k->rows_last ? k->rows : 1, apart = tmac_part_state_bytes(call);
  const int64_t head = group * call->sharing + row % call->sharing, token = part->tokens.first + row / call->sharing;
  const int64_t block = (group - part->groups.first) * call->blocks + row / k->rows, within = row % k->rows;
  const char *end = states + count * apart;
  const int64_t start = ALIGNMENT + 4 * block * call->state_floats;
  float *restrict y = in->y + ((part->sequence * in->tokens + token) * in->heads + head) * size;

  const float sink = in->sinks ? in->sinks[head] * LOG2_E : HIDING;
  float top = greater(NO_TOP, sink);
  for (const char *each = states; each < end; each += apart)
    if (*each) top = greater(top, ((const float *)(each + start))[within]);
  float total = two_to(sink - top);
  for (int64_t channel = 0; channel < size; channel++) y[channel] = 0;
  for (const char *each = states; each < end; each += apart) {
    if (!*each) continue;
    const float *state = (const float *)(each + start), *out = state + 2 * k->rows + within * (k->rows_last ? 1 : size);
    const float weight = two_to(state[within] - top);
    total += weight * state[k->rows + within];
    for (int64_t channel = 0; channel < size; channel++) y[channel] += weight * out[channel * step];
  }
  const float inverse = total == 0 ? 0 : 1 / total;
  int spoilt = 0;
  for (int64_t channel = 0; channel < size; channel++) {
    y[channel] *= inverse;
    spoilt |= y[channel] - y[channel] != 0;
  }
  return !spoilt;
}

/* A kernel multiplies a hidden value by 0, so one that is not finite spoils tokens that can't see it. Such a token is
 * therefore done again alone, and then meets only the keys that it sees. */
void tmac_part_finish(const attention_call *call, const attention_part *part, int64_t group, const char *states,
                      int64_t count, char *spare, char *scratch) {
  const int64_t tokens = part->tokens.end - part->tokens.first, sharing = call->sharing;
  for (int64_t token = 0; token < tokens; token++) {
    int is_finite = 1;
    for (int64_t row = token * sharing; row < (token + 1) * sharing; row++)
      is_finite &= finish_row(call, part, group, row, states, count);
    if (is_finite || tokens == 1 || !call->in.mask.data) continue;
    const int64_t own = part->tokens.first + token;
    const attention_part alone = {part->sequence, {group, group + 1}, {own, own + 1}, {0, call->in.keys}};
    tmac_part_attend(call, &alone, spare, scratch);
    for (int64_t row = 0; row < sharing; row++) finish_row(call, &alone, group, row, spare, 1);
  }
}
