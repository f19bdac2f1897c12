/* Learns ggml's private layouts, which no version number covers, from the library itself.
 *
 * Each is a table of functions. Fill one with numbered stubs, make the public call, and see which stub runs and with
 * what. A stub follows no pointer, so this needs no child process to crash in. */
#include "host.h"

enum { ODD_SIZE = 123456 };

struct slots slot;

static struct {
  int count, slots[4];
  uintptr_t arguments[5], result; /* the last call's, and what a stub returns */
} heard;

static uintptr_t hear(int number, uintptr_t a, uintptr_t b, uintptr_t c, uintptr_t d, uintptr_t e) {
  heard.slots[heard.count++ % COUNT(heard.slots)] = number;
  memcpy(heard.arguments, (uintptr_t[]){a, b, c, d, e}, sizeof heard.arguments);
  return heard.result;
}

#define NUMBERS(X)                                              \
  X(0) X(1) X(2) X(3) X(4) X(5) X(6) X(7) X(8) X(9) X(10) X(11) \
  X(12) X(13) X(14) X(15) X(16) X(17) X(18) X(19) X(20) X(21) X(22) X(23)
#define X(n)                                                                                   \
  static uintptr_t stub_##n(uintptr_t a, uintptr_t b, uintptr_t c, uintptr_t d, uintptr_t e) { \
    return hear(n, a, b, c, d, e);                                                             \
  }
NUMBERS(X)
#undef X
#define X(n) (void *)stub_##n,
static void *stubs[SLOTS] = {NUMBERS(X)};
#undef X

static bool was_heard(int *place, const uintptr_t *arguments, size_t size) {
  *place = heard.slots[0];
  const bool once = heard.count == 1;
  heard.count = 0;
  return once && !memcmp(heard.arguments, arguments, size);
}

/* Whether `call` ran exactly one stub, with these first arguments. Its number goes to `place`. */
#define LEARN(place, call, ...) \
  ((void)(call), was_heard(&(place), (uintptr_t[]){__VA_ARGS__}, sizeof((uintptr_t[]){__VA_ARGS__})))
#define AT(pointer) ((uintptr_t)(pointer))

static int index_in(void *const *table, const void *value) {
  for (int i = 0; i < SLOTS; i++)
    if (table[i] == value) return i;
  return -1;
}

/* Public, but we have no header to say that it hasn't changed. */
static bool is_tensor_as_declared(void *context) {
  tensor *a = ggml.new_tensor_2d(context, TYPE_I32, 8, 3), *b = ggml.new_tensor_2d(context, TYPE_I32, 8, 3);
  if (ggml.get_name(a) != a->name || a->data != a + 1 || a->type != TYPE_I32 || a->ne[1] != 3 || a->nb[1] != 32)
    return false;
  const tensor *view = ggml.view_2d(context, b, 8, 1, 32, 64), *product = ggml.mul_mat(context, a, b);
  return view->view_src == b && view->view_offs == 64 && product->src[0] == a && product->src[1] == b &&
         is_op(product, "MUL_MAT") && product->type == TYPE_F32 && !strcmp(ggml.type_name(TYPE_I32), "i32");
}

/* What a stub returns where a pointer is due, since a fork of ggml may follow it. */
static _Alignas(256) char scratch[1024];

/* Functions, then the device, then a context. */
static bool learn_buffer_type(const tensor *any) {
  void *type[SLOTS] = {0};
  slot.device = index_in(stubs, ggml.backend_buft_get_device(stubs));
  slot.extra = slot.device + 1;
  if (slot.device < 1 || slot.device + 2 >= SLOTS) return false;
  memcpy(type, stubs, (size_t)slot.device * sizeof *stubs);
  heard.result = AT(scratch);
  return LEARN(slot.type_name, ggml.backend_buft_name(type), AT(type)) &&
         LEARN(slot.allocate, ggml.backend_buft_alloc_buffer(type, ODD_SIZE), AT(type), ODD_SIZE) &&
         LEARN(slot.alignment, ggml.backend_buft_get_alignment(type), AT(type)) &&
         LEARN(slot.allocated_size, ggml.backend_buft_get_alloc_size(type, any), AT(type), AT(any));
}

/* Functions, then the type, then a context. ggml makes the buffer, so that it has the right size. */
static bool learn_buffer(tensor t) {
  void **buffer = t.buffer = ggml.backend_cpu_buffer_from_ptr(scratch, sizeof scratch);
  slot.type = index_in(buffer, ggml.backend_buffer_get_type(buffer));
  slot.context = slot.type + 1;
  if (slot.type < 0 || buffer[slot.context] != scratch) return false;
  memcpy(buffer, stubs, (size_t)slot.type * sizeof *stubs);
  heard.result = AT(scratch);
  return LEARN(slot.base, ggml.backend_buffer_get_base(buffer), AT(buffer)) &&
         LEARN(slot.init_tensor, ggml.backend_buffer_init_tensor(buffer, &t), AT(buffer), AT(&t)) &&
         LEARN(slot.set, ggml.backend_tensor_set(&t, scratch, 4, 8), AT(buffer), AT(&t), AT(scratch), 4, 8) &&
         LEARN(slot.get, ggml.backend_tensor_get(&t, scratch, 4, 8), AT(buffer), AT(&t), AT(scratch), 4, 8) &&
         LEARN(slot.fill, ggml.backend_tensor_memset(&t, 1, 4, 8), AT(buffer), AT(&t)) && heard.arguments[3] == 4 &&
         heard.arguments[4] == 8 && LEARN(slot.clear, ggml.backend_buffer_clear(buffer, 0), AT(buffer)) &&
         LEARN(slot.free, ggml.backend_buffer_free(buffer), AT(buffer));
}

static void *probe_functions[2][SLOTS];
static object probe_extra = {probe_functions[0]}, probe_traits = {probe_functions[1]};
static worker probe_worker;

static object *give_probe_traits(void) { return &probe_traits; }

static bool ask_for_odd_size(object *, int, const tensor *, size_t *size) {
  *size = ODD_SIZE;
  return true;
}

static bool keep_worker(object *, const worker *given) {
  probe_worker = *given;
  return true;
}

/* `type` is on the CPU backend's list, with probe_extra as its context. */
static bool learn_extra(void *type, void *context, tensor *op) {
  for (int i = 0; i < SLOTS; i++) probe_functions[0][i] = probe_functions[1][i] = stubs[i];
  heard.result = 0;

  /* The traits are fetched once to plan the operation, and once to compute it. This comes first, as only here does
   * ggml check for a context before it uses one. */
  if (!compute(context, op, NULL) || heard.count != 2 || heard.slots[0] != heard.slots[1] ||
      heard.arguments[1] != AT(op))
    return false;
  probe_extra.functions[slot.get_traits = heard.slots[0]] = (void *)give_probe_traits;

  heard.count = 0;
  op->src[0]->buffer = ggml.backend_buft_alloc_buffer(type, 0);
  const bool asked =
      LEARN(slot.supports_op, ggml.backend_dev_supports_op(ggml.device, op), AT(&probe_extra), AT(ggml.device), AT(op));
  ggml.backend_buffer_free(op->src[0]->buffer);
  op->src[0]->buffer = NULL;
  if (!asked) return false;

  /* The traits are asked for the size of their scratch memory, and then to compute. */
  if (!compute(context, op, NULL) || heard.count != 2 || heard.slots[0] == heard.slots[1] ||
      heard.arguments[2] != AT(op))
    return false;
  probe_traits.functions[slot.work_size = heard.slots[0]] = (void *)ask_for_odd_size;
  probe_traits.functions[slot.compute = heard.slots[1]] = (void *)keep_worker;

  _Alignas(16) char settings[4096] = {0};
  ggml.threadpool_params_init(settings, 1);
  void *threadpool = ggml.threadpool_new(settings);
  const bool computed = compute(context, op, threadpool);
  ggml.threadpool_free(threadpool);
  return computed && probe_worker.thread == 0 && probe_worker.threads == 1 && probe_worker.threadpool == threadpool &&
         probe_worker.scratch_size >= ODD_SIZE && probe_worker.scratch_size < 2 * ODD_SIZE;
}

static const char *first_unknown_layout(void *context) {
  if (!is_tensor_as_declared(context)) return "tensors";
  tensor *ones = ggml.new_tensor_2d(context, TYPE_F32, 8, 1);
  for (int i = 0; i < 8; i++) ((float *)ones->data)[i] = 1;
  if (!learn_buffer_type(ones)) return "buffer types";
  if (!learn_buffer(*ones)) return "buffers";
  void *type[SLOTS] = {0};
  type[slot.device] = ggml.device;
  type[slot.extra] = &probe_extra;
  add_buffer_type(type);
  const bool learnt = learn_extra(type, context, ggml.mul_mat(context, ones, ones));
  remove_buffer_type();
  return learnt ? NULL : "extra buffer types";
}

const char *learn_slots(void) {
  void *context = ggml.init((context_settings){.size = 1 << 18});
  const char *unknown = first_unknown_layout(context);
  ggml.free(context);
  return unknown;
}

static const char *backend_name(void) { return NAME; }

/* A registration is a version, and then functions. */
void *backend_with_no_devices(void) {
  static void *table[SLOTS];
  void *probe[SLOTS];
  int name;
  memcpy(probe, stubs, sizeof probe);
  memcpy(probe, ggml.cpu, sizeof(int));
  heard.count = 0;
  if (!LEARN(name, ggml.backend_reg_name(probe), AT(probe))) return NULL;
  for (int i = 1; i < SLOTS; i++) table[i] = i == name ? (void *)backend_name : (void *)decline;
  return memcpy(table, ggml.cpu, sizeof(int));
}
