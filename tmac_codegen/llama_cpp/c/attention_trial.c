/* Before we take a kind of cache, ggml and we both attend over a small one, with every option that this ggml has. That
 * catches a fork that means something else by a type, an operand or a parameter. */
#include "attention.h"

/* Older ggmls want a mask of whole multiples of 64 tokens, and 256 keys suit every one. */
enum { HEADS = 6, KEY_HEADS = 2, CACHED = 256, MASK_TOKENS = 64, PROMPT = 7, ALIGNMENT = 64 };

static void fill_with_noise(float *values, int64_t count, uint32_t *state) {
  for (int64_t i = 0; i < count; i++) {
    *state = *state * 1664525 + 1013904223;
    values[i] = (float)(*state >> 8) * 0x1p-22f - 2;
  }
}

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

static bool agrees(void *context, const cache_kind *kind, tensor *op) {
  tmac_heads heads;
  describe_attention(op, &heads);
  const size_t size = kind->calls->tmac_attention_workspace_size(&kind->attention, &heads, 1);
  char *room = needed(malloc(size + ALIGNMENT));
  heads.y = needed(malloc(ggml.nbytes(op)));
  op->op_params[COUNT(op->op_params) - 1] = 1; /* which we don't know, and so leave to stock */
  const bool done = compute(context, op, NULL) &&
                    !kind->calls->tmac_attend(&kind->attention, &heads, 1, (char *)round_up((uintptr_t)room, ALIGNMENT), size, NULL);
  double error = 0, total = 0;
  for (size_t i = 0; done && i < ggml.nbytes(op) / sizeof(float); i++) {
    const float stock = ((float *)op->data)[i];
    error += (stock - heads.y[i]) * (stock - heads.y[i]);
    total += stock * stock;
  }
  free(heads.y);
  free(room);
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
