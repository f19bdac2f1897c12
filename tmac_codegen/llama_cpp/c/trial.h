/* Before a type's first tensor is packed, ggml and we both multiply by a small matrix of it, and read its rows. That
 * catches a fork that gives a type's name to other blocks, as well as any misreading of the private interface. */
#pragma once
#include "buffer.h"

enum { TRIAL_INPUTS = 512, TRIAL_OUTPUTS = 64, TRIAL_ROW = 37 };

static atomic_bool trying;

typedef struct {
  float product[TRIAL_OUTPUTS], row[TRIAL_INPUTS];
} answers;

static bool answer(int type, const void *blocks, const float *activations, void *in_type, answers *into) {
  void *fixed = ggml.init((context_settings){1 << 16, NULL, true});
  void *rest = ggml.init((context_settings){1 << 18, NULL, false});
  tensor *w = ggml.new_tensor_2d(fixed, type, TRIAL_INPUTS, TRIAL_OUTPUTS);
  tensor *x = ggml.new_tensor_2d(rest, TYPE_F32, TRIAL_INPUTS, 1), *index = ggml.new_tensor_2d(rest, TYPE_I32, 1, 1);
  void *buffer = ggml.backend_alloc_ctx_tensors_from_buft(fixed, in_type);
  bool done = buffer;
  if (done) {
    ggml.backend_tensor_set(w, blocks, 0, ggml.nbytes(w));
    memcpy(x->data, activations, ggml.nbytes(x));
    *(int32_t *)index->data = TRIAL_ROW;
    tensor *product = ggml.mul_mat(rest, w, x), *row = ggml.get_rows(rest, w, index);
    done = (in_type != buffer_type || ((weights *)w->extra)->matrices) && compute(rest, product, NULL) &&
           compute(rest, row, NULL);
    memcpy(into->product, product->data, sizeof into->product), memcpy(into->row, row->data, sizeof into->row);
  }
  ggml.backend_buffer_free(buffer), ggml.free(fixed), ggml.free(rest);
  return done;
}

/* ggml takes seconds to prepare its search of a grid. Any bytes are blocks of these types, so long as the scales are
 * finite: in all of them, the top bit of a scale's exponent is bit 6 of an odd byte. */
static bool make_grid_blocks(int type, char *blocks, size_t size) {
  const type_name name = name_of(type);
  if (strncmp(name.text, "IQ", 2) || name.text[2] > '3') return false;
  uint32_t state = 1;
  for (size_t i = 0; i < size; i++) blocks[i] = (char)((state = state * 1664525 + 1013904223) >> 24 & (i % 2 ? 0xbf : 0xff));
  return true;
}

static bool gives_stock_answers(int type) {
  static float dense[TRIAL_OUTPUTS * TRIAL_INPUTS], importance[TRIAL_INPUTS];
  static _Alignas(ALIGNMENT) char blocks[sizeof dense];
  for (int i = 0; i < TRIAL_OUTPUTS * TRIAL_INPUTS; i++) dense[i] = (float)(i * i % 1009 - 504) / 512;
  for (int i = 0; i < TRIAL_INPUTS; i++) importance[i] = 1;
  if (!make_grid_blocks(type, blocks, sizeof blocks))
    ggml.quantize_chunk(type, dense, blocks, 0, TRIAL_OUTPUTS, TRIAL_INPUTS, importance);
  answers stock, ours;
  if (!answer(type, blocks, dense + 99, ggml.backend_cpu_buffer_type(), &stock)) return false;
  if (!answer(type, blocks, dense + 99, buffer_type, &ours)) return false;
  double error = 0, size = 0;
  for (int i = 0; i < TRIAL_OUTPUTS; i++) {
    error += (stock.product[i] - ours.product[i]) * (stock.product[i] - ours.product[i]);
    size += stock.product[i] * stock.product[i];
  }
  return error < 0.002 * size && !memcmp(stock.row, ours.row, sizeof stock.row);
}

static enum { UNTRIED, PASSED, FAILED } verdicts[MOST_TYPES];

/* For a tensor whose kernels are at hand: AWAITED if it may be packed. */
static fate judge(const tensor *t) {
  if (verdicts[t->type] == UNTRIED && !trying) {
    trying = true;
    verdicts[t->type] = gives_stock_answers(t->type) ? PASSED : FAILED;
    trying = false;
  }
  return verdicts[t->type] == FAILED ? FAILED_TRIAL : AWAITED;
}
