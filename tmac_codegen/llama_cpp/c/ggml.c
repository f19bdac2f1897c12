#include "ggml.h"

enum { SPINS = 4000 };

struct ggml ggml;

const char *link_to_ggml(void *cpu) {
  ggml.cpu = cpu;
  ggml.library = library_at(cpu);
#define X(result, name, ...) \
  if (!(*(void **)&ggml.name = function_in(ggml.library, "ggml_" #name))) return "ggml_" #name;
  GGML_CALLS(X)
#undef X
  *(void **)&ggml.barrier = function_in(ggml.library, "ggml_barrier");
  *(void **)&ggml.flash_attn_ext = function_in(ggml.library, "ggml_flash_attn_ext");
  *(void **)&ggml.flash_attn_ext_rows = function_in(ggml.library, "ggml_flash_attn_ext_rows");
  *(void **)&ggml.flash_attn_ext_add_sinks = function_in(ggml.library, "ggml_flash_attn_ext_add_sinks");
  *(void **)&ggml.backend_dev_count = function_anywhere("ggml_backend_dev_count");
  *(void **)&ggml.backend_dev_get = function_anywhere("ggml_backend_dev_get");
  ggml.device = ggml.backend_reg_dev_get(cpu, 0);
  return NULL;
}

type_name name_of(int type) {
  type_name name = {{0}};
  const char *lower = ggml.type_name(type);
  for (size_t i = 0; i + 1 < sizeof name.text && lower[i]; i++)
    name.text[i] = lower[i] >= 'a' && lower[i] <= 'z' ? (char)(lower[i] - 'a' + 'A') : lower[i];
  return name;
}

bool compute(void *context, tensor *op, void *threadpool) {
  void *graph = ggml.new_graph_custom(context, 16, false), *backend = ggml.backend_dev_init(ggml.device, NULL);
  ggml.build_forward_expand(graph, op);
  ggml.backend_cpu_set_n_threads(backend, 1);
  ggml.backend_cpu_set_threadpool(backend, threadpool);
  const bool done = ggml.backend_graph_compute(backend, graph) == 0;
  ggml.backend_free(backend);
  return done;
}

void fill_with_noise(float *values, int64_t count, uint32_t *state) {
  for (int64_t i = 0; i < count; i++) {
    *state = *state * 1664525 + 1013904223;
    values[i] = (float)(*state >> 8) * 0x1p-22f - 2;
  }
}

/* Without ggml's barrier, the threads are counted in the result's padding. */
void wait_for_all(tensor *op, const worker *me) {
  if (ggml.barrier) return ggml.barrier(me->threadpool);
  atomic_int *arrived = (atomic_int *)&op->weights, *round = arrived + 1;
  const int this_round = *round;
  if (++*arrived == me->threads) {
    *arrived = 0;
    ++*round;
  }
  for (int64_t spins = 0; *round == this_round; spins++)
    if (spins > SPINS) give_way();
}
