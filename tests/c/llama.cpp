// Writes floats to stdout, for comparing a run with the plug-in against one without.
//   logits MODEL THREADS [OPTION...]    a prompt's last token, and three more tokens
//       mmap, mlock, no-repack, no-host, lora=FILE, save=FILE    as llama.cpp has them
//       no-flash     turns flash attention off
//       keys=N, values=N   the cache's types, by ggml's numbers
//       fit          first loads the model with no memory, as `--fit` does
//       after=FILE   first loads that model, and doesn't use it
//       room=MB      limits the process's own memory to that much more than it has
//       addresses=MB likewise its addresses
//   products THREADS                    every kind of operation on weights in the first extra buffer type
//   experts THREADS                     a token and two prompts through 8 of 128 experts each, likewise
//   loads MODEL MODEL                   no floats: two threads each load and free one, 50 times
//   nameless                            a product with weights that are loaded as whisper.cpp's are
//   projector MODEL                     logits, and then a product with weights that are loaded as a projector's are
// After logits, the process's status goes to stderr.
#ifdef _WIN32
#include <fcntl.h>
#include <io.h>
#else
#include <sys/resource.h>
#endif

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <iostream>
#include <map>
#include <random>
#include <thread>
#include <vector>

#include "ggml-alloc.h"
#include "llama.h"

#ifdef _WIN32
#define limit(resource, key, more_megabytes) abort()
#else
static void limit(int resource, const std::string &key, const std::string &more_megabytes) {
  std::ifstream status("/proc/self/status");
  std::string word;
  while (status >> word && word != key) continue;
  rlim_t kilobytes;
  status >> kilobytes;
  const rlimit both = {kilobytes * 1024 + std::stoul(more_megabytes) * 1000000, RLIM_INFINITY};
  setrlimit(resource, &both);
}
#endif

static llama_model_params loading_with(bool mmap, bool mlock) {
  llama_model_params loading = llama_model_default_params();
#ifdef HAS_LOAD_MODE
  loading.load_mode = mmap ? (mlock ? LLAMA_LOAD_MODE_MMAP_MLOCK : LLAMA_LOAD_MODE_MMAP) : (mlock ? LLAMA_LOAD_MODE_MLOCK : LLAMA_LOAD_MODE_NONE);
#else
  loading.use_mmap = mmap, loading.use_mlock = mlock;
#endif
  return loading;
}

static int logits(const char *path, int threads, std::map<std::string, std::string> options) {
  llama_context_params settings = llama_context_default_params();
  settings.n_threads = settings.n_threads_batch = threads, settings.n_ctx = 256, settings.n_batch = 80;
  if (options.count("no-flash")) settings.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
  if (options.count("keys")) settings.type_k = ggml_type(std::stoi(options["keys"]));
  if (options.count("values")) settings.type_v = ggml_type(std::stoi(options["values"]));
  for (int pass = 0; options.count("fit") && pass < 2; pass++) {
    llama_model_params simulated = loading_with(false, false);
    simulated.no_alloc = true;
    llama_model *model = llama_model_load_from_file(path, simulated);
    llama_free(llama_init_from_model(model, settings)), llama_model_free(model);
  }
  if (options.count("after") && !llama_model_load_from_file(options["after"].c_str(), loading_with(true, false))) return 1;
  if (options.count("room")) limit(RLIMIT_DATA, "VmData:", options["room"]);
  if (options.count("addresses")) limit(RLIMIT_AS, "VmSize:", options["addresses"]);
  llama_model_params loading = loading_with(options.count("mmap"), options.count("mlock"));
  loading.use_extra_bufts = !options.count("no-repack"), loading.no_host = options.count("no-host"), loading.n_gpu_layers = 0;
  llama_model *model = llama_model_load_from_file(path, loading);
  llama_context *context = model ? llama_init_from_model(model, settings) : nullptr;
  if (!context) return 1;
  float scale = 1;
  llama_adapter_lora *adapter = options.count("lora") ? llama_adapter_lora_init(model, options["lora"].c_str()) : nullptr;
  if (options.count("lora") && (!adapter || llama_set_adapters_lora(context, &adapter, 1, &scale))) return 1;
  std::vector<llama_token> tokens(80);
  for (int i = 0; i < 80; i++) tokens[i] = i * 37 % 200;
  for (int first = 0, count = 77; first < 80; first += count, count = 1) {
    if (llama_decode(context, llama_batch_get_one(&tokens[first], count))) return 1;
    fwrite(llama_get_logits_ith(context, -1), sizeof(float), llama_vocab_n_tokens(llama_model_get_vocab(model)), stdout);
  }
  if (options.count("save")) llama_model_save_to_file(model, options["save"].c_str());
  std::cerr << std::ifstream("/proc/self/status").rdbuf();
  llama_free(context), llama_model_free(model);
  return 0;
}

// Stock's extra types can't do all of this, so there the weights are in a plain buffer.
static ggml_backend_buffer_type_t our_buffer_type(ggml_backend_dev_t cpu) {
  auto listed = (ggml_backend_dev_get_extra_bufts_t)ggml_backend_reg_get_proc_address(ggml_backend_dev_backend_reg(cpu), "ggml_backend_dev_get_extra_bufts");
  ggml_backend_buffer_type_t first = listed(cpu)[0];
  return first && !strcmp(ggml_backend_buft_name(first), "CPU_tmac") ? first : ggml_backend_cpu_buffer_type();
}

static ggml_backend_t backend_on(ggml_backend_dev_t cpu, int threads) {
  ggml_backend_t backend = ggml_backend_dev_init(cpu, nullptr);
  ((ggml_backend_set_n_threads_t)ggml_backend_reg_get_proc_address(ggml_backend_dev_backend_reg(cpu), "ggml_backend_set_n_threads"))(backend, threads);
  return backend;
}

static bool write_result(ggml_backend_t backend, ggml_context *c, ggml_tensor *y) {
  ggml_cgraph *graph = ggml_new_graph(c);
  ggml_build_forward_expand(graph, y);
  return !ggml_backend_graph_compute(backend, graph) && fwrite(y->data, ggml_nbytes(y), 1, stdout);
}

static int experts(int threads) {
  constexpr int INPUTS = 512, OUTPUTS = 200, EXPERTS = 128, USED = 8;
  ggml_backend_dev_t cpu = ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU);
  ggml_backend_t backend = backend_on(cpu, threads);
  ggml_context *fixed = ggml_init({1 << 20, nullptr, true}), *c = ggml_init({1 << 26, nullptr, false});
  ggml_tensor *stack = ggml_new_tensor_3d(fixed, GGML_TYPE_Q4_0, INPUTS, OUTPUTS, EXPERTS);
  ggml_backend_alloc_ctx_tensors_from_buft(fixed, our_buffer_type(cpu));
  std::mt19937 random;
  std::normal_distribution<float> normal;
  std::vector<uint8_t> blocks(ggml_nbytes(stack));
  for (size_t i = 0; i < blocks.size(); i++) blocks[i] = i % 18 == 1 ? 0x30 : random();  // scales are near 1/8
  ggml_backend_tensor_set(stack, blocks.data(), 0, blocks.size());
  for (int tokens : {1, 9, 512})
    for (int inputs : {1, USED}) {  // as for the up matrices, and for the down ones
      ggml_tensor *x = ggml_new_tensor_3d(c, GGML_TYPE_F32, INPUTS, inputs, tokens), *ids = ggml_new_tensor_2d(c, GGML_TYPE_I32, USED, tokens);
      for (int i = 0; i < ggml_nelements(x); i++) ((float *)x->data)[i] = normal(random);
      // The prompt with one input has an expert that every token chooses, and the other's experts are even.
      for (int i = 0; i < ggml_nelements(ids); i++) ((int *)ids->data)[i] = inputs == 1 && i % USED == 3 ? 3 : random() % (EXPERTS / USED) * USED + i % USED;
      if (!write_result(backend, c, ggml_mul_mat_id(c, stack, x, ids))) return 1;
    }
  return 0;
}

static int products(int threads) {
  const int NO_EXPERT = atoi(ggml_version()) >= 1;  // before that, -1 aborts
  constexpr int INPUTS = 256, OUTPUTS = 96, STACK = 3, TOKENS = 70;
  ggml_backend_dev_t cpu = ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU);
  ggml_backend_t backend = backend_on(cpu, threads);
  ggml_context *fixed = ggml_init({1 << 20, nullptr, true}), *c = ggml_init({1 << 26, nullptr, false});
  ggml_tensor *stack = ggml_new_tensor_3d(fixed, GGML_TYPE_Q4_0, INPUTS, OUTPUTS, STACK);
  ggml_tensor *matrix = ggml_new_tensor_2d(fixed, GGML_TYPE_Q4_0, INPUTS, OUTPUTS), *edited = ggml_dup_tensor(fixed, matrix);
  ggml_tensor *spoilt = ggml_dup_tensor(fixed, matrix), *narrow = ggml_new_tensor_2d(fixed, GGML_TYPE_Q4_0, INPUTS, 5);
  ggml_backend_alloc_ctx_tensors_from_buft(fixed, our_buffer_type(cpu));
  std::mt19937 random;
  ggml_tensor *x = ggml_new_tensor_3d(c, GGML_TYPE_F32, INPUTS, 2 * STACK, TOKENS), *ids = ggml_new_tensor_2d(c, GGML_TYPE_I32, 2 * STACK, TOKENS);
  ggml_tensor *rows = ggml_new_tensor_2d(c, GGML_TYPE_I32, 7, STACK);
  for (int i = 0; i < ggml_nelements(x); i++) ((float *)x->data)[i] = std::normal_distribution<float>()(random);
  for (int i = 0; i < ggml_nelements(ids); i++) ((int *)ids->data)[i] = int(random() % (STACK + NO_EXPERT)) - NO_EXPERT;
  for (int i = 0; i < ggml_nelements(rows); i++) ((int *)rows->data)[i] = int(random() % OUTPUTS);
  for (ggml_tensor *w : {stack, matrix, edited, spoilt, narrow}) {
    std::vector<char> blocks(ggml_nbytes(w)), back(blocks.size() - 30);
    ggml_quantize_chunk(w->type, (float *)x->data + 999, blocks.data(), 0, ggml_nrows(w), INPUTS, nullptr);
    if (w == spoilt) blocks[1] = 0x7e;  // a scale that is NaN
    ggml_backend_tensor_set(w, blocks.data(), 0, blocks.size());
    ggml_backend_tensor_get(w, back.data(), 13, back.size());
    if (memcmp(back.data(), &blocks[13], back.size())) return 1;
    if (w == edited) ggml_backend_tensor_set(w, blocks.data(), 5 * w->nb[1], w->nb[1]), ggml_backend_tensor_memset(w, 0, 0, w->nb[1]);
  }
  if (spoilt->extra || edited->extra) return 1;  // which would keep these raw tensors off ggml's tiled path
  ggml_tensor *turned = ggml_permute(c, x, 0, 2, 1, 3), *one = ggml_view_3d(c, x, INPUTS, 1, TOKENS, x->nb[1], x->nb[2], 0);
  ggml_tensor *third = ggml_view_2d(c, matrix, INPUTS, 32, matrix->nb[1], 32 * matrix->nb[1]);
  ggml_tensor *odd = ggml_view_2d(c, matrix, INPUTS, 7, matrix->nb[1], 3 * matrix->nb[1]);
  for (ggml_tensor *y : {ggml_mul_mat(c, matrix, x), ggml_mul_mat(c, matrix, turned), ggml_mul_mat(c, stack, turned),
                         ggml_mul_mat(c, narrow, x), ggml_mul_mat(c, narrow, turned), ggml_mul_mat(c, spoilt, x), ggml_mul_mat(c, third, x),
                         ggml_mul_mat(c, ggml_reshape_3d(c, matrix, INPUTS, 32, 3), turned),
                         ggml_mul_mat(c, matrix, ggml_view_2d(c, x, INPUTS, TOKENS, x->nb[2], 0)),
                         ggml_mul_mat_id(c, stack, x, ids), ggml_mul_mat_id(c, stack, one, ids), ggml_mul_mat(c, edited, x),
                         ggml_get_rows(c, stack, rows), ggml_get_rows(c, matrix, ggml_view_1d(c, rows, 21, 0)),
                         // We have no kernel for these two, and the product after them is on the packed weights again.
                         ggml_mul_mat(c, odd, x), ggml_cast(c, stack, GGML_TYPE_F32), ggml_mul_mat(c, matrix, x)})
    if (!write_result(backend, c, y)) return 1;
  return 0;
}

static int loads(const char *first, const char *second) {
  llama_log_set([](ggml_log_level, const char *, void *) {}, nullptr);
  llama_backend_init();
  auto repeat = [](const char *path) {
    for (int i = 0; i < 50; i++) llama_model_free(llama_model_load_from_file(path, llama_model_default_params()));
  };
  std::thread other(repeat, first);
  repeat(second);
  other.join();
  return 0;
}

// Fills a context's tensors with zeros, and multiplies by the first.
static bool load_and_multiply(ggml_backend_dev_t cpu, ggml_context *fixed, ggml_backend_buffer_type_t type) {
  ggml_backend_buffer_t buffer = ggml_backend_alloc_ctx_tensors_from_buft(fixed, type);
  for (ggml_tensor *w = ggml_get_first_tensor(fixed); w; w = ggml_get_next_tensor(fixed, w))
    ggml_backend_tensor_set(w, std::vector<char>(ggml_nbytes(w)).data(), 0, ggml_nbytes(w));
  ggml_backend_buffer_set_usage(buffer, GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
  ggml_context *c = ggml_init({1 << 22, nullptr, false});
  ggml_tensor *w = ggml_get_first_tensor(fixed), *x = ggml_new_tensor_1d(c, GGML_TYPE_F32, w->ne[0]);
  memset(x->data, 0, ggml_nbytes(x));
  return write_result(backend_on(cpu, 1), c, ggml_mul_mat(c, w, x));
}

// An embedding of 288 rows and two matrices of 256 in Q4_0, and one matrix of 75 rows in F16. The embedding is the
// output matrix too, though it is offered only for its rows.
static int nameless() {
  ggml_backend_dev_t cpu = ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU);
  ggml_backend_buffer_type_t ours = our_buffer_type(cpu);
  ggml_context *taken = ggml_init({1 << 20, nullptr, true}), *c = ggml_init({1 << 20, nullptr, true});
  for (int rows : {288, 75, 256, 256}) {
    ggml_tensor *w = ggml_new_tensor_2d(c, rows == 75 ? GGML_TYPE_F16 : GGML_TYPE_Q4_0, 256, rows);
    ggml_tensor *op = rows == 288 ? ggml_get_rows(c, w, ggml_new_tensor_1d(c, GGML_TYPE_I32, 8))
                                  : ggml_mul_mat(c, w, ggml_new_tensor_2d(c, GGML_TYPE_F32, 256, 1500));
    w->buffer = ggml_backend_buft_alloc_buffer(ours, 0);
    if (ggml_backend_dev_supports_op(cpu, op)) ggml_dup_tensor(taken, w);
    ggml_backend_buffer_free(w->buffer);
  }
  return !load_and_multiply(cpu, taken, ours);
}

static int projector(const char *model) {
  ggml_context *fixed = ggml_init({1 << 20, nullptr, true});
  ggml_set_name(ggml_new_tensor_2d(fixed, GGML_TYPE_F16, 1024, 1024), "v.blk.0.attn_q.weight");
  ggml_backend_dev_t cpu = ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU);
  return logits(model, 1, {}) || !load_and_multiply(cpu, fixed, ggml_backend_cpu_buffer_type());
}

int main(int count, char **arguments) {
#ifdef _WIN32
  _setmode(_fileno(stdout), _O_BINARY);
#endif
  ggml_backend_load_all_from_path(BACKENDS);
  if (!strcmp(arguments[1], "products")) return products(atoi(arguments[2]));
  if (!strcmp(arguments[1], "experts")) return experts(atoi(arguments[2]));
  if (!strcmp(arguments[1], "loads")) return loads(arguments[2], arguments[3]);
  if (!strcmp(arguments[1], "nameless")) return nameless();
  if (!strcmp(arguments[1], "projector")) return projector(arguments[2]);
  std::map<std::string, std::string> options;
  for (const std::string option : std::vector<char *>(arguments + 4, arguments + count))
    options[option.substr(0, option.find('='))] = option.substr(option.find('=') + 1);
  return logits(arguments[2], atoi(arguments[3]), options);
}
