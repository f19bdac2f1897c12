/* The calls of tmac.h. A bundle's plug-in has kernels_linked.c, and that of `tmac run` kernels_on_demand.c. */
#pragma once
#include "load.h"
#include "tmac.h"

#define KERNEL_CALLS(X)                                                                                             \
  X(tmac_error_text) X(tmac_find) X(tmac_set_threads) X(tmac_target) X(tmac_packed_size) X(tmac_pack_gguf)          \
  X(tmac_unpack_gguf) X(tmac_bind) X(tmac_group_workspace_size) X(tmac_group_start) X(tmac_group_steps)             \
  X(tmac_group_task) X(tmac_pool_create) X(tmac_pool_destroy) X(tmac_find_attention) X(tmac_attend)              \
  X(tmac_attention_workspace_size) X(tmac_attention_start) X(tmac_attention_steps) X(tmac_attention_task)        \
  X(tmac_true_format) X(tmac_pack_narrowed) X(tmac_unpack_narrowed) X(tmac_matrix_threads)                     \
  X(tmac_set_matrix_threads)

typedef struct kernels {
#define X(name) __typeof__(name) *name;
  KERNEL_CALLS(X)
#undef X
} kernels;

bool has_kernels(const tensor *w); /* whether there are, or can be, kernels for the tensor. It builds nothing. */
/* For the tensor in `format`, which is its type's name or its true format. NULL if they failed to build. */
const kernels *kernels_for(const tensor *w, const char *format, const load *model);
/* Likewise. The cache is named as in 128/128:F16/F16. */
const kernels *kernels_for_attention(const char *cache, const tensor *keys, const tensor *values);
bool add_kernels_folder(line *path); /* one in the cache that only these kernels have. False if there is no cache. */
