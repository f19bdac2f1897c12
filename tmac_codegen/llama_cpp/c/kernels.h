/* The calls of tmac.h, from wherever the kernels are. exported.h and on_demand.h each supply the functions below. */
#pragma once
#include "ggml.h"
#include "tmac.h"

#define KERNEL_CALLS(X)                                                                                             \
  X(tmac_error_text) X(tmac_find) X(tmac_set_threads) X(tmac_target) X(tmac_packed_size) X(tmac_pack_gguf)          \
  X(tmac_unpack_gguf) X(tmac_bind) X(tmac_group_workspace_size) X(tmac_group_start) X(tmac_group_steps)             \
  X(tmac_group_task) X(tmac_pool_create) X(tmac_pool_destroy)

typedef struct {
#define X(name) __typeof__(name) *name;
  KERNEL_CALLS(X)
#undef X
} kernels;

/* Whether there are, or can be, kernels for the tensor. It builds nothing. */
static bool has_kernels(const tensor *w);

/* The kernels for a tensor that `has_kernels`, or NULL if they failed to build. */
static const kernels *kernels_for(const tensor *w);

/* One matrix of the tensor, already packed in a mapped file, or NULL. `blocks` are its bytes in the model. */
static const void *stored_matrix(const tensor *w, const char *blocks, size_t packed_size);
