/* Products and groups on many threads, against the same on one. Build it with ThreadSanitizer, from the library's
 * sources. The kernels' own reads and writes are hidden from the sanitizer, so stand-ins in C take their place. */
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "catalogue.h"

#define EXPECT(condition) \
  if (!(condition)) printf("line %d: %s\n", __LINE__, #condition), exit(1)

enum { ROWS = 8, SPAN = 4, INPUTS = 7, RECORDS = 2, RECORD_BYTES = 16 << 10, WORKERS = 24, CALLERS = 3, ROUNDS = 60 };
enum { LAYERS = 12, MOST_OUTPUTS = 400, MOST_BATCH = 110, Y_STRIDE = MOST_OUTPUTS + 3, UNTOUCHED = -1 };

/* The pool asks this how many workers it may have. */
int sched_getaffinity(pid_t process, size_t size, cpu_set_t *cores) { return (void)process, memset(cores, 0xff, size), 0; }

/* ---- A library whose weights are one float for each record. Its two kinds of tables differ in sign and size. ---- */

static void build(const float *x, float *out, int64_t spans, int sign, int span_floats) {
  for (int64_t span = 0; span < spans; span++, x += SPAN) out[span * span_floats] = sign * (x[0] + x[1] + x[2] + x[3]);
}

static void multiply(const char *weights, const char *tables, float *y, int64_t blocks, int64_t tokens, int64_t lines,
                     int64_t stride, int64_t first, int64_t records, int sign, int span_floats) {
  for (int64_t token = 0; token < tokens; token++)
    for (int64_t block = 0; block < blocks; block++) {
      const float *own = (const float *)(tables + token * lines * ALIGNMENT);
      const float weight = *(const float *)(weights + block * RECORDS * RECORD_BYTES);
      float sum = 0, *out = y + token * stride + block * ROWS;
      for (int64_t record = first; record < first + records; record++) sum += sign * own[record * span_floats] * weight;
      for (int row = 0; row < ROWS; row++) out[row] = sum + (first ? out[row] : row);
    }
}

#define TABLES(name, sign, floats)                                                                      \
  static void build_##name(const float *x, void *out, int64_t spans) { build(x, out, spans, sign, floats); } \
  static const tables name = {floats, build_##name, floats * sizeof(float)};
#define KERNEL(name, count, tile, kind, sign, floats, plain)                                                          \
  static void run_##name(const void *w, const void *t, float *y, const void *constants, int64_t blocks,               \
                         int64_t records, int64_t tiles, int64_t lines, int64_t stride, float zero, int64_t first,    \
                         int64_t all_records) {                                                                       \
    multiply(w, t, y, blocks * count, tiles * tile, lines, stride, first, records, sign, floats);                     \
  }                                                                                                                   \
  static const kernel name = {.run = run_##name, .streams = count, .tokens = tile, .tables = &kind, .plainest = &plain};

TABLES(small, 1, 1)
TABLES(large, -1, 40)
KERNEL(plain_small, 1, 1, small, 1, 1, plain_small)
KERNEL(plain_large, 1, 1, large, -1, 40, plain_large)
KERNEL(single, 4, 1, small, 1, 1, plain_small)
KERNEL(triple, 3, 3, large, -1, 40, plain_large)
KERNEL(wide, 2, 8, small, 1, 1, plain_small)

static void run_elastic(const void *w, const void *t, float *y, const void *constants, int64_t blocks, int64_t records,
                        int64_t tokens, int64_t lines, int64_t stride, float zero, int64_t first, int64_t all_records) {
  EXPECT(tokens <= 18);
  multiply(w, t, y, blocks * 2, tokens, lines, stride, first, records, -1, 40);
}
static const kernel elastic = {.run = run_elastic, .streams = 2, .tokens = 18, .elastic = 1, .tables = &large, .plainest = &plain_large};

static const int32_t over_1[] = {0, 0}, over_3[] = {0, 1, 2, 0, 1, 2};
static const int32_t over_8[] = {0, 1, 2, 3, 4, 5, 6, 7, 0, 9, 2, 3, 4, 5, 6, 7};
static const choice choices[] = {{.batch = 1, .panel = 16, .kernel = &single, .left_over = over_1},
                                 {.batch = 3, .panel = 9, .kernel = &triple, .left_over = over_3},
                                 {.batch = 8, .panel = 4, .panel_inputs = SPAN, .kernel = &wide, .left_over = over_8},
                                 {.batch = 13, .panel = 6, .kernel = &elastic},
                                 {.batch = 40, .panel = 4, .panel_inputs = SPAN, .kernel = &wide, .left_over = over_8}};
static const plan only_plan = {.outputs = 1, .inputs = 1, .threads = 1, .choice_count = 5, .choices = choices};
static const layout only_layout = {.rows = ROWS, .inputs = SPAN, .span = SPAN, .spans = 1, .record_bytes = RECORD_BYTES};
static const char *const names[] = {"sums", NULL};
const entry tmac_entries[] = {{.names = names, .layout = &only_layout, .plan_count = 1, .plans = &only_plan}};
const int tmac_entry_count = 1;
uint32_t tmac_cpu_features(uint32_t wanted) { return wanted; }

/* ---- The test ---- */

static tmac_layer layers[LAYERS];
static float x[MOST_BATCH * INPUTS], bias[MOST_OUTPUTS];
static tmac_pool *pool;

static void make_layer(tmac_layer *layer, int64_t outputs) {
  EXPECT(tmac_find("sums", outputs, INPUTS, 1, layer) == TMAC_OK);
  char *packed = aligned_alloc(ALIGNMENT, tmac_packed_size(layer));
  write_header((header *)packed, layer, 0);
  for (int64_t block = 0; block * ROWS < outputs; block++) *(float *)(packed + HEADER_BYTES + block * block_bytes(layer)) = block + outputs;
  EXPECT(tmac_bind(layer, packed, tmac_packed_size(layer), bias, NULL) == TMAC_OK);
}

static void check_row(const tmac_layer *layer, int64_t token, const float *y, int64_t first, int64_t outputs) {
  float sum = 0;
  for (int i = 0; i < INPUTS; i++) sum += x[token * INPUTS + i];
  for (int64_t i = first; i < first + outputs; i++) EXPECT(y[i - first] == sum * (i / ROWS + layer->outputs) + i % ROWS + bias[i]);
}

static void try_one_layer(unsigned *seed) {
  tmac_layer layer = layers[rand_r(seed) % LAYERS];
  EXPECT(tmac_set_threads(&layer, 1 + rand_r(seed) % (2 * WORKERS)) == TMAC_OK);
  const int64_t batch = rand_r(seed) % 2 ? 1 : rand_r(seed) % MOST_BATCH, outputs = layer.outputs;
  const size_t size = tmac_workspace_size(&layer, batch);
  void *workspace = aligned_alloc(ALIGNMENT, size);
  float *y = memcpy(malloc(MOST_BATCH * MOST_OUTPUTS * sizeof(float)), x, sizeof x);
  EXPECT(tmac_matmul(&layer, rand_r(seed) % 2 ? x : y, batch, y, workspace, size, pool) == TMAC_OK);
  for (int64_t token = 0; token < batch; token++) check_row(&layer, token, y + token * outputs, 0, outputs);
  /* It leaves tables that another product can use. */
  memset(y, 0, batch * outputs * sizeof(float));
  EXPECT(tmac_accumulate(&layer, workspace, size, batch, 0, outputs, y, outputs) == TMAC_OK);
  for (int64_t token = 0; token < batch; token++) check_row(&layer, token, y + token * outputs, 0, outputs);
  free(workspace), free(y);
}

typedef struct {
  void *workspace;
  pthread_barrier_t *barrier;
  int64_t number;
  pthread_t thread;
} own_thread;

static void *take_part(void *argument) {
  const own_thread *me = argument;
  for (int64_t step = 0; pthread_barrier_wait(me->barrier), step < tmac_group_steps(me->workspace); step++)
    while (tmac_group_task(me->workspace, step, me->number)) continue;
  return NULL;
}

static void run_on_own_threads(void *workspace, int count) {
  pthread_barrier_t barrier;
  own_thread threads[WORKERS];
  pthread_barrier_init(&barrier, NULL, count);
  for (int i = 0; i < count; i++) {
    threads[i] = (own_thread){workspace, &barrier, i};
    EXPECT(!pthread_create(&threads[i].thread, NULL, take_part, threads + i));
  }
  for (int i = 0; i < count; i++) pthread_join(threads[i].thread, NULL);
  pthread_barrier_destroy(&barrier);
}

static void try_a_group(unsigned *seed) {
  const int count = rand_r(seed) % (LAYERS + 1), threads = 1 + rand_r(seed) % (rand_r(seed) % 2 ? 3 : WORKERS);
  const int longest = (int[]){1, 5, MOST_BATCH}[rand_r(seed) % 3];
  tmac_layer own[LAYERS];
  tmac_product products[LAYERS];
  int64_t x_rows[LAYERS][MOST_BATCH], y_rows[LAYERS][MOST_BATCH], tokens = 0;
  for (int i = 0; i < count; i++) {
    own[i] = layers[rand_r(seed) % LAYERS];
    EXPECT(tmac_set_threads(own + i, threads) == TMAC_OK);
    tmac_product *p = products + i;
    *p = (tmac_product){own + i, rand_r(seed) % (longest + 1), NULL, Y_STRIDE, rand_r(seed) % 3 ? x_rows[i] : NULL};
    if (i && rand_r(seed) % 3 == 0) p->batch = p[-1].batch, p->x_rows = p[-1].x_rows;
    if (rand_r(seed) % 2) p->y_rows = y_rows[i];
    if (rand_r(seed) % 2 && own[i].outputs > 3 * ROWS) p->first_output = ROWS, p->outputs = rand_r(seed) % 2 * 2 * ROWS;
    p->y = malloc((p->batch * Y_STRIDE + 1) * sizeof(float));
    for (int64_t at = 0; at < p->batch * Y_STRIDE; at++) p->y[at] = UNTOUCHED;
    for (int64_t token = 0; token < p->batch; token++) x_rows[i][token] = rand_r(seed) % MOST_BATCH, y_rows[i][token] = p->batch - 1 - token;
    tokens += p->batch;
  }
  const size_t size = tmac_group_workspace_size(count ? own : layers, count, tokens);
  void *workspace = aligned_alloc(ALIGNMENT, size);
  if (tokens) EXPECT(tmac_matmul_group(products, count, x, INPUTS, workspace, 4096, pool) == TMAC_ERROR_SIZE);
  if (tokens) EXPECT(tmac_matmul_group(products, count, NULL, INPUTS, workspace, size, pool) == TMAC_ERROR_ARGUMENT);
  if (rand_r(seed) % 4) {
    EXPECT(tmac_matmul_group(products, count, x, INPUTS, workspace, size, rand_r(seed) % 8 ? pool : NULL) == TMAC_OK);
  } else {
    EXPECT(tmac_group_start(products, count, x, INPUTS, workspace, size) == TMAC_OK);
    run_on_own_threads(workspace, 1 + rand_r(seed) % WORKERS);
  }
  for (const tmac_product *p = products; p < products + count; free(p++->y))
    for (int64_t token = 0; token < p->batch; token++) {
      const float *y = p->y + (p->y_rows ? p->y_rows[token] : token) * Y_STRIDE;
      const int64_t outputs = p->outputs ? p->outputs : p->layer->outputs - p->first_output;
      check_row(p->layer, p->x_rows ? p->x_rows[token] : token, y, p->first_output, outputs);
      EXPECT(y[outputs] == UNTOUCHED);
    }
  free(workspace);
}

static void count_task(void *counts, int64_t task) { ((int *)counts)[task]++, sched_yield(); }

static void try_the_pool(unsigned *seed) {
  int counts[100] = {0};
  const int tasks = rand_r(seed) % 100;
  pool->run(pool, rand_r(seed) % (2 * WORKERS), count_task, counts, tasks);
  for (int i = 0; i < 100; i++) EXPECT(counts[i] == (i < tasks));
}

static void *call(void *number) {
  unsigned seed = (unsigned)(uintptr_t)number;
  for (int round = 0; round < ROUNDS; round++) {
    try_the_pool(&seed), try_one_layer(&seed), try_a_group(&seed);
    if (round % 8 == 0) usleep(2000); /* workers fall asleep */
  }
  return NULL;
}

int main(void) {
  for (int i = 0; i < MOST_BATCH * INPUTS; i++) x[i] = rand() % 50;
  for (int i = 0; i < MOST_OUTPUTS; i++) bias[i] = rand() % 50;
  for (int i = 0; i < LAYERS; i++) make_layer(layers + i, i ? MOST_OUTPUTS - 35 * (i - 1) : 1);
  for (int life = 0; life < 5; life++) EXPECT(tmac_pool_create(WORKERS, &pool) == TMAC_OK && (tmac_pool_destroy(pool), 1));
  EXPECT(tmac_pool_create(WORKERS, &pool) == TMAC_OK);
  call(NULL);
  pthread_t callers[CALLERS];
  for (uintptr_t i = 0; i < CALLERS; i++) EXPECT(!pthread_create(callers + i, NULL, call, (void *)(i + 1)));
  for (int i = 0; i < CALLERS; i++) pthread_join(callers[i], NULL);
  tmac_pool_destroy(pool);
  return 0;
}
