/* One tensor in our buffer: packed, or else raw, as the file has it, for llama.cpp's own kernels. */
#pragma once
#include "kernels.h"

enum { ALIGNMENT = 64 };

typedef void dequantiser(const void *blocks, float *values, int64_t count);

/* The tensor's `extra`. A stack of experts is several matrices. */
typedef struct weights {
  const kernels *calls;
  tmac_layer alone, shared; /* for one thread, and for the pool that packs */
  size_t packed_size;       /* of a matrix */
  dequantiser *dequantise;
  const void **matrices; /* NULL while it is raw */
  tensor *tensor;
  char *home;          /* its place in the buffer */
  atomic_bool has_raw; /* tensor->data has the file's bytes: at home, or in one of these two */
  span borrowed;       /* the model's own file */
  void *raw_copy;      /* beside the packed weights */
  bool was_set;
  struct weights *next;
} weights;

static void check(const weights *w, int error) {
  if (error) say("%s: %s", w->tensor->name, w->calls->tmac_error_text(error)), abort();
}

static bool find_layers(const tensor *t, weights *w) {
  const type_name type = name_of(t->type);
  if (!has_kernels(t) || !(w->calls = kernels_for(t))) return false;
  if (w->calls->tmac_find(type.text, t->ne[1], t->ne[0], 1, &w->alone)) return false;
  if (w->calls->tmac_find(type.text, t->ne[1], t->ne[0], cores(), &w->shared)) return false;
  w->packed_size = w->calls->tmac_packed_size(&w->alone);
  line name = {0};
  add(&name, "dequantize_row_%s", ggml.type_name(t->type));
  w->dequantise = (dequantiser *)function_in(ggml.library, name.text);
  return true;
}

static size_t stride_of(const weights *w) { return round_up(w->packed_size, ALIGNMENT); }

/* As the file has them. Rows are counted through the whole stack. */
static void unpack_rows(const weights *w, int64_t first, int64_t count, char *blocks) {
  const tensor *t = w->tensor;
  for (int64_t rows; count; first += rows, count -= rows, blocks += (size_t)rows * t->nb[1]) {
    rows = least(count, t->ne[1] - first % t->ne[1]);
    check(w, w->calls->tmac_unpack_gguf(&w->alone, t->type, w->matrices[first / t->ne[1]], w->packed_size,
                                        first % t->ne[1], rows, blocks, (size_t)rows * t->nb[1]));
  }
}

static void read_bytes(const weights *w, char *into, size_t offset, size_t size) {
  if (w->has_raw) return (void)memcpy(into, (char *)w->tensor->data + offset, size);
  if (!w->matrices) return (void)memset(into, 0, size);
  const size_t row_size = w->tensor->nb[1];
  for (size_t done; size; into += done, offset += done, size -= done) {
    if (offset % row_size == 0 && size >= row_size) {
      done = size / row_size * row_size;
      unpack_rows(w, (int64_t)(offset / row_size), (int64_t)(size / row_size), into);
      continue;
    }
    char *row = needed(malloc(row_size));
    done = (size_t)least((int64_t)size, (int64_t)(row_size - offset % row_size));
    unpack_rows(w, (int64_t)(offset / row_size), 1, row);
    memcpy(into, row + offset % row_size, done);
    free(row);
  }
}

/* For an operation that we have no kernel for. The packed weights stay, as another context may be using them. */
static void add_raw_copy(weights *w) {
  if (w->has_raw) return;
  const size_t size = ggml.nbytes(w->tensor);
  w->raw_copy = needed(malloc(size + ALIGNMENT));
  char *aligned = (char *)round_up((uintptr_t)w->raw_copy, ALIGNMENT);
  read_bytes(w, aligned, 0, size);
  w->tensor->data = aligned, w->has_raw = true;
}

static void forget_contents(weights *w) {
  unmap(w->borrowed), free(w->raw_copy), free(w->matrices);
  w->borrowed = (span){0}, w->raw_copy = NULL, w->matrices = NULL, w->has_raw = false;
}

/* Raw and at home, where it can be written. `blocks` replace what it held. */
static void keep_at_home(weights *w, const void *blocks) {
  const size_t size = ggml.nbytes(w->tensor);
  memcpy(needed(commit(w->home, size) ? w->home : NULL), blocks, size);
  forget_contents(w);
  w->tensor->data = w->home, w->has_raw = true;
}

static char *writable_bytes(weights *w) {
  if (!w->has_raw || w->tensor->data != w->home) add_raw_copy(w), keep_at_home(w, w->tensor->data);
  return w->home;
}
