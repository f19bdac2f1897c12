#include "weights.h"

void check(const weights *w, int error) {
  if (!error) return;
  say("%s: %s", w->tensor->name, w->calls->tmac_error_text(error));
  abort();
}

static bool find_in_format(weights *w, const char *format, const load *model) {
  const tensor *t = w->tensor;
  w->calls = model->on_trial ? model->on_trial : kernels_for(t, format, model);
  if (!w->calls || w->calls->tmac_find(format, t->ne[1], t->ne[0], 1, &w->alone)) return false;
  if (w->calls->tmac_find(format, t->ne[1], t->ne[0], cores(), &w->shared)) return false;
  memcpy(w->format, format, strlen(format) + 1);
  w->packed_size = w->calls->tmac_packed_size(&w->alone);
  w->stride = round_up(w->packed_size, ALIGNMENT);
  return true;
}

bool find_layers(weights *w, const load *model) {
  const tensor *t = w->tensor;
  const offer *offered = find_offer(model, t);
  w->is_narrowed = false, w->is_widened = offered && offered->added_bytes;
  if (!is_multiplied(model, t) || !has_kernels(t) || !find_in_format(w, name_of(t->type).text, model)) return false;
  line name = {0};
  add(&name, "dequantize_row_%s", ggml.type_name(t->type));
  w->dequantise = function_in(ggml.library, name.text);
  return true;
}

/* Its place in the buffer was sized for its type, before its bytes were known. */
void narrow_layers(weights *w, const load *model, const char *blocks) {
  const tensor *t = w->tensor;
  char format[32];
  if (w->calls->tmac_true_format(t->type, blocks, ggml.nbytes(t), ggml.nrows(t), t->ne[0], format)) return;
  const size_t room = w->stride;
  w->is_narrowed = find_in_format(w, format, model) && w->stride <= room;
  if (!w->is_narrowed) find_layers(w, model);
}

void unpack_rows(const weights *w, int64_t first, int64_t count, char *blocks) {
  const tensor *t = w->tensor;
  __auto_type unpack = w->is_narrowed ? w->calls->tmac_unpack_narrowed : w->calls->tmac_unpack_gguf;
  for (int64_t row = first, rows; row < first + count; row += rows) {
    rows = least(first + count - row, t->ne[1] - row % t->ne[1]);
    check(w, unpack(&w->alone, t->type, packed_matrix(w, row / t->ne[1]), w->packed_size, row % t->ne[1], rows,
                    blocks + (row - first) * t->nb[1], rows * t->nb[1]));
  }
}

void read_bytes(const weights *w, char *into, size_t offset, size_t size) {
  if (w->has_raw) return (void)memcpy(into, (char *)w->tensor->data + offset, size);
  if (!w->packed) return (void)memset(into, 0, size);
  const size_t row_size = w->tensor->nb[1], before = offset % row_size, rounded = round_up(before + size, row_size);
  char *rows = rounded == size ? into : needed(malloc(rounded));
  unpack_rows(w, (int64_t)(offset / row_size), (int64_t)(rounded / row_size), rows);
  if (rows == into) return;
  memcpy(into, rows + before, size);
  free(rows);
}

void add_raw_copy(weights *w) {
  lock(&w->held);
  if (!w->has_raw) {
    const size_t size = ggml.nbytes(w->tensor);
    w->raw_copy = needed(malloc(size + ALIGNMENT));
    w->tensor->data = (char *)round_up((uintptr_t)w->raw_copy, ALIGNMENT);
    read_bytes(w, w->tensor->data, 0, size);
    w->has_raw = true;
  }
  unlock(&w->held);
}

void forget_contents(weights *w) {
  unmap(w->borrowed);
  free(w->raw_copy);
  w->borrowed = (span){0};
  w->packed = w->raw_copy = NULL;
  w->has_raw = false;
}

void leave_raw(weights *w, const void *blocks, bool in_file) {
  const size_t size = ggml.nbytes(w->tensor);
  span borrowed = {0};
  char *raw = in_file ? map_again(blocks, size, &borrowed) : NULL;
  if (!raw) raw = memcpy(needed(commit(w->home, size) ? w->home : NULL), blocks, size);
  forget_contents(w);
  w->borrowed = borrowed;
  w->has_raw = true;
  w->tensor->data = raw;
}

/* ggml finds a tensor's kernels through its buffer, so from here on it is as if llama.cpp had put it there. */
bool move_to_stock(weights *w, const void *blocks, void *stock_type) {
  tensor *t = w->tensor;
  if (stock_type == ggml.backend_cpu_buffer_type() || !can_change_buffers(t)) return false;
  w->stock_buffer = ggml.backend_buft_alloc_buffer(stock_type, ggml.backend_buft_get_alloc_size(stock_type, t));
  if (!w->stock_buffer) return false;
  ggml.backend_buffer_set_usage(w->stock_buffer, USED_FOR_WEIGHTS);
  t->buffer = w->stock_buffer;
  t->data = ggml.backend_buffer_get_base(t->buffer);
  ggml.backend_buffer_init_tensor(t->buffer, t);
  ggml.backend_tensor_set(t, blocks, 0, ggml.nbytes(t));
  return true;
}

/* Other backends, such as BLAS, read only from plain memory. ggml wants that aligned, as a model's tensors nearly always are. */
void show_as_plain(weights *w) {
  tensor *t = w->tensor;
  if ((uintptr_t)t->data % PLAIN_ALIGNMENT) return;
  t->buffer = w->stock_buffer = ggml.backend_cpu_buffer_from_ptr(t->data, ggml.nbytes(t));
  ggml.backend_buffer_set_usage(t->buffer, USED_FOR_WEIGHTS);
}

char *writable_bytes(weights *w) {
  add_raw_copy(w);
  if (w->tensor->data != w->home) leave_raw(w, w->tensor->data, false);
  return w->home;
}
