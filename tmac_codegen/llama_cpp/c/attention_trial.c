/* Before we take a kind of cache, ggml and we both attend over a small one, with every option that this ggml has. That
 * catches a fork that means something else by a type, an operand or a parameter. Then we race. */
#include "attention.h"

/* Older ggmls want a mask of whole multiples of 64 tokens, and 256 keys suit every one. */
enum { HEADS = 6, KEY_HEADS = 2, CACHED = 256, MASK_TOKENS = 64, PROMPT = 7, ALIGNMENT = 64 };

static tensor *random_tensor(void *context, int type, int64_t size, int64_t rows, int64_t heads, uint32_t *state) {
  tensor *t = ggml.new_tensor_3d(context, type, size, rows, heads);
  float *values = needed(malloc((size_t)(size * rows * heads) * sizeof *values));
  fill_with_noise(values, size * rows * heads, state);
  ggml.quantize_chunk(type, values, t->data, 0, rows * heads, size, NULL);
  free(values);
  return t;
}

static tensor *make_question(void *context, const cache_kind *kind, int tokens, bool lists_rows) {
  uint32_t state = 1;
  tensor *q = random_tensor(context, TYPE_F32, kind->key_size, tokens, HEADS, &state);
  tensor *k = random_tensor(context, kind->key_type, kind->key_size, CACHED, KEY_HEADS, &state);
  tensor *v = random_tensor(context, kind->value_type, kind->value_size, CACHED, KEY_HEADS, &state);
  tensor *mask = random_tensor(context, TYPE_F16, CACHED, MASK_TOKENS, 1, &state);
  tensor *rows = ggml.new_tensor_2d(context, TYPE_I32, CACHED, 1);
  for (int i = 0; i < CACHED * MASK_TOKENS; i += 3) ((uint16_t *)mask->data)[i] = 0xfc00; /* -inf */
  for (int i = 0; i < CACHED; i++) ((int32_t *)rows->data)[i] = i * 5 % CACHED;
  const float scale = 0.15f, max_bias = 3, soft_cap = 3;
  tensor *op = lists_rows ? ggml.flash_attn_ext_rows(context, q, k, v, mask, rows, scale, max_bias, soft_cap)
                          : ggml.flash_attn_ext(context, q, k, v, mask, scale, max_bias, soft_cap);
  if (!ggml.flash_attn_ext_add_sinks) return op;
  tensor *sinks = ggml.new_tensor_2d(context, TYPE_F32, HEADS, 1);
  for (int head = 0; head < HEADS; head++) ((float *)sinks->data)[head] = (float)head + 3;
  ggml.flash_attn_ext_add_sinks(op, sinks);
  return op;
}

typedef struct {
  const cache_kind *kind;
  tmac_heads heads;
  char *room;
  size_t size;
  int error;
} our_work;

/* By a parameter that we don't know. */
static void leave_to_stock(tensor *op) { op->op_params[COUNT(op->op_params) - 1] = 1; }

static our_work our_work_on(const cache_kind *kind, const tensor *op) {
  our_work work = {.kind = kind};
  describe_attention(op, &work.heads);
  work.size = kind->calls->tmac_attention_workspace_size(&kind->attention, &work.heads, 1);
  work.room = needed(malloc(work.size + ALIGNMENT));
  return work;
}

static void run_our_work(void *work) {
  our_work *own = work;
  char *workspace = (char *)round_up((uintptr_t)own->room, ALIGNMENT);
  own->error = own->kind->calls->tmac_attend(&own->kind->attention, &own->heads, 1, workspace, own->size, NULL);
}

static bool agrees(void *context, const cache_kind *kind, tensor *op) {
  our_work work = our_work_on(kind, op);
  leave_to_stock(op);
  float *ours = work.heads.y = needed(malloc(ggml.nbytes(op)));
  run_our_work(&work);
  const bool done = compute(context, op, NULL) && !work.error;
  double error = 0, total = 0;
  for (size_t i = 0; done && i < ggml.nbytes(op) / sizeof(float); i++) {
    const float stock = ((float *)op->data)[i];
    error += (stock - ours[i]) * (stock - ours[i]);
    total += stock * stock;
  }
  free(ours);
  free(work.room);
  return done && error < 0.002 * total;
}

bool attends_as_stock_does(const cache_kind *kind) {
  const size_t bytes = (size_t)(kind->key_size + kind->value_size) * (2 * CACHED * KEY_HEADS + 4 * PROMPT * HEADS);
  bool same = ggml.flash_attn_ext;
  for (int turn = 0; same && turn < 2; turn++) {
    void *context = ggml.init((context_settings){.size = bytes + (1 << 18)});
    same = agrees(context, kind, make_question(context, kind, turn ? PROMPT : 1, turn && ggml.flash_attn_ext_rows));
    ggml.free(context);
  }
  return same;
}

/* ---- The race ---- */

enum { RACE_HEADS = 4, RACE_KEY_HEADS = 1, PRECISION_F32 = 10 };
static const int64_t RACE_KEYS[HEATS] = {[ONE_TOKEN] = 2048, [A_PROMPT] = 256};

/* With a mask that hides nothing, and the precision that llama.cpp asks for. */
static tensor *make_heat(void *context, const cache_kind *kind, int heat) {
  uint32_t state = 1;
  tensor *q = random_tensor(context, TYPE_F32, kind->key_size, tokens_in(heat), RACE_HEADS, &state);
  tensor *k = random_tensor(context, kind->key_type, kind->key_size, RACE_KEYS[heat], RACE_KEY_HEADS, &state);
  tensor *v = random_tensor(context, kind->value_type, kind->value_size, RACE_KEYS[heat], RACE_KEY_HEADS, &state);
  tensor *mask = ggml.new_tensor_2d(context, TYPE_F16, RACE_KEYS[heat], MASK_TOKENS);
  memset(mask->data, 0, ggml.nbytes(mask));
  tensor *op = ggml.flash_attn_ext(context, q, k, v, mask, 0.1f, 0, 0);
  op->op_params[PRECISION] = PRECISION_F32;
  return op;
}

/* Each side has its own cache, which the other has not just brought from memory. */
static verdict hold(meeting *held, const void *subject) {
  const cache_kind *kind = subject;
  const size_t rows = (size_t)(RACE_KEYS[ONE_TOKEN] * RACE_KEY_HEADS + 2 * PROMPT_TOKENS * RACE_HEADS);
  void *context = ggml.init((context_settings){.size = 8 * rows * (size_t)(kind->key_size + kind->value_size) + (1 << 20)});
  our_work works[HEATS];
  contender ours = {.run = run_our_work}, theirs = {.run = run_stock_work};
  for (int heat = 0; heat < HEATS; heat++) {
    works[heat] = our_work_on(kind, make_heat(context, kind, heat));
    ours.work[heat] = &works[heat];
    tensor *op = make_heat(context, kind, heat);
    leave_to_stock(op);
    theirs.work[heat] = stock_work(context, op);
  }
  const verdict found = race(held, ours, theirs);
  for (int heat = 0; heat < HEATS; heat++) {
    free(works[heat].room);
    free_stock_work(theirs.work[heat]);
  }
  ggml.free(context);
  return found;
}

verdict race_attention(const cache_kind *kind, const char *name) {
  line whole = {0};
  add(&whole, "our attention over %s, against llama.cpp's", name);
  return verdict_on(whole.text, hold, kind);
}
