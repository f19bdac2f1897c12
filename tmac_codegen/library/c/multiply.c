/* The driver: cuts a product into whole tiles for the generated kernels, and deals with the edges. */
#include "job.h"

static int64_t tile_for(const kernel *k, int64_t tokens) { return k->elastic ? least(k->tokens, tokens) : k->tokens; }

static const choice *choose(const tmac_layer *layer, int64_t batch) {
  const plan *p = layer->internal[PLAN];
  const choice *c = p->choices + p->choice_count - 1;
  while (c->batch > batch) c--;
  return c;
}

/* An odd number of cache lines, so that a tile's tokens fall in different sets of the cache. */
static int64_t token_bytes(const tmac_layer *layer, const kernel *k) {
  return (ceil_div(records_of(layer) * layout_of(layer)->spans * k->tables->span_bytes, ALIGNMENT) | 1) * ALIGNMENT;
}

/* The tokens of a batch that one kernel takes, with its own kind of tables. Those that it leaves are cut as if they
 * were the batch. planning/stretches.py decides the cuts, and the plan lists them. */
typedef struct {
  const choice *choice;
  const kernel *kernel; /* the choice's */
  int64_t first, tokens, tile, token_bytes;
  char *tables;
} stretch;

static int next_stretch(const job *j, stretch *s) {
  s->tables += s->tokens * s->token_bytes, s->first += s->tokens;
  if (s->first == j->batch) return 0;
  const int64_t left = j->batch - s->first;
  s->choice = choose(j->layer, left), s->kernel = s->choice->kernel;
  const int64_t tile = s->tile = tile_for(s->kernel, left);
  s->tokens = s->kernel->elastic ? tile : left - s->choice->left_over[left % tile + (left < 2 * tile ? 0 : tile)];
  s->token_bytes = token_bytes(j->layer, s->kernel);
  return 1;
}

/* Tells apart batches whose tokens have other kinds of tables, or in another order. */
static uint64_t tables_id(const job *j) {
  uint64_t id = 0, last = 0;
  for (stretch s = {.tables = j->tokens}; next_stretch(j, &s); last = s.kernel->tables->id)
    if (s.kernel->tables->id != last) id = (id + (uint64_t)s.first) * 0x100000001b3 + s.kernel->tables->id;
  return id;
}

const choice *tmac_job_choice(const job *j) { return choose(j->layer, j->batch); }

label tmac_job_label(const job *j) { return (label){tables_id(j), j->layer->inputs, j->batch}; }

int64_t tmac_job_token_bytes(const tmac_layer *layer) {
  const plan *p = layer->internal[PLAN];
  const kernel *largest = p->choices->kernel;
  for (const choice *c = p->choices; c < p->choices + p->choice_count; c++)
    if (c->kernel->tables->span_bytes > largest->tables->span_bytes) largest = c->kernel;
  return token_bytes(layer, largest);
}

static void build_tables(const job *j, const stretch *s, int64_t token) {
  const layout *l = layout_of(j->layer);
  const tables *t = s->kernel->tables;
  const int32_t *order = j->layer->internal[ORDER];
  const float *x = j->x + (j->x_rows ? j->x_rows[token] : token) * j->x_stride;
  char *out = s->tables + (token - s->first) * s->token_bytes;
  const int64_t inputs = j->layer->inputs, spans = records_of(j->layer) * l->spans;
  /* Spans that lie whole in x are read in place. The rest are gathered, and padded with zeros. */
  const int64_t whole = order || l->inputs % l->span ? 0 : inputs / l->span;
  t->run(x, out, whole);
  for (int64_t span = whole; span < spans; span++) {
    float gathered[MAX_SPAN];
    const int64_t within = span % l->spans * l->span, first = span / l->spans * l->inputs + within;
    const int64_t count = least(l->inputs - within, inputs - first);
    for (int i = 0; i < l->span; i++) gathered[i] = i < count ? x[order ? order[first + i] : first + i] : 0;
    t->run(gathered, out + span * t->span_bytes, 1);
  }
}

void tmac_job_build(const job *j, range tokens) {
  stretch s = {.tables = j->tokens};
  for (int64_t token = tokens.first; token < tokens.end; token++) {
    while (token >= s.first + s.tokens) next_stretch(j, &s);
    build_tables(j, &s, token);
  }
}

static float *y_at(const job *j, int64_t token, int64_t output) {
  return j->y + (j->y_rows ? j->y_rows[token] : token) * j->y_stride + (output - j->origin);
}

static void copy_floats(float *restrict to, const float *restrict from, int64_t count) {
  for (int64_t i = 0; i < count; i++) to[i] = from[i];
}

#ifndef TMAC_HAS_MATRIX_UNIT
static int claim_matrix_unit(void) { return 0; }
static void run_on_matrix_unit(void (*kernel)(void), const int64_t *arguments, float real) {
  (void)kernel, (void)arguments, (void)real;
}
#endif

/* Those that do are evenly spread, since neighbouring threads are the likeliest to share a unit. */
static int uses_matrix_unit(const job *j, const choice *c) {
  const int64_t count = matrix_threads_of(j->layer, c);
  return j->thread * count % most(j->threads, 1) < count && claim_matrix_unit();
}

/* The ranges are whole tiles of the kernel's. The tokens all meet `panel_inputs` inputs before they meet the next. */
static void run_kernel(const job *j, const stretch *s, const kernel *k, range blocks, range tokens, float *y, int64_t stride) {
  const header *head = j->layer->internal[PACKED];
  const char *weights = (const char *)head + HEADER_BYTES + blocks.first * block_bytes(j->layer);
  const char *tables = s->tables + (tokens.first - s->first) * s->token_bytes;
  const int64_t tiles = (tokens.end - tokens.first) / (k->elastic ? 1 : k->tokens);
  const int64_t lines = s->token_bytes / ALIGNMENT, records = records_of(j->layer);
  const int64_t inputs = k == s->kernel && tiles > 1 ? s->choice->panel_inputs : 0;
  const int64_t most = inputs ? ceil_div(records, ceil_div(j->layer->inputs, inputs)) : records;
  if (k->on_cores && !uses_matrix_unit(j, s->choice)) k = k->on_cores;
  const int64_t each = (blocks.end - blocks.first) / k->streams;
  for (int64_t first = 0; first < records; first += most) {
    const int64_t count = least(most, records - first);
    if (k->on_cores) {
      const int64_t arguments[] = {(intptr_t)weights, (intptr_t)tables, (intptr_t)y, (intptr_t)k->constants,
                                   each, count, tiles, lines, stride, first, records};
      run_on_matrix_unit((void (*)(void))k->run, arguments, head->zero);
    } else {
      k->run(weights, tables, y, k->constants, each, count, tiles, lines, stride, head->zero, first, records);
    }
  }
}

/* Kernels write evenly spaced rows. Any others get their results through the scratch, a tile of tokens at a time. */
static void multiply_tiles(const job *j, const stretch *s, const kernel *k, range blocks, range tokens) {
  const int64_t rows = layout_of(j->layer)->rows;
  if (!j->y_rows || tokens.end - tokens.first == 1) {
    run_kernel(j, s, k, blocks, tokens, y_at(j, tokens.first, blocks.first * rows), j->y_stride);
    return;
  }
  if (tile_for(k, s->tile) * k->streams * rows > SCRATCH_FLOATS) k = k->plainest;
  const int64_t tile = tile_for(k, s->tile), at_once = SCRATCH_FLOATS / (tile * k->streams * rows) * k->streams;
  for (int64_t token = tokens.first; token < tokens.end; token += tile)
    for (int64_t block = blocks.first; block < blocks.end; block += at_once) {
      const int64_t end = least(block + at_once, blocks.end), width = (end - block) * rows;
      run_kernel(j, s, k, (range){block, end}, (range){token, token + tile}, j->scratch, width);
      for (int i = 0; i < tile; i++) copy_floats(y_at(j, token + i, block * rows), j->scratch + i * width, width);
    }
}

/* The first of a stretch's tiles that starts at or after a token. */
static int64_t tile_from(const stretch *s, int64_t token) {
  if (token <= s->first) return s->first;
  if (token >= s->first + s->tokens) return s->first + s->tokens;
  return s->first + ceil_div(token - s->first, s->tile) * s->tile;
}

static void multiply_panel(const job *j, range blocks, range wanted) {
  const tmac_layer *layer = j->layer;
  const int64_t rows = layout_of(layer)->rows, whole = least(blocks.end, layer->outputs / rows);
  const int64_t first_output = blocks.first * rows, outputs = least(blocks.end * rows, layer->outputs) - first_output;
  const float *restrict bias = layer->internal[BIAS];

  for (stretch s = {.tables = j->tokens}; next_stretch(j, &s);) {
    const kernel *k = s.kernel;
    const range tokens = {tile_from(&s, wanted.first), tile_from(&s, wanted.end)};
    if (tokens.first == tokens.end) continue;
    const int64_t rest = whole - (whole - blocks.first) % k->streams;
    if (blocks.first < rest) multiply_tiles(j, &s, k, (range){blocks.first, rest}, tokens);
    if (rest < whole) multiply_tiles(j, &s, k->plainest, (range){rest, whole}, tokens);
    for (int64_t token = tokens.first; whole < blocks.end && token < tokens.end; token++) {
      float last[MAX_ROWS];
      run_kernel(j, &s, k->plainest, (range){whole, whole + 1}, (range){token, token + 1}, last, rows);
      copy_floats(y_at(j, token, whole * rows), last, layer->outputs - whole * rows);
    }
    for (int64_t token = tokens.first; bias && token < tokens.end; token++) {
      float *restrict y = y_at(j, token, first_output);
      for (int64_t i = 0; i < outputs; i++) y[i] += bias[first_output + i];
    }
  }
}

void tmac_job_multiply(const job *j, range blocks, range tokens) {
  const int64_t panel = panel_blocks(tmac_job_choice(j), blocks.end - blocks.first);
  for (int64_t first = blocks.first; first < blocks.end; first += panel)
    multiply_panel(j, (range){first, least(first + panel, blocks.end)}, tokens);
}

/* The two halves need no more than the tables, so that layers for any numbers of threads can share a workspace. */
static int check_half(const tmac_layer *layer, int64_t batch, const void *workspace, size_t workspace_size) {
  if (!is_found(layer) || batch < 0 || batch > MAX_BATCH) return TMAC_ERROR_ARGUMENT;
  const int error = check_buffer(workspace, workspace_size, HEADER_BYTES + batch * tmac_job_token_bytes(layer));
  return error || layer->internal[PACKED] ? error : TMAC_ERROR_ARGUMENT;
}

int tmac_precompute(const tmac_layer *layer, const float *x, int64_t x_stride, int64_t batch, int64_t first_token,
                    int64_t tokens, void *workspace, size_t workspace_size) {
  int error = check_half(layer, batch, workspace, workspace_size);
  if (error || (error = check_floats(x, x_stride, layer->inputs, batch))) return error;
  if (first_token < 0 || tokens < 0 || tokens > batch - first_token) return TMAC_ERROR_ARGUMENT;
  const job j = {layer, batch, .x = x, .x_stride = x_stride, .tokens = (char *)workspace + HEADER_BYTES};
  if (first_token == 0 && tokens) *(label *)workspace = tmac_job_label(&j);
  tmac_job_build(&j, (range){first_token, first_token + tokens});
  return TMAC_OK;
}

int tmac_accumulate(const tmac_layer *layer, const void *workspace, size_t workspace_size, int64_t batch,
                    int64_t first_output, int64_t outputs, float *y, int64_t y_stride) {
  int error = check_half(layer, batch, workspace, workspace_size);
  if (error || (error = check_floats(y, y_stride, layer->outputs, batch))) return error;
  if (!is_whole_tiles(layer, first_output, outputs)) return TMAC_ERROR_ARGUMENT;
  if (!outputs || !batch) return TMAC_OK;
  const job j = {layer, batch, .y = y, .y_stride = y_stride, .tokens = (char *)workspace + HEADER_BYTES};
  if (!same_label(*(const label *)workspace, tmac_job_label(&j))) return TMAC_ERROR_TABLES;
  const int64_t rows = layout_of(layer)->rows;
  tmac_job_multiply(&j, (range){first_output / rows, ceil_div(first_output + outputs, rows)}, (range){0, batch});
  return TMAC_OK;
}
