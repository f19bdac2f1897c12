/* The ggml that the program has loaded. The plug-in is built without its headers and links to none of its libraries,
 * so one binary serves every version. These are the public types and calls that it relies on. */
#pragma once
#include "messages.h"

enum { TYPE_F32 = 0, TYPE_F16 = 1, TYPE_I32 = 26, MOST_TYPES = 256, SOURCES = 10, USED_FOR_WEIGHTS = 1 };

typedef struct tensor {
  int type;
  void *buffer;
  int64_t ne[4];
  size_t nb[4];
  int op;
  int32_t op_params[16], flags;
  struct tensor *src[SOURCES], *view_src;
  size_t view_offs;
  void *data;
  char name[64];
  void *extra;             /* we leave it NULL, or ggml would keep a raw tensor off its tiled path */
  struct weights *weights; /* ggml's padding, which starts as zeros. Set for a tensor in our buffer. */
} tensor;

typedef struct {
  size_t size;
  void *memory;
  bool no_alloc;
} context_settings;

/* The result, the name after `ggml_`, and the parameters. */
#define GGML_CALLS(X)                                                                        \
  X(void *, init, context_settings)                                                          \
  X(void, free, void *)                                                                      \
  X(int64_t, time_us, void)                                                                  \
  X(const char *, type_name, int)                                                            \
  X(const char *, op_name, int)                                                              \
  X(size_t, nbytes, const tensor *)                                                          \
  X(size_t, type_size, int)                                                                  \
  X(int64_t, nrows, const tensor *)                                                          \
  X(bool, is_contiguous, const tensor *)                                                     \
  X(bool, is_quantized, int)                                                                 \
  X(const char *, get_name, const tensor *)                                                  \
  X(tensor *, new_tensor_2d, void *, int, int64_t, int64_t)                                  \
  X(tensor *, new_tensor_3d, void *, int, int64_t, int64_t, int64_t)                         \
  X(tensor *, view_2d, void *, tensor *, int64_t, int64_t, size_t, size_t)                   \
  X(tensor *, mul_mat, void *, tensor *, tensor *)                                           \
  X(tensor *, get_rows, void *, tensor *, tensor *)                                          \
  X(void *, new_graph_custom, void *, size_t, bool)                                          \
  X(void, build_forward_expand, void *, tensor *)                                            \
  X(size_t, quantize_chunk, int, const float *, void *, int64_t, int64_t, int64_t, const float *) \
  X(const char *, backend_buft_name, void *)                                                 \
  X(void *, backend_buft_alloc_buffer, void *, size_t)                                       \
  X(size_t, backend_buft_get_alignment, void *)                                              \
  X(size_t, backend_buft_get_alloc_size, void *, const tensor *)                             \
  X(void *, backend_buft_get_device, void *)                                                 \
  X(void *, backend_cpu_buffer_type, void)                                                   \
  X(void *, backend_cpu_buffer_from_ptr, void *, size_t)                                     \
  X(void *, backend_alloc_ctx_tensors_from_buft, void *, void *)                             \
  X(void *, backend_buffer_get_type, void *)                                                 \
  X(void *, backend_buffer_get_base, void *)                                                 \
  X(size_t, backend_buffer_get_size, void *)                                                 \
  X(int, backend_buffer_get_usage, void *)                                                   \
  X(void, backend_buffer_set_usage, void *, int)                                             \
  X(int, backend_buffer_init_tensor, void *, tensor *)                                       \
  X(void, backend_buffer_clear, void *, uint8_t)                                             \
  X(void, backend_buffer_free, void *)                                                       \
  X(void, backend_tensor_set, tensor *, const void *, size_t, size_t)                        \
  X(void, backend_tensor_get, const tensor *, void *, size_t, size_t)                        \
  X(void, backend_tensor_memset, tensor *, uint8_t, size_t, size_t)                          \
  X(const char *, backend_reg_name, void *)                                                  \
  X(void *, backend_reg_dev_get, void *, size_t)                                             \
  X(void *, backend_reg_get_proc_address, void *, const char *)                              \
  X(const char *, backend_dev_name, void *)                                                  \
  X(const char *, backend_dev_description, void *)                                           \
  X(void *, backend_dev_init, void *, const char *)                                          \
  X(void *, backend_dev_host_buffer_type, void *)                                            \
  X(bool, backend_dev_supports_op, void *, const tensor *)                                   \
  X(bool, backend_dev_offload_op, void *, const tensor *)                                    \
  X(int, backend_graph_compute, void *, void *)                                              \
  X(void, backend_free, void *)                                                              \
  X(void, backend_cpu_set_n_threads, void *, int)                                            \
  X(void, backend_cpu_set_threadpool, void *, void *)                                        \
  X(void, threadpool_params_init, void *, int)                                               \
  X(void *, threadpool_new, void *)                                                          \
  X(void, threadpool_free, void *)

/* Set once, as the plug-in joins. */
extern struct ggml {
#define X(result, name, ...) result (*name)(__VA_ARGS__);
  GGML_CALLS(X)
#undef X
  void (*barrier)(void *);           /* NULL in a DLL from MSVC or clang-cl */
  size_t (*backend_dev_count)(void); /* these two are NULL in a program that doesn't use ggml's registry */
  void *(*backend_dev_get)(size_t);
  /* Each of these is NULL in a ggml from before it. */
  tensor *(*flash_attn_ext)(void *, tensor *, tensor *, tensor *, tensor *, float, float, float);
  tensor *(*flash_attn_ext_rows)(void *, tensor *, tensor *, tensor *, tensor *, tensor *, float, float, float);
  void (*flash_attn_ext_add_sinks)(tensor *, tensor *);
  void *library, *cpu, *device; /* the CPU backend's library, registration and device */
} ggml;

/* What ggml gives each thread that computes an operation. */
typedef struct {
  int thread, threads;
  size_t scratch_size;
  void *scratch, *threadpool;
} worker;

typedef struct {
  char text[16];
} type_name;

const char *link_to_ggml(void *cpu); /* returns the name of a function that this ggml lacks, or NULL */
type_name name_of(int type);         /* as GGUF spells it: Q4_K */
bool compute(void *context, tensor *op, void *threadpool); /* runs one operation on the calling thread */
void wait_for_all(tensor *op, const worker *me);           /* a barrier among the threads that compute `op` */
void fill_with_noise(float *values, int64_t count, uint32_t *state); /* from -2 to 2 */

static inline size_t device_count(void) { return ggml.backend_dev_count ? ggml.backend_dev_count() : 0; }
static inline bool is_op(const tensor *op, const char *name) { return !strcmp(ggml.op_name(op->op), name); }
static inline bool is_matrix(const tensor *t) { return t->ne[2] == 1 && t->ne[3] == 1; }
static inline int64_t matrices_in(const tensor *t) { return t->ne[2] * t->ne[3]; }
static inline const tensor *whole(const tensor *t) { return t->view_src ? t->view_src : t; }
