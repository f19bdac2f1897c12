/* How threads share out products: the one way, for a pool and for a caller's own threads.
 *
 * The products are laid end to end on a line, as long as their estimated cost, and cut into units. Each thread has an
 * equal stretch of the line as its home. A task is a quarter of what is left of a home, so tasks shrink towards the
 * end, and a thread whose home is done goes on to its neighbours'.
 *
 *     products   │ Q                               │ K       │ V       │
 *     homes      │ thread 0        │ thread 1        │ thread 2        │
 *     tasks      │     │   │  │ │ ││     │   │  │ ││ │     │ │   │  │ ││
 *
 * Where a task ends doesn't depend on who takes it, so every run gives the same bits. No thread ever waits in here.
 */
#include <stdatomic.h>

#include "job.h"

enum { MAX_THREADS = 1024, MAX_PRODUCTS = 1 << 24 };
/* A cost is bytes of weights times tokens. Reading the weights from memory costs as much as two tokens more. */
enum { READING = 2 };
/* Less work than this is done before another thread could join in. */
enum { LEAST_COST = (32 << 10) * (1 + READING) };
/* With a quarter, a core at a third of the others' speed is done with its last task when they are with theirs.
 * Two threads take halves and three thirds, since each task starts with nothing prefetched. */
enum { TASKS_IN_REST = 4, UNITS_IN_HOME = 32, LEAST_SLICE = 32 };

/* A product, and its place on the line. A unit is `grain` blocks against a slice of the tokens. */
typedef struct member {
  job job;
  range blocks;
  int64_t start, unit_cost, grain, slice, slices, units;
  int64_t fewest, multiple;    /* of units in a task */
  const struct member *source; /* whose tables it reads: itself, or an earlier one */
  int64_t first_token;         /* among all whose tables are built */
} member;

typedef struct {
  _Alignas(ALIGNMENT) _Atomic int64_t next;
  /* Only the home's own thread uses these. */
  int64_t visited;     /* homes that it found done */
  const member *built; /* whose tables it holds */
} home;

/* Tables are built in one of two ways. Either all threads build them together, in a step of its own, or each thread
 * builds its own copy of those that it comes to need, and none waits for another. */
typedef struct {
  member *members;
  home *homes;
  char *tables;
  float *scratch;
  int64_t count, threads, steps;
  int64_t length, home_length; /* on the line */
  int64_t tokens;              /* whose tables are built */
  int64_t token_bytes, copy_bytes;
  _Alignas(ALIGNMENT) _Atomic int64_t next_token;
  atomic_int drained;
} team;

static int64_t threads_of(const tmac_layer *layer) { return least(layer->threads, MAX_THREADS); }
static int64_t cost_of(const tmac_layer *layer, int64_t blocks, int64_t tokens) {
  return blocks * block_bytes(layer) * (tokens + READING);
}

/* ---- Planning ---- */

static int64_t team_bytes(int64_t count, int64_t threads) {
  const int64_t members = ceil_div(count * (int64_t)sizeof(member), ALIGNMENT) * ALIGNMENT;
  return (int64_t)sizeof(team) + members + threads * (int64_t)sizeof(home);
}

static team *new_team(char *memory) {
  team *t = (team *)memory;
  t->members = (member *)(t + 1), t->count = t->tokens = t->token_bytes = 0;
  return t;
}

static int reads_same_tables(const job *a, const job *b) {
  if (a->batch != b->batch || a->layer->internal[ORDER] != b->layer->internal[ORDER]) return 0;
  for (int64_t i = 0; a->x_rows != b->x_rows && i < a->batch; i++)
    if ((a->x_rows ? a->x_rows[i] : i) != (b->x_rows ? b->x_rows[i] : i)) return 0;
  return same_label(tmac_job_label(a), tmac_job_label(b));
}

static void add_member(team *t, const job *j, int64_t outputs) {
  member *m = t->members + t->count++;
  const int64_t rows = layout_of(j->layer)->rows;
  m->job = *j, m->blocks = (range){j->origin / rows, ceil_div(j->origin + outputs, rows)};
  m->source = m > t->members && reads_same_tables(&m[-1].job, j) ? m[-1].source : m;
  if (m->source == m) t->tokens += j->batch;
  m->first_token = t->tokens - j->batch;
  if (m == t->members || j->layer->internal[PLAN] != m[-1].job.layer->internal[PLAN] ||
      j->layer->inputs != m[-1].job.layer->inputs)
    t->token_bytes = most(t->token_bytes, tmac_job_token_bytes(j->layer));
}

/* A prompt is cut along its tokens, so that small tasks keep whole panels. A few tokens are cut along the blocks. */
static void cut_into_units(member *m, int64_t home_cost, int64_t threads) {
  const job *j = &m->job;
  const choice *c = tmac_job_choice(j);
  const int64_t streams = c->kernel->streams, blocks = m->blocks.end - m->blocks.first;
  m->slice = ceil_div(LEAST_SLICE, c->kernel->tokens) * c->kernel->tokens;
  m->slices = threads > 1 ? most(j->batch / m->slice, 1) : 1, m->grain = streams, m->multiple = 1;
  if (m->slices == 1) m->slice = j->batch;
  const int64_t tile_cost = cost_of(j->layer, streams, m->slice);
  /* The more threads, the likelier that one is slow or late, and the more that small tasks are worth. */
  const int64_t small = most(home_cost / least(threads * threads, UNITS_IN_HOME), LEAST_COST);
  if (m->slices > 1)
    m->grain = least(panel_blocks(c, blocks), most(home_cost / UNITS_IN_HOME / tile_cost, 1) * streams);
  else if (threads > 1 && tile_cost > (j->batch == 1 ? small : home_cost)) /* single blocks go to a slower kernel */
    m->grain = 1, m->multiple = streams;
  m->units = ceil_div(blocks, m->grain) * m->slices;
  m->unit_cost = cost_of(j->layer, m->grain, j->batch) / m->slices;
  m->fewest = threads > 1 ? most(least(small, 8 * LEAST_COST) / m->unit_cost, 1) : m->units;
}

/* `x_lasts` says that x can still be read once some of y is written. */
static void plan_team(team *t, int64_t threads, int x_lasts) {
  int64_t cost = 0, longest = 0;
  for (const member *m = t->members; m < t->members + t->count; m++)
    cost += cost_of(m->job.layer, m->blocks.end - m->blocks.first, m->job.batch), longest = most(longest, m->job.batch);
  t->threads = threads = least(threads, ceil_div(cost, LEAST_COST));
  t->length = 0;
  for (member *m = t->members; m < t->members + t->count; m++) {
    cut_into_units(m, cost / threads, threads);
    m->start = t->length, t->length += m->units * m->unit_cost;
  }
  t->home_length = ceil_div(t->length, threads);
  /* Own copies stay in a core's cache. They pay for single tokens, and where few lists of tokens straddle two homes. */
  const int own_copies = x_lasts && (longest == 1 || threads == 1 || 4 * threads * longest <= t->tokens);
  t->steps = own_copies ? 1 : 2, t->copy_bytes = own_copies ? longest * t->token_bytes : 0;
  t->homes = (home *)((char *)t + team_bytes(t->count, 0));
  atomic_init(&t->next_token, 0), atomic_init(&t->drained, 0);
  for (int64_t i = 0; i < threads; i++)
    atomic_init(&t->homes[i].next, i * t->home_length), t->homes[i].visited = 0, t->homes[i].built = 0;
}

/* ---- Tasks ---- */

static job job_for(const team *t, const member *m, int64_t thread) {
  job j = m->job;
  j.tokens = t->tables + (t->copy_bytes ? thread * t->copy_bytes : m->first_token * t->token_bytes);
  j.thread = thread, j.threads = t->threads;
  j.scratch = j.y_rows ? t->scratch + thread * SCRATCH_FLOATS : 0;
  return j;
}

static int build_some(team *t, int64_t thread) {
  const int64_t count = ceil_div(t->tokens, TASKS_IN_REST * t->threads);
  const int64_t first = atomic_fetch_add_explicit(&t->next_token, count, memory_order_relaxed);
  if (first >= t->tokens) return 0;
  for (const member *m = t->members; m < t->members + t->count && m->first_token < first + count; m++) {
    const range tokens = {most(first - m->first_token, 0), least(first + count - m->first_token, m->job.batch)};
    if (m->source != m || tokens.first >= tokens.end) continue;
    const job j = job_for(t, m, thread);
    tmac_job_build(&j, tokens);
  }
  return 1;
}

static const member *member_at(const team *t, int64_t place) {
  const member *m = t->members;
  for (int64_t left = t->count; left > 1; left -= left / 2) m += m[left / 2].start <= place ? left / 2 : 0;
  return m;
}

/* The units of the task at a place in a home. A unit belongs to the home that it starts in, so there may be none. */
static range task_at(const team *t, const member *m, int64_t place, int64_t home_end) {
  const int64_t first = ceil_div(place - m->start, m->unit_cost);
  const int64_t left = ceil_div(home_end - m->start, m->unit_cost) - first;
  int64_t count = most(left / least(t->threads, TASKS_IN_REST), m->fewest);
  if (left - count < m->fewest) count = left;
  if (count > m->multiple) count -= count % m->multiple;
  if (m->slices > 1) count = least(count, m->slices - first % m->slices);
  return (range){first, least(first + count, m->units)};
}

static void multiply_units(team *t, int64_t thread, const member *m, range units) {
  const job j = job_for(t, m, thread);
  if (t->copy_bytes && t->homes[thread].built != m->source)
    tmac_job_build(&j, (range){0, j.batch}), t->homes[thread].built = m->source;
  const int64_t first = units.first / m->slices, last = (units.end - 1) / m->slices;
  const range slices = {units.first - first * m->slices, units.end - last * m->slices};
  const range blocks = {m->blocks.first + first * m->grain, least(m->blocks.first + (last + 1) * m->grain, m->blocks.end)};
  tmac_job_multiply(&j, blocks, (range){slices.first * m->slice, slices.end < m->slices ? slices.end * m->slice : j.batch});
}

/* A counter only hands out work. What orders the results is the wait that ends each step. */
static int multiply_some(team *t, int64_t thread) {
  for (int64_t visited = t->homes[thread].visited; visited < t->threads; visited++) {
    if (visited && atomic_load_explicit(&t->drained, memory_order_relaxed)) return 0;
    const int64_t owner = thread + visited - (thread + visited < t->threads ? 0 : t->threads);
    const int64_t end = least((owner + 1) * t->home_length, t->length);
    _Atomic int64_t *next = &t->homes[owner].next;
    for (int64_t place; (place = atomic_load_explicit(next, memory_order_relaxed)) < end;) {
      const member *m = member_at(t, place);
      const range units = task_at(t, m, place, end);
      const int64_t after = m->start + units.end * m->unit_cost;
      if (!atomic_compare_exchange_weak_explicit(next, &place, after, memory_order_relaxed, memory_order_relaxed)) continue;
      if (units.first == units.end) continue;
      t->homes[thread].visited = visited;
      multiply_units(t, thread, m, units);
      return 1;
    }
  }
  atomic_store_explicit(&t->drained, 1, memory_order_relaxed);
  return 0;
}

static void build_all(void *context, int64_t thread) {
  while (build_some(context, thread)) continue;
}

static void multiply_all(void *context, int64_t thread) {
  while (multiply_some(context, thread)) continue;
}

static void run_step(team *t, tmac_pool *pool, void (*step)(void *, int64_t)) {
  if (t->threads > 1)
    pool->run(pool, (int)t->threads, step, t, t->threads);
  else
    step(t, 0);
}

static void run_team(team *t, tmac_pool *pool) {
  if (t->steps > 1) run_step(t, pool, build_all);
  if (t->steps > 0) run_step(t, pool, multiply_all);
}

/* ---- One layer. Its workspace is a label, tables and, for several threads, a team. ---- */

static int64_t tables_bytes(const tmac_layer *layer, int64_t batch) {
  return (threads_of(layer) > 1 ? most(batch, threads_of(layer)) : batch) * tmac_job_token_bytes(layer);
}

size_t tmac_workspace_size(const tmac_layer *layer, int64_t batch) {
  if (!is_found(layer) || batch < 0 || batch > MAX_BATCH) return 0;
  return HEADER_BYTES + tables_bytes(layer, batch) + (threads_of(layer) > 1 ? team_bytes(1, threads_of(layer)) : 0);
}

/* Thread 0's copy is the one that the label describes, so it is built even if others take all of that thread's work. */
static void multiply_labelled(void *context, int64_t thread) {
  team *t = context;
  if (thread == 0) {
    const job j = job_for(t, t->members, 0);
    tmac_job_build(&j, (range){0, j.batch}), t->homes[0].built = t->members;
  }
  multiply_all(t, thread);
}

int tmac_matmul(const tmac_layer *layer, const float *x, int64_t batch, float *y, void *workspace,
                size_t workspace_size, tmac_pool *pool) {
  const size_t needed = tmac_workspace_size(layer, batch);
  int error = check_buffer(workspace, workspace_size, needed);
  if (error || (error = check_floats(x, 0, 0, batch)) || (error = check_floats(y, 0, 0, batch))) return error;
  if (!layer->internal[PACKED]) return TMAC_ERROR_ARGUMENT;
  const job j = {layer, batch, x, y, layer->inputs, layer->outputs, .tokens = (char *)workspace + HEADER_BYTES};
  const range blocks = {0, blocks_of(layer)}, tokens = {0, batch};
  *(label *)workspace = tmac_job_label(&j);
  if (!batch) return TMAC_OK;
  if (!pool || layer->threads == 1 || cost_of(layer, blocks.end, batch) <= LEAST_COST) {
    tmac_job_build(&j, tokens), tmac_job_multiply(&j, blocks, tokens);
    return TMAC_OK;
  }
  const int apart = (uintptr_t)(x + batch * layer->inputs) <= (uintptr_t)y ||
                    (uintptr_t)(y + batch * layer->outputs) <= (uintptr_t)x;
  team *t = new_team((char *)workspace + needed - team_bytes(1, threads_of(layer)));
  add_member(t, &j, layer->outputs);
  plan_team(t, threads_of(layer), apart);
  t->tables = j.tokens;
  if (t->copy_bytes)
    run_step(t, pool, multiply_labelled);
  else
    run_team(t, pool);
  return TMAC_OK;
}

/* ---- A group. Its workspace is an empty label, a team, each thread's scratch, and tables. ---- */

static int64_t scratch_bytes(int64_t threads) { return threads * SCRATCH_FLOATS * (int64_t)sizeof(float); }
static team *team_in(const void *workspace) { return (team *)((char *)workspace + HEADER_BYTES); }

size_t tmac_group_workspace_size(const tmac_layer *layer, int64_t products, int64_t tokens) {
  if (!is_found(layer) || products < 0 || products > MAX_PRODUCTS || tokens < 0 || tokens > MAX_BATCH) return 0;
  const int64_t threads = threads_of(layer);
  /* Plans for other numbers of threads may have larger tables. */
  const entry *found = layer->internal[ENTRY];
  const plan *own = layer->internal[PLAN];
  tmac_layer other = *layer;
  int64_t tables = 0;
  for (const plan *p = found->plans; p < found->plans + found->plan_count; p++)
    if (p->outputs == own->outputs && p->inputs == own->inputs)
      other.internal[PLAN] = p, tables = most(tables, tables_bytes(&other, tokens));
  return HEADER_BYTES + team_bytes(products, threads) + scratch_bytes(threads) + tables;
}

static int64_t outputs_of(const tmac_product *p) { return p->outputs ? p->outputs : p->layer->outputs - p->first_output; }

static int check_product(const tmac_product *p, const float *x, int64_t x_stride) {
  if (!is_found(p->layer) || !p->layer->internal[PACKED] || p->batch < 0 || p->batch > MAX_BATCH) return TMAC_ERROR_ARGUMENT;
  if (p->first_output < 0 || !is_whole_tiles(p->layer, p->first_output, outputs_of(p))) return TMAC_ERROR_ARGUMENT;
  if (((uintptr_t)p->x_rows | (uintptr_t)p->y_rows) % sizeof(int64_t)) return TMAC_ERROR_ALIGNMENT;
  const int error = check_floats(x, x_stride, p->x_rows ? 0 : p->layer->inputs, p->batch);
  return error ? error : check_floats(p->y, p->y_stride, outputs_of(p), p->batch);
}

static int start_group(const tmac_product *products, int64_t count, const float *x, int64_t x_stride, void *workspace,
                       size_t workspace_size, int64_t threads) {
  if (count < 0 || count > MAX_PRODUCTS || (count && !products)) return TMAC_ERROR_ARGUMENT;
  int error = check_buffer(workspace, workspace_size, HEADER_BYTES + team_bytes(count, 0));
  if (error) return error;
  *(label *)workspace = (label){0};
  team *t = new_team((char *)team_in(workspace));
  t->steps = 0;
  for (const tmac_product *p = products; p < products + count; p++) {
    if ((error = check_product(p, x, x_stride))) return error;
    threads = least(threads, p->layer->threads);
    const job j = {p->layer, p->batch, x, p->y, x_stride, p->y_stride, p->x_rows, p->y_rows, .origin = p->first_output};
    if (p->batch && outputs_of(p)) add_member(t, &j, outputs_of(p));
  }
  if (!t->count) return TMAC_OK;
  const int64_t scratch = team_bytes(t->count, threads), tables = scratch + scratch_bytes(threads);
  if (workspace_size < (size_t)(HEADER_BYTES + tables + most(t->tokens, threads) * t->token_bytes)) return TMAC_ERROR_SIZE;
  t->scratch = (float *)((char *)t + scratch), t->tables = (char *)t + tables;
  plan_team(t, threads, 1);
  return TMAC_OK;
}

int tmac_matmul_group(const tmac_product *products, int64_t count, const float *x, int64_t x_stride, void *workspace,
                      size_t workspace_size, tmac_pool *pool) {
  const int error = start_group(products, count, x, x_stride, workspace, workspace_size, pool ? MAX_THREADS : 1);
  if (!error) run_team(team_in(workspace), pool);
  return error;
}

int tmac_group_start(const tmac_product *products, int64_t count, const float *x, int64_t x_stride, void *workspace,
                     size_t workspace_size) {
  return start_group(products, count, x, x_stride, workspace, workspace_size, MAX_THREADS);
}

int64_t tmac_group_steps(const void *workspace) { return team_in(workspace)->steps; }

int64_t tmac_group_task(void *workspace, int64_t step, int64_t thread) {
  team *t = team_in(workspace);
  if (step < 0 || step >= t->steps || thread < 0 || thread >= t->threads) return 0;
  return step + 1 < t->steps ? build_some(t, thread) : multiply_some(t, thread);
}
