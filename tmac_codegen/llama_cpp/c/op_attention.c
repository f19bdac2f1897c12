/* FLASH_ATTN_EXT, on ggml's own threads. It reads the cache as it lies, so it serves any model's. */
#include "attention.h"
#include "operations.h"

/* ---- Which nodes ---- */

static bool has_dense_rows(const tensor *t) { return t->nb[0] == ggml.type_size(t->type); }

/* A later ggml, or a fork, may give meaning to any other operand or parameter. */
static bool is_known(const tensor *op) {
  for (int i = KNOWN_SOURCES; i < SOURCES; i++)
    if (op->src[i]) return false;
  for (size_t i = KNOWN_PARAMETERS; i < COUNT(op->op_params); i++)
    if (op->op_params[i]) return false;
  const tensor *q = op->src[QUERIES], *k = op->src[KEYS], *v = op->src[VALUES];
  const tensor *mask = op->src[MASK], *sinks = op->src[SINKS], *rows = op->src[KEY_ROWS];
  if (op->type != TYPE_F32 || q->type != TYPE_F32 || !ggml.is_contiguous(op)) return false;
  if (!has_dense_rows(q) || !has_dense_rows(k) || !has_dense_rows(v) || q->ne[0] != k->ne[0]) return false;
  if (memcmp(k->ne + 1, v->ne + 1, 3 * sizeof *k->ne) || !k->ne[2] || q->ne[2] % k->ne[2]) return false;
  if (k->ne[3] != q->ne[3] && k->ne[3] != 1) return false;
  if (sinks && (sinks->type != TYPE_F32 || sinks->ne[0] != q->ne[2] || !ggml.is_contiguous(sinks))) return false;
  if (rows && (!ggml.flash_attn_ext_rows || rows->type != TYPE_I32 || !ggml.is_contiguous(rows))) return false;
  const int64_t keys = rows ? rows->ne[0] : k->ne[1];
  return !mask || (mask->type == TYPE_F16 && has_dense_rows(mask) && mask->ne[0] >= keys && mask->ne[1] >= q->ne[1]);
}

static bool is_cache_of(const cache_kind *kind, const tensor *op) {
  const tensor *k = op->src[KEYS], *v = op->src[VALUES];
  return kind->key_type == k->type && kind->value_type == v->type && kind->key_size == k->ne[0] && kind->value_size == v->ne[0];
}

/* As runtime/caches.py has it. */
static bool can_read(const tensor *cache) {
  static const char *const types[] = {"F16", "BF16", "Q8_0", "Q4_0"};
  for (size_t i = 0; i < COUNT(types); i++)
    if (!strcmp(types[i], name_of(cache->type).text)) return cache->ne[0] % 8 == 0 && cache->ne[0] <= 1024;
  return false;
}

/* Builds, tries and races the kernels, and says what came of it. */
static void decide(cache_kind *kind, const tensor *op) {
  const type_name keys = name_of(kind->key_type), values = name_of(kind->value_type);
  line name = {0};
  add(&name, "%lld/%lld:%s/%s", (long long)kind->key_size, (long long)kind->value_size, keys.text, values.text);
  const tensor *k = op->src[KEYS], *v = op->src[VALUES];
  const kernels *calls = can_read(k) && can_read(v) ? kernels_for_attention(name.text, k, v) : NULL;
  const char *cause = "no kernels";
  if (calls && !calls->tmac_find_attention(keys.text, kind->key_size, values.text, kind->value_size, &kind->attention)) {
    kind->calls = calls;
    cause = attends_as_stock_does(kind) ? reason_for(fate_after(race_attention(kind, name.text))) : "a trial differed";
    if (!cause) return say("attention over %s runs on our %s kernels", name.text, kind->attention.target);
    kind->calls = NULL;
  }
  say("attention over %s is left to llama.cpp (%s)", name.text, cause);
}

static const cache_kind *find_kind(const cache_kind *kind, const tensor *op) {
  while (kind && !is_cache_of(kind, op)) kind = kind->next;
  return kind;
}

/* Each kind is decided once, and kept for as long as the process lasts. */
static const cache_kind *kind_of(const tensor *op) {
  static cache_kind *_Atomic kinds;
  static atomic_bool deciding;
  const cache_kind *found = find_kind(kinds, op);
  if (found) return found;
  lock(&deciding);
  if (!(found = find_kind(kinds, op))) {
    const tensor *k = op->src[KEYS], *v = op->src[VALUES];
    cache_kind *fresh = needed(malloc(sizeof *fresh));
    *fresh = (cache_kind){.key_type = k->type, .value_type = v->type, .key_size = k->ne[0], .value_size = v->ne[0], .next = kinds};
    decide(fresh, op);
    found = kinds = fresh;
  }
  unlock(&deciding);
  return found;
}

/* ---- Computing ---- */

static tmac_rows rows_of(const tensor *t) {
  if (!t) return (tmac_rows){0};
  return (tmac_rows){.data = t->data, .row = (int64_t)t->nb[1], .head = (int64_t)t->nb[2], .sequence = t->ne[3] > 1 ? (int64_t)t->nb[3] : 0};
}

static float parameter(const tensor *op, int which) {
  float value;
  memcpy(&value, &op->op_params[which], sizeof value);
  return value;
}

void describe_attention(const tensor *op, tmac_heads *heads) {
  const tensor *q = op->src[QUERIES], *k = op->src[KEYS], *mask = op->src[MASK];
  const tensor *sinks = op->src[SINKS], *rows = op->src[KEY_ROWS];
  *heads = (tmac_heads){
      .sequences = q->ne[3],
      .tokens = q->ne[1],
      .keys = rows ? rows->ne[0] : k->ne[1],
      .heads = q->ne[2],
      .key_heads = k->ne[2],
      .q = rows_of(q),
      .k = rows_of(k),
      .v = rows_of(op->src[VALUES]),
      .mask = rows_of(mask),
      .mask_heads = mask ? mask->ne[2] : 0,
      .mask_sequences = mask ? mask->ne[3] : 0,
      .key_rows = rows ? rows->data : NULL,
      .sinks = sinks ? sinks->data : NULL,
      .y = op->data,
      .scale = parameter(op, SCALE),
      .soft_cap = parameter(op, SOFT_CAP),
      .max_bias = parameter(op, MAX_BIAS),
  };
}

static size_t scratch_size(const tensor *op, int threads) {
  const cache_kind *kind = kind_of(op);
  tmac_heads heads;
  describe_attention(op, &heads);
  return kind->calls->tmac_attention_workspace_size(&kind->attention, &heads, threads);
}

static bool takes(const tensor *op) {
  if (!is_known(op) || !(parameter(op, SOFT_CAP) >= 0 && parameter(op, MAX_BIAS) >= 0)) return false;
  return kind_of(op)->calls && scratch_size(op, 1);
}

/* One thread cuts the work into tasks, and all take them. ggml's own barrier follows the last step. */
static void attend(tensor *op, const worker *me, char *scratch) {
  const cache_kind *kind = kind_of(op);
  if (me->thread == 0) {
    tmac_heads heads;
    describe_attention(op, &heads);
    const size_t size = me->scratch_size - (size_t)(scratch - (char *)me->scratch);
    const int error = kind->calls->tmac_attention_start(&kind->attention, &heads, me->threads, scratch, size);
    if (error) {
      say("%s: %s", op->name, kind->calls->tmac_error_text(error));
      abort();
    }
  }
  wait_for_all(op, me);
  for (int64_t step = 0, steps = kind->calls->tmac_attention_steps(scratch); step < steps; step++) {
    if (step) wait_for_all(op, me);
    while (kind->calls->tmac_attention_task(scratch, step, me->thread)) continue;
  }
}

const operation attention = {.takes = takes, .scratch_size = scratch_size, .compute = attend};
