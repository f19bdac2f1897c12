/* Finding attention's kernels, and sharing a call among threads.
 *
 * A call is cut into parts by sequences, key heads and tokens, so that each part's rows stay in cache. Where that leaves
 * too few for the threads, each part's keys are split too, and a second step merges the splits in order. Where the cuts
 * fall doesn't depend on who takes them, so the same number of threads gives the same bits.
 */
#include "attention.h"

#include <stdatomic.h>

enum { MAX_THREADS = 1024, MAX_HEADS = 1 << 16, MAX_LENGTH = 1 << 30, TASKS_A_THREAD = 2 };
/* Rows times keys. Less work than this is done before another thread could join in. */
enum { LEAST_WORK = 2048 };

/* The workspace is this, each thread's scratch memory and two states, and then each split's state. */
typedef struct {
  attention_call call;
  int64_t threads, group_parts, token_parts, parts, splits;
  int64_t state_bytes, thread_bytes;
  struct {
    _Alignas(ALIGNMENT) _Atomic int64_t next;
  } steps[2];
} team;

static const attention_entry *entry_of(const tmac_attention *attention) { return attention ? attention->internal : 0; }

int tmac_find_attention(const char *key_type, int64_t key_size, const char *value_type, int64_t value_size,
                        tmac_attention *attention) {
  if (!attention) return TMAC_ERROR_ARGUMENT;
  attention->internal = 0;
  if (!key_type || !value_type) return TMAC_ERROR_ARGUMENT;
  int error = TMAC_ERROR_FORMAT;
  for (const attention_entry *each = tmac_attention_entries; each < tmac_attention_entries + tmac_attention_entry_count; each++) {
    if (each->key_size != key_size || each->value_size != value_size) continue;
    if (!same_text(each->key_type, key_type) || !same_text(each->value_type, value_type)) continue;
    error = TMAC_ERROR_CPU;
    if (tmac_cpu_features(each->features) != each->features) continue;
    attention->target = each->target;
    attention->internal = each;
    return TMAC_OK;
  }
  return error;
}

static int is_within(int64_t count, int64_t lowest, int64_t highest) { return lowest <= count && count <= highest; }

static int has_sound_sizes(const tmac_attention *attention, const tmac_heads *in, int threads) {
  if (!entry_of(attention) || !in || threads < 1) return 0;
  if (!is_within(in->heads, 1, MAX_HEADS) || !is_within(in->key_heads, 1, in->heads) || in->heads % in->key_heads) return 0;
  if (!is_within(in->sequences, 0, MAX_HEADS) || !is_within(in->tokens, 0, MAX_LENGTH)) return 0;
  return is_within(in->keys, 0, MAX_LENGTH) && in->mask_heads >= 0 && in->mask_sequences >= 0;
}

static int check_rows(const tmac_rows *rows, int is_needed, uint64_t unit) {
  if (is_needed && !rows->data) return TMAC_ERROR_ARGUMENT;
  const uint64_t all = (uintptr_t)rows->data | (uint64_t)(rows->row | rows->head | rows->sequence);
  return all % unit ? TMAC_ERROR_ALIGNMENT : TMAC_OK;
}

static int check_operands(const tmac_heads *in) {
  const int has_rows = in->sequences && in->tokens;
  if (has_rows && !in->y) return TMAC_ERROR_ARGUMENT;
  if (!(in->soft_cap >= 0) || !(in->max_bias >= 0) || in->scale != in->scale) return TMAC_ERROR_ARGUMENT;
  if (((uintptr_t)in->y | (uintptr_t)in->sinks | (uintptr_t)in->key_rows) % 4) return TMAC_ERROR_ALIGNMENT;
  int error = check_rows(&in->q, has_rows, 4);
  if (!error) error = check_rows(&in->k, has_rows && in->keys, 2);
  if (!error) error = check_rows(&in->v, has_rows && in->keys, 2);
  return error ? error : check_rows(&in->mask, 0, 2);
}

/* The size of each of as few equal pieces as `limit` allows. */
static int64_t evenly(int64_t count, int64_t limit) { return ceil_div(count, ceil_div(count, most(limit, 1))); }

static void size_call(attention_call *call, const attention_entry *entry, const tmac_heads *in) {
  for (size_t at = 0; at < sizeof *in; at++) ((volatile char *)&call->in)[at] = ((const char *)in)[at]; /* no memcpy */
  call->in.mask_heads = most(in->mask_heads, 1);
  call->in.mask_sequences = most(in->mask_sequences, 1);
  call->entry = entry;
  call->groups = in->mask_heads > 1 ? in->heads : in->key_heads;
  call->sharing = in->heads / call->groups;
  const int64_t tokens = most(in->tokens, 1);
  const attention_kernels *k = entry->choices;
  while (k + 1 < entry->choices + entry->choice_count && k[1].first_rows <= tokens * call->sharing) k++;
  call->kernels = k;
  call->part_tokens = least(tokens, most(k->panel / call->sharing, 1));
  call->blocks = ceil_div(call->part_tokens * call->sharing, k->rows);
  call->part_groups = in->mask_heads > 1 ? 1 : evenly(call->groups, k->panel / (call->blocks * k->rows));
  call->query_bytes = ceil_div(4 * k->rows * entry->key_size, ALIGNMENT) * ALIGNMENT;
  call->state_floats = ceil_div(k->rows * (2 + entry->value_size), ALIGNMENT / 4) * (ALIGNMENT / 4);
}

/* Returns the size of the workspace, which never shrinks as threads or keys are added. */
static int64_t plan_team(team *t, const tmac_attention *attention, const tmac_heads *in, int threads) {
  const attention_call *call = &t->call;
  size_call(&t->call, entry_of(attention), in);
  t->threads = least(threads, MAX_THREADS);
  t->group_parts = ceil_div(call->groups, call->part_groups);
  t->token_parts = ceil_div(in->tokens, call->part_tokens);
  t->parts = in->sequences * t->group_parts * t->token_parts;
  const int64_t wanted = t->threads > 1 ? ceil_div(TASKS_A_THREAD * t->threads, most(t->parts, 1)) : 1;
  const int64_t rows = call->part_groups * call->part_tokens * call->sharing;
  t->splits = most(least(wanted, least(ceil_div(in->keys, call->kernels->keys), rows * in->keys / LEAST_WORK)), 1);
  t->state_bytes = tmac_part_state_bytes(call);
  t->thread_bytes = tmac_part_scratch_bytes(call) + 2 * t->state_bytes;
  return (int64_t)sizeof *t + t->threads * t->thread_bytes + (t->splits > 1 ? t->parts * t->splits * t->state_bytes : 0);
}

size_t tmac_attention_workspace_size(const tmac_attention *attention, const tmac_heads *heads, int threads) {
  team t;
  return has_sound_sizes(attention, heads, threads) ? (size_t)plan_team(&t, attention, heads, threads) : 0;
}

int tmac_attention_start(const tmac_attention *attention, const tmac_heads *heads, int threads, void *workspace,
                         size_t workspace_size) {
  int error = check_buffer(workspace, workspace_size, tmac_attention_workspace_size(attention, heads, threads));
  if (error || (error = check_operands(heads))) return error;
  team *t = workspace;
  plan_team(t, attention, heads, threads);
  atomic_init(&t->steps[0].next, 0);
  atomic_init(&t->steps[1].next, 0);
  return TMAC_OK;
}

int64_t tmac_attention_steps(const void *workspace) { return ((const team *)workspace)->splits > 1 ? 2 : 1; }

static range piece_of(int64_t number, int64_t size, int64_t end) { return (range){number * size, least((number + 1) * size, end)}; }

/* The last tokens come first, since under a causal mask they have the most to do. */
static void find_part(const team *t, int64_t number, int64_t split, attention_part *part) {
  const attention_call *call = &t->call;
  const int64_t across = call->in.sequences * t->group_parts, tile = call->kernels->keys, tiles = ceil_div(call->in.keys, tile);
  part->sequence = number % across / t->group_parts;
  part->groups = piece_of(number % t->group_parts, call->part_groups, call->groups);
  part->tokens = piece_of(t->token_parts - 1 - number / across, call->part_tokens, call->in.tokens);
  part->keys = (range){tiles * split / t->splits * tile, least(tiles * (split + 1) / t->splits * tile, call->in.keys)};
}

int64_t tmac_attention_task(void *workspace, int64_t step, int64_t thread) {
  team *t = workspace;
  const attention_call *call = &t->call;
  if (!is_within(step, 0, tmac_attention_steps(t) - 1) || !is_within(thread, 0, t->threads - 1)) return 0;
  const int64_t each = step ? call->part_groups : t->splits; /* tasks for each part */
  const int64_t task = atomic_fetch_add_explicit(&t->steps[step].next, 1, memory_order_relaxed);
  if (task >= t->parts * each) return 0;

  char *own = (char *)(t + 1) + thread * t->thread_bytes, *spare = own + t->state_bytes, *scratch = spare + t->state_bytes;
  char *splits = (char *)(t + 1) + t->threads * t->thread_bytes + task / each * t->splits * t->state_bytes;
  attention_part part;
  find_part(t, task / each, step ? 0 : task % each, &part);
  if (step) {
    const int64_t group = part.groups.first + task % each;
    if (group < part.groups.end) tmac_part_finish(call, &part, group, splits, t->splits, spare, scratch);
  } else if (t->splits > 1) {
    tmac_part_attend(call, &part, splits + task % each * t->state_bytes, scratch);
  } else {
    tmac_part_attend(call, &part, own, scratch);
    for (int64_t group = part.groups.first; group < part.groups.end; group++)
      tmac_part_finish(call, &part, group, own, 1, spare, scratch);
  }
  return 1;
}

static void attend_parts(void *workspace, int64_t thread) {
  while (tmac_attention_task(workspace, 0, thread)) continue;
}

static void merge_splits(void *workspace, int64_t thread) {
  while (tmac_attention_task(workspace, 1, thread)) continue;
}

int tmac_attend(const tmac_attention *attention, const tmac_heads *heads, int threads, void *workspace,
                size_t workspace_size, tmac_pool *pool) {
  const int error = tmac_attention_start(attention, heads, threads, workspace, workspace_size);
  if (error) return error;
  const team *t = workspace;
  const int64_t busy = least(t->threads, t->parts * t->splits);
  for (int64_t step = 0; step < tmac_attention_steps(t); step++) {
    void (*work)(void *, int64_t) = step ? merge_splits : attend_parts;
    if (pool && busy > 1)
      pool->run(pool, (int)busy, work, workspace, busy);
    else
      work(workspace, 0);
  }
  return TMAC_OK;
}
