// Writes floats to stdout, for comparing a run with the plug-in against one without.
//   logits MODEL mmap|none THREADS [LORA]    a prompt's last token, and three more tokens
//   products THREADS                         every kind of product that the first extra buffer type takes
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <random>
#include <vector>

#include "ggml-alloc.h"
#include "ggml-cpu.h"
#include "llama.h"

static int logits(char **arguments) {
  llama_model_params loading = llama_model_default_params();
  loading.load_mode = strcmp(arguments[1], "mmap") ? LLAMA_LOAD_MODE_NONE : LLAMA_LOAD_MODE_MMAP;
  llama_model *model = llama_model_load_from_file(arguments[0], loading);
  llama_context_params settings = llama_context_default_params();
  settings.n_threads = settings.n_threads_batch = atoi(arguments[2]);
  llama_context *context = llama_init_from_model(model, settings);
  float scale = 1;
  llama_adapter_lora *adapter = arguments[3] ? llama_adapter_lora_init(model, arguments[3]) : nullptr;
  if (arguments[3] && (!adapter || llama_set_adapters_lora(context, &adapter, 1, &scale))) return 1;
  std::vector<llama_token> tokens(80);
  for (int i = 0; i < 80; i++) tokens[i] = i * 37 % 200;
  for (int first = 0, count = 77; first < 80; first += count, count = 1) {
    if (llama_decode(context, llama_batch_get_one(&tokens[first], count))) return 1;
    fwrite(llama_get_logits_ith(context, -1), sizeof(float), llama_vocab_n_tokens(llama_model_get_vocab(model)), stdout);
  }
  llama_free(context), llama_model_free(model);
  return 0;
}

static int products(int threads, bool ours) {
  constexpr int INPUTS = 256, OUTPUTS = 96, STACK = 3, TOKENS = 70;
  ggml_backend_reg_t cpu = ggml_backend_reg_by_name("CPU");
  auto listed = (ggml_backend_dev_get_extra_bufts_t)ggml_backend_reg_get_proc_address(cpu, "ggml_backend_dev_get_extra_bufts");
  ggml_context *fixed = ggml_init({1 << 20, nullptr, true}), *c = ggml_init({1 << 26, nullptr, false});
  ggml_tensor *stack = ggml_new_tensor_3d(fixed, GGML_TYPE_Q4_0, INPUTS, OUTPUTS, STACK);
  ggml_tensor *matrix = ggml_new_tensor_2d(fixed, GGML_TYPE_Q4_0, INPUTS, OUTPUTS);
  ggml_tensor *spoilt = ggml_dup_tensor(fixed, matrix), *narrow = ggml_new_tensor_2d(fixed, GGML_TYPE_Q4_0, INPUTS, 5);
  ggml_backend_alloc_ctx_tensors_from_buft(fixed, ours ? listed(ggml_backend_reg_dev_get(cpu, 0))[0] : ggml_backend_cpu_buffer_type());
  std::mt19937 random;
  ggml_tensor *x = ggml_new_tensor_3d(c, GGML_TYPE_F32, INPUTS, 2 * STACK, TOKENS), *ids = ggml_new_tensor_2d(c, GGML_TYPE_I32, 2 * STACK, TOKENS);
  for (int i = 0; i < ggml_nelements(x); i++) ((float *)x->data)[i] = std::normal_distribution<float>()(random);
  for (int i = 0; i < ggml_nelements(ids); i++) ((int *)ids->data)[i] = int(random() % (STACK + 1)) - 1;
  for (ggml_tensor *w : {stack, matrix, spoilt, narrow}) {
    std::vector<char> blocks(ggml_nbytes(w));
    ggml_quantize_chunk(w->type, (float *)x->data + 999, blocks.data(), 0, ggml_nrows(w), INPUTS, nullptr);
    if (w == spoilt) blocks[1] = 0x7e;  // a scale that is NaN
    ggml_backend_tensor_set(w, blocks.data(), 0, blocks.size());
  }
  ggml_tensor *turned = ggml_permute(c, x, 0, 2, 1, 3), *one = ggml_view_3d(c, x, INPUTS, 1, TOKENS, x->nb[1], x->nb[2], 0);
  ggml_tensor *third = ggml_view_2d(c, matrix, INPUTS, 32, matrix->nb[1], 32 * matrix->nb[1]);
  for (ggml_tensor *y : {ggml_mul_mat(c, matrix, x), ggml_mul_mat(c, matrix, turned), ggml_mul_mat(c, stack, turned),
                         ggml_mul_mat(c, narrow, x), ggml_mul_mat(c, narrow, turned), ggml_mul_mat(c, spoilt, x), ggml_mul_mat(c, third, x),
                         ggml_mul_mat(c, ggml_reshape_3d(c, matrix, INPUTS, 32, 3), turned),
                         ggml_mul_mat(c, matrix, ggml_view_2d(c, x, INPUTS, TOKENS, x->nb[2], 0)),
                         ggml_mul_mat_id(c, stack, x, ids), ggml_mul_mat_id(c, stack, one, ids)}) {
    ggml_cgraph *graph = ggml_new_graph(c);
    ggml_build_forward_expand(graph, y);
    ggml_graph_compute_with_ctx(c, graph, threads);
    fwrite(y->data, 1, ggml_nbytes(y), stdout);
  }
  return 0;
}

int main(int, char **arguments) {
  ggml_backend_load_all();
  return strcmp(arguments[1], "logits") ? products(atoi(arguments[2]), ggml_backend_reg_by_name("tmac")) : logits(arguments + 2);
}
