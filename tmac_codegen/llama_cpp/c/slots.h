/* Learns ggml's private layouts, which no version number covers, from the library itself.
 *
 * Each is a table of functions. Fill one with numbered stubs, make the public call, and see which stub runs and with
 * what. A stub follows no pointer, so this needs no child process to crash in. */
#pragma once
#include "unexported.h"

enum { SLOTS = 24, ODD_SIZE = 123456 };

/* What ggml gives each thread that computes an operation. */
typedef struct {
  int thread, threads;
  size_t room_size;
  void *room, *threadpool;
} worker;

/* A C++ object with virtual functions and no fields. */
typedef struct {
  void **functions;
} object;

static struct {
  int type_name, allocate, alignment, allocated_size, device;        /* in a buffer type */
  int base, init_tensor, set, get, fill, clear, free, type, context; /* in a buffer */
  int supports_op, get_traits;                                       /* in an extra_buffer_type */
  int work_size, compute;                                            /* in a tensor_traits */
} slot;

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
  return heard.count == 1 && !memcmp(heard.arguments, arguments, size);
}

/* Whether `call` ran exactly one stub, with these first arguments. Its number goes to `place`. */
#define LEARN(place, call, ...) \
  (heard.count = 0, (void)(call), was_heard(&(place), (uintptr_t[]){__VA_ARGS__}, sizeof((uintptr_t[]){__VA_ARGS__})))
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
  slot.type = index_in(buffer, ggml.backend_buffer_get_type(buffer)), slot.context = slot.type + 1;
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

static bool ask_for_odd_size(object *self, int threads, const tensor *op, size_t *size) {
  (void)self, (void)threads, (void)op;
  return *size = ODD_SIZE, true;
}

static bool keep_worker(object *self, const worker *given) {
  (void)self;
  return probe_worker = *given, true;
}

/* `type` is on the CPU backend's list, with probe_extra as its context. */
static bool learn_extra(void *type, void *context, tensor *op) {
  memcpy(probe_functions[0], stubs, sizeof stubs), memcpy(probe_functions[1], stubs, sizeof stubs);
  heard.result = 0;

  /* The traits are fetched once to plan the operation, and once to compute it. This comes first, as only here does
   * ggml check for a context before it uses one. */
  heard.count = 0;
  if (!compute(context, op, NULL) || heard.count != 2 || heard.slots[0] != heard.slots[1] ||
      heard.arguments[1] != AT(op))
    return false;
  probe_extra.functions[slot.get_traits = heard.slots[0]] = (void *)give_probe_traits;

  void *buffer = op->src[0]->buffer = ggml.backend_buft_alloc_buffer(type, 0);
  const bool asked =
      LEARN(slot.supports_op, ggml.backend_dev_supports_op(ggml.device, op), AT(&probe_extra), AT(ggml.device), AT(op));
  ggml.backend_buffer_free(buffer), op->src[0]->buffer = NULL;
  if (!asked) return false;

  /* The traits are asked for the size of their scratch memory, and then to compute. */
  heard.count = 0;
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
         probe_worker.room_size >= ODD_SIZE && probe_worker.room_size < 2 * ODD_SIZE;
}

/* ---- The CPU backend's list of extra buffer types ---- */

/* The vector frees its array at exit, so the new one comes from the heap too. */
static void put_first(buffer_types *list, void *type) {
  const size_t count = (size_t)(list->end - list->begin);
  void **longer = needed(allocate_for(ggml.library, (count + 1) * sizeof *longer));
  longer[0] = type;
  if (count) memcpy(longer + 1, list->begin, count * sizeof *longer);
  *list = (buffer_types){longer, longer + count + 1, longer + count + 1};
}

static void remove_first(buffer_types *list) {
  memmove(list->begin, list->begin + 1, (size_t)(--list->end - list->begin) * sizeof *list->begin);
}

static void place_on_cpu(void **type, object *extra) {
  type[slot.device] = ggml.device, type[slot.device + 1] = extra;
}

/* Returns the name of a layout that could not be learnt, or NULL. */
static const char *learn_slots(void) {
  void *context = ggml.init((context_settings){1 << 18, NULL, false}), *type[SLOTS] = {0};
  const char *doubt = is_tensor_as_declared(context) ? NULL : "tensors";
  if (!doubt) {
    tensor *ones = ggml.new_tensor_2d(context, TYPE_F32, 8, 1), *op = ggml.mul_mat(context, ones, ones);
    for (int i = 0; i < 8; i++) ((float *)ones->data)[i] = 1;
    doubt = !learn_buffer_type(ones) ? "buffer types" : !learn_buffer(*ones) ? "buffers" : NULL;
    if (!doubt) {
      place_on_cpu(type, &probe_extra), put_first(own_list, type);
      doubt = learn_extra(type, context, op) ? NULL : "extra buffer types";
      remove_first(own_list);
    }
  }
  ggml.free(context);
  return doubt;
}
