/* Before a type's first tensor is packed, ggml and we both multiply by a small matrix of it, and read one of its rows.
 * That catches a fork that gives a type's name to other blocks, as well as any misreading of the private interface. */
#include "weights.h"

enum { INPUTS = 512, OUTPUTS = 64, ROW = 37 };

typedef struct {
  float dense[OUTPUTS * INPUTS], importance[INPUTS];
  char blocks[OUTPUTS * INPUTS * sizeof(float)];
} question;

typedef struct {
  float product[OUTPUTS], row[INPUTS];
} answers;

/* ggml takes seconds to prepare its search of a grid. Any bytes are blocks of those types, so long as the scales are
 * finite: in all of them, the top bit of a scale's exponent is bit 6 of an odd byte. */
static void make_question(int type, question *q) {
  for (int i = 0; i < OUTPUTS * INPUTS; i++) q->dense[i] = (float)(i * i % 1009 - 504) / 512;
  for (int i = 0; i < INPUTS; i++) q->importance[i] = 1;
  const type_name name = name_of(type);
  if (strncmp(name.text, "IQ", 2) || name.text[2] > '3')
    return (void)ggml.quantize_chunk(type, q->dense, q->blocks, 0, OUTPUTS, INPUTS, q->importance);
  for (uint32_t i = 0, state = 1; i < sizeof q->blocks; i++) {
    state = state * 1664525 + 1013904223;
    q->blocks[i] = (char)(state >> 24 & (i % 2 ? 0xbf : 0xff));
  }
}

static bool answer(int type, const question *q, void *buffer_type, answers *into) {
  void *fixed = ggml.init((context_settings){.size = 1 << 16, .no_alloc = true});
  void *rest = ggml.init((context_settings){.size = 1 << 18});
  tensor *w = ggml.new_tensor_2d(fixed, type, INPUTS, OUTPUTS);
  tensor *x = ggml.new_tensor_2d(rest, TYPE_F32, INPUTS, 1), *index = ggml.new_tensor_2d(rest, TYPE_I32, 1, 1);
  tensor *product = ggml.mul_mat(rest, w, x), *row = ggml.get_rows(rest, w, index);
  memcpy(x->data, q->dense + 99, ggml.nbytes(x));
  *(int32_t *)index->data = ROW;
  void *buffer = ggml.backend_alloc_ctx_tensors_from_buft(fixed, buffer_type);
  if (buffer) ggml.backend_tensor_set(w, q->blocks, 0, ggml.nbytes(w));
  const bool done = buffer && (!w->weights || w->weights->packed) && compute(rest, product, NULL) && compute(rest, row, NULL);
  memcpy(into->product, product->data, sizeof into->product);
  memcpy(into->row, row->data, sizeof into->row);
  ggml.backend_buffer_free(buffer);
  ggml.free(fixed);
  ggml.free(rest);
  return done;
}

bool gives_stock_answers(const weights *w) {
  const int type = w->tensor->type;
  question *q = needed(malloc(sizeof *q));
  answers stock, ours;
  make_question(type, q);
  begin_load()->on_trial = w->calls;
  const bool done = answer(type, q, ggml.backend_buffer_get_type(w->tensor->buffer), &ours) &&
                    answer(type, q, ggml.backend_cpu_buffer_type(), &stock);
  abandon_load();
  free(q);
  double error = 0, size = 0;
  for (int i = 0; done && i < OUTPUTS; i++) {
    error += (stock.product[i] - ours.product[i]) * (stock.product[i] - ours.product[i]);
    size += stock.product[i] * stock.product[i];
  }
  return done && error < 0.002 * size && !memcmp(stock.row, ours.row, sizeof stock.row);
}
