/* The CPU backend's hooks: which weights we take, and which operations. */
#include "operations.h"

extern const operation mul_mat, get_rows, attention;

static const struct {
  const char *name; /* ggml's */
  const operation *ours;
} OPERATIONS[] = {
    {"MUL_MAT", &mul_mat},
    {"MUL_MAT_ID", &mul_mat},
    {"GET_ROWS", &get_rows},
    {"FLASH_ATTN_EXT", &attention},
};

static const operation *operation_for(const tensor *op) {
  for (size_t i = 0; i < COUNT(OPERATIONS); i++)
    if (is_op(op, OPERATIONS[i].name)) return OPERATIONS[i].ours->takes(op) ? OPERATIONS[i].ours : NULL;
  return NULL;
}

static bool holds_weights(void *buffer) { return buffer && ggml.backend_buffer_get_usage(buffer) == USED_FOR_WEIGHTS; }

/* As a model loads, each weight is offered in an empty buffer, in an operation on 512 tokens. Any other question is
 * about a graph, and there every operation works: by our kernels, or by llama.cpp's on raw weights. */
static bool supports_op(object *, void *, const tensor *op) {
  const tensor *w = NULL;
  for (int i = 0; !w && i < SOURCES; i++)
    if (is_ours(op->src[i])) w = whole(op->src[i]);
  if (!w) return false;
  if (ggml.backend_buffer_get_size(w->buffer)) return true;
  if (!holds_weights(w->buffer)) return w == op->src[0] && w->type < MOST_TYPES && accept_offer(op);
  abandon_load(); /* it was a dry run, as `--fit` makes */
  return true;
}

static bool reads_nothing(const tensor *op) {
  return is_op(op, "VIEW") || is_op(op, "RESHAPE") || is_op(op, "PERMUTE") || is_op(op, "TRANSPOSE");
}

/* Raw bytes may lie outside the buffer, so a view's address follows its tensor's. */
static void make_readable(tensor *t) {
  add_raw_copy(whole(t)->weights);
  if (t->view_src) t->data = (char *)t->view_src->data + t->view_offs;
}

/* One thread plans a graph before any computes it. An operation of ours reads only its first source packed. */
static bool work_size(object *, int threads, const tensor *op, size_t *size) {
  const operation *ours = operation_for(op);
  const tensor *first = op->src[0];
  if (first && !is_ours(first) && holds_weights(first->buffer)) note_stock_weights(first);
  for (int i = ours && packed_weights(first) ? 1 : 0; i < SOURCES; i++)
    if (is_ours(op->src[i]) && !reads_nothing(op)) make_readable(op->src[i]);
  if (ours) *size = ALIGNMENT + ours->scratch_size(op, threads);
  return ours;
}

static bool compute_forward(object *, const worker *me, tensor *op) {
  const operation *ours = operation_for(op);
  if (ours) ours->compute(op, me, (char *)round_up((uintptr_t)me->scratch, ALIGNMENT));
  return ours;
}

static void *extra_functions[SLOTS], *traits_functions[SLOTS];
static object extra = {extra_functions}, traits = {traits_functions};

/* For every node. Where the traits then decline, ggml asks the next buffer type. */
static object *get_traits(void) { return &traits; }

object *make_hooks(void) {
  for (int i = 0; i < SLOTS; i++) extra_functions[i] = traits_functions[i] = decline;
  extra_functions[slot.supports_op] = supports_op;
  extra_functions[slot.get_traits] = get_traits;
  traits_functions[slot.work_size] = work_size;
  traits_functions[slot.compute] = compute_forward;
  return &extra;
}
