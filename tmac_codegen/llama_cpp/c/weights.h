/* One tensor in our buffer: packed, or else raw, as the file has it, for llama.cpp's own kernels. */
#pragma once
#include "kernels.h"

enum { ALIGNMENT = 64, PLAIN_ALIGNMENT = 32 };

typedef struct weights {
  tensor *tensor;
  const kernels *calls;
  char format[32];            /* its type's name, or its true format */
  tmac_layer alone, shared;   /* for one thread, and for the pool that packs */
  const char *packed;         /* or NULL. A stack of experts is several matrices. */
  size_t packed_size, stride; /* of a matrix, and from one to the next */
  void (*dequantise)(const void *blocks, float *values, int64_t count);
  char *home;          /* its place in the buffer */
  atomic_bool has_raw; /* tensor->data has the file's bytes: at home, or in one of these two */
  span borrowed;       /* the model's own file */
  void *raw_copy;      /* beside the packed weights */
  atomic_bool held;    /* while that copy is made */
  void *stock_buffer;  /* that it has moved to, if llama.cpp is faster there */
  bool was_set;
  bool is_widened;  /* it has a wide layout, where another of its type may not */
  bool is_narrowed; /* the layers are of its true format, and not of its type */
  struct weights *next;
} weights;

static inline const char *packed_matrix(const weights *w, int64_t index) { return w->packed + (size_t)index * w->stride; }
static inline size_t packed_bytes(const weights *w) { return w->stride * (size_t)matrices_in(w->tensor); }
static inline __typeof__(tmac_pack_gguf) *packer_of(const weights *w) {
  return w->is_narrowed ? w->calls->tmac_pack_narrowed : w->calls->tmac_pack_gguf;
}

void check(const weights *w, int error);         /* aborts on one */
bool find_layers(weights *w, const load *model); /* whether it is to be packed, and has kernels */
void narrow_layers(weights *w, const load *model, const char *blocks); /* to its true format, if that has kernels */
void unpack_rows(const weights *w, int64_t first, int64_t count, char *blocks); /* counted through the whole stack */
void read_bytes(const weights *w, char *into, size_t offset, size_t size);
void add_raw_copy(weights *w); /* the packed weights stay, as another context may be using them */
void leave_raw(weights *w, const void *blocks, bool in_file); /* `blocks` replace what it held */
bool move_to_stock(weights *w, const void *blocks, void *stock_type);
void show_as_plain(weights *w); /* one that was left raw, which is then no longer ours */
char *writable_bytes(weights *w);
void forget_contents(weights *w);

/* In stored.c: the weights of `export --weights`, which may lie beside the plug-in. */
span map_stored_file(void);
bool use_stored(weights *w, span file, const char *blocks);

/* In trial.c. */
bool gives_stock_answers(const weights *w);

/* In race_products.c. It is PACKED unless llama.cpp is clearly faster in that type of buffer. */
fate race_products(const weights *w, const char *blocks, void *stock_type);
/* Where no tuning says how many threads use the CPU's matrix unit, it gives that to one, if a prompt is faster so. */
void race_matrix_unit(weights *w, const char *blocks);
