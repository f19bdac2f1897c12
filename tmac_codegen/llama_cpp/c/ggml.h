/* The ggml that the program has loaded. The plug-in is built without its headers and links to none of its libraries,
 * so one binary serves every version. These are the public types and calls that it relies on. */
#pragma once
#include "system.h"

enum { TYPE_F32 = 0, TYPE_I32 = 26, MOST_TYPES = 256, SOURCES = 10, USED_FOR_WEIGHTS = 1 };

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
  void *extra;
  char padding[8];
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
  X(const char *, type_name, int)                                                            \
  X(const char *, op_name, int)                                                              \
  X(size_t, nbytes, const tensor *)                                                          \
  X(size_t, row_size, int, int64_t)                                                          \
  X(int64_t, nrows, const tensor *)                                                          \
  X(bool, is_contiguous, const tensor *)                                                     \
  X(bool, is_quantized, int)                                                                 \
  X(const char *, get_name, const tensor *)                                                  \
  X(tensor *, new_tensor_2d, void *, int, int64_t, int64_t)                                  \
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
  X(int, backend_buffer_init_tensor, void *, tensor *)                                       \
  X(void, backend_buffer_clear, void *, uint8_t)                                             \
  X(void, backend_buffer_free, void *)                                                       \
  X(void, backend_tensor_set, tensor *, const void *, size_t, size_t)                        \
  X(void, backend_tensor_get, const tensor *, void *, size_t, size_t)                        \
  X(void, backend_tensor_memset, tensor *, uint8_t, size_t, size_t)                          \
  X(const char *, backend_reg_name, void *)                                                  \
  X(size_t, backend_reg_dev_count, void *)                                                   \
  X(void *, backend_reg_dev_get, void *, size_t)                                             \
  X(void *, backend_reg_get_proc_address, void *, const char *)                              \
  X(const char *, backend_dev_name, void *)                                                  \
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

/* A std::vector of buffer types, as every C++ library lays one out. */
typedef struct {
  void **begin, **end, **capacity;
} buffer_types;

static struct {
#define X(result, name, ...) result (*name)(__VA_ARGS__);
  GGML_CALLS(X)
#undef X
  void (*barrier)(void *);           /* or NULL: see unexported.h */
  size_t (*backend_dev_count)(void); /* these two are NULL where the registry is built into the program */
  void *(*backend_dev_get)(size_t);
  void *library, *cpu, *device;
} ggml;

/* From the registration of the CPU backend. Returns the name of a function that this ggml lacks, or NULL. */
static const char *link_to_ggml(void *cpu) {
  ggml.cpu = cpu, ggml.library = library_at(cpu);
#define X(result, name, ...) \
  if (!(*(void **)&ggml.name = function_in(ggml.library, "ggml_" #name))) return "ggml_" #name;
  GGML_CALLS(X)
#undef X
  *(void **)&ggml.barrier = function_in(ggml.library, "ggml_barrier");
  *(void **)&ggml.backend_dev_count = function_anywhere("ggml_backend_dev_count");
  *(void **)&ggml.backend_dev_get = function_anywhere("ggml_backend_dev_get");
  ggml.device = ggml.backend_reg_dev_get(cpu, 0);
  return NULL;
}

static size_t device_count(void) {
  return ggml.backend_dev_count && ggml.backend_dev_get ? ggml.backend_dev_count() : 0;
}
static bool is_op(const tensor *op, const char *name) { return !strcmp(ggml.op_name(op->op), name); }
static bool is_product(const tensor *op) { return is_op(op, "MUL_MAT") || is_op(op, "MUL_MAT_ID"); }
static bool is_matrix(const tensor *t) { return t->ne[2] == 1 && t->ne[3] == 1; }
static int64_t matrices_in(const tensor *t) { return t->ne[2] * t->ne[3]; }
static const tensor *whole(const tensor *t) { return t->view_src ? t->view_src : t; }

/* As GGUF spells it: Q4_K. */
typedef struct {
  char text[16];
} type_name;

static type_name name_of(int type) {
  type_name name = {{0}};
  const char *lower = ggml.type_name(type);
  for (size_t i = 0; i + 1 < sizeof name.text && lower[i]; i++)
    name.text[i] = lower[i] >= 'a' && lower[i] <= 'z' ? (char)(lower[i] - 'a' + 'A') : lower[i];
  return name;
}

/* Runs one operation on the calling thread. */
static bool compute(void *context, tensor *op, void *threadpool) {
  void *graph = ggml.new_graph_custom(context, 16, false), *backend = ggml.backend_dev_init(ggml.device, NULL);
  ggml.build_forward_expand(graph, op);
  ggml.backend_cpu_set_n_threads(backend, 1);
  ggml.backend_cpu_set_threadpool(backend, threadpool);
  const bool done = ggml.backend_graph_compute(backend, graph) == 0;
  ggml.backend_free(backend);
  return done;
}
