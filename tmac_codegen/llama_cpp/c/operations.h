/* The CPU backend's hooks: which weights we take, and every operation that reads one. */
#pragma once
#include "multiplying.h"
#include "trial.h"

static bool is_ours(const tensor *t) {
  return t && whole(t)->buffer && ggml.backend_buffer_get_type(whole(t)->buffer) == buffer_type;
}

/* ---- Offers ---- */

/* A GPU copies weights over from plain memory to run a prompt, and can't from ours. Where it has a host buffer type,
 * llama.cpp prefers that to us, and so offers us nothing unless the user turned it or the GPU off. */
static bool is_wanted_by_gpu(const tensor *op) {
  for (size_t i = 0; i < device_count(); i++) {
    void *device = ggml.backend_dev_get(i);
    if (!ggml.backend_dev_host_buffer_type(device) && ggml.backend_dev_offload_op(device, op)) return true;
  }
  return false;
}

static fate consider(const tensor *op) {
  const tensor *w = op->src[0];
  const int64_t size = (int64_t)ggml.nbytes(w);
  if (!ggml.is_quantized(w->type) || !has_kernels(w)) return NO_KERNELS;
  if (is_wanted_by_gpu(op)) return FOR_THE_GPU;
  if (verdicts[w->type] == FAILED) return FAILED_TRIAL;
  if (size > offers.room) return NO_MEMORY;
  return offers.room -= size, AWAITED;
}

/* As a model loads, each weight is offered in an empty buffer, in an operation on 512 tokens. Any other question is
 * about a graph, and there every operation works: by our kernels, or by llama.cpp's on raw weights. */
static bool supports_op(object *self, void *device, const tensor *op) {
  (void)self, (void)device;
  const tensor *w = NULL;
  for (int i = SOURCES; i--;) w = is_ours(op->src[i]) ? whole(op->src[i]) : w;
  if (!w) return false;
  if (ggml.backend_buffer_get_size(w->buffer) || ggml.backend_buffer_get_usage(w->buffer) == USED_FOR_WEIGHTS)
    return offers.open = false, true;
  if (w != op->src[0] || w->type >= MOST_TYPES) return false;
  const bool is_embedding = is_op(op, "GET_ROWS") && !strcmp(w->name, EMBEDDING);
  if (!is_product(op) && !is_embedding) return false;
  lock();
  open_offers();
  const fate fate = consider(op);
  if (!is_embedding) note_offer(w, fate);
  unlock();
  return fate == AWAITED;
}

/* ---- Rows ---- */

static bool can_get_rows(const weights *w, const tensor *op) {
  return is_op(op, "GET_ROWS") && w->dequantise && !op->src[0]->view_src && op->type == TYPE_F32 &&
         op->src[1]->type == TYPE_I32;
}

static size_t row_room(const weights *w) { return round_up(w->tensor->nb[1], ALIGNMENT); }

static void get_rows(const weights *w, const worker *me, tensor *op, char *room) {
  const tensor *stack = w->tensor, *indices = op->src[1];
  room += me->thread * row_room(w);
  for (int64_t i = me->thread; i < ggml.nrows(op); i += me->threads) {
    const int64_t i1 = i % op->ne[1], i2 = i / op->ne[1] % op->ne[2], i3 = i / op->ne[1] / op->ne[2];
    const size_t at = i1 * indices->nb[0] + i2 * indices->nb[1] + i3 * indices->nb[2];
    const int32_t row = *(const int32_t *)((const char *)indices->data + at);
    if (row < 0 || row >= stack->ne[1]) check(w, TMAC_ERROR_ARGUMENT);
    unpack_rows(w, (i3 * stack->ne[2] + i2) * stack->ne[1] + row, 1, room);
    w->dequantise(room, (float *)((char *)op->data + i1 * op->nb[1] + i2 * op->nb[2] + i3 * op->nb[3]), op->ne[0]);
  }
}

/* ---- Planning and computing ---- */

/* The packed weights that we compute this operation from, if we do. */
static const weights *served(const tensor *op) {
  const weights *w = is_ours(op->src[0]) ? whole(op->src[0])->extra : NULL;
  if (!w || !w->matrices || op->src[0]->type != w->tensor->type) return NULL;
  return can_multiply(w, op) || can_get_rows(w, op) ? w : NULL;
}

static bool reads_nothing(const tensor *op) {
  return is_op(op, "VIEW") || is_op(op, "RESHAPE") || is_op(op, "PERMUTE") || is_op(op, "TRANSPOSE");
}

/* Raw bytes may lie outside the buffer, so a view's address follows its tensor's. */
static void make_readable(tensor *t) {
  weights *w = whole(t)->extra;
  if (!w->has_raw) lock(), add_raw_copy(w), unlock();
  if (t->view_src) t->data = (char *)t->view_src->data + t->view_offs;
}

/* One thread plans a graph before any computes it. */
static bool work_size(object *self, int threads, const tensor *op, size_t *size) {
  (void)self;
  const weights *w = served(op);
  for (int i = w ? 1 : 0; i < SOURCES; i++)
    if (is_ours(op->src[i]) && !reads_nothing(op)) make_readable(op->src[i]);
  if (w) *size = ALIGNMENT + (is_product(op) ? multiplying_room(w, op, threads) : threads * row_room(w));
  return w;
}

static bool compute_forward(object *self, const worker *me, tensor *op) {
  (void)self;
  const weights *w = served(op);
  if (w) (is_product(op) ? multiply : get_rows)(w, me, op, (char *)round_up((uintptr_t)me->room, ALIGNMENT));
  return w;
}

/* Where we took nothing, no load of ours ends, so the first operation on any weights is the time to say so. */
static void explain_silence(const tensor *op) {
  if (trying || !op->src[0] || (offers.ever && !offers.unsaid)) return;
  void *buffer = op->src[0]->buffer;
  if (!buffer || ggml.backend_buffer_get_usage(buffer) != USED_FOR_WEIGHTS) return;
  if (!try_lock()) return; /* one model goes on running while another's kernels are built */
  if (!atomic_exchange(&offers.ever, true)) offers.unsaid = true;
  if (!awaits_any()) announce();
  unlock();
}

static void *extra_functions[SLOTS], *traits_functions[SLOTS];
static object extra = {extra_functions}, traits = {traits_functions};

static object *get_traits(object *self, const tensor *op) {
  (void)self;
  explain_silence(op);
  for (int i = 0; i < SOURCES; i++)
    if (is_ours(op->src[i])) return &traits;
  return NULL;
}

static uintptr_t decline(void) { return 0; }

static void fill_hooks(void) {
  for (int i = 0; i < SLOTS; i++) extra_functions[i] = traits_functions[i] = (void *)decline;
  extra_functions[slot.supports_op] = (void *)supports_op, extra_functions[slot.get_traits] = (void *)get_traits;
  traits_functions[slot.work_size] = (void *)work_size, traits_functions[slot.compute] = (void *)compute_forward;
  fill_buffer_type(&extra);
}
