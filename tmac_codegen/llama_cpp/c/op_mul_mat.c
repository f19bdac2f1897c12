/* MUL_MAT and MUL_MAT_ID as one group of products, on ggml's own threads and in its scratch memory. */
#include "operations.h"

/* One matrix against evenly spaced tokens, as nearly every product is. */
static bool is_plain(const tensor *op) {
  const tensor *matrix = op->src[0], *x = op->src[1];
  return !op->src[2] && !matrix->view_src && is_matrix(matrix) && (is_matrix(x) || ggml.is_contiguous(x)) &&
         x->nb[1] >= (size_t)x->ne[0] * sizeof(float);
}

/* A view must be whole rows, and each of its matrices whole tiles of one of the weights'. */
static bool takes(const tensor *op) {
  const weights *w = packed_weights(op->src[0]);
  const tensor *view = op->src[0], *x = op->src[1], *all = whole(view);
  if (!w || op->src[is_op(op, "MUL_MAT") ? 2 : 3] || op->type != TYPE_F32 || !ggml.is_contiguous(op)) return false;
  if (x->type != TYPE_F32 || x->nb[0] != sizeof(float) || (x->nb[1] | x->nb[2] | x->nb[3]) % sizeof(float))
    return false;
  if (!view->view_src) return true;
  if (view->ne[0] != all->ne[0] || view->nb[1] != all->nb[1] || view->ne[1] % w->alone.output_tile) return false;
  const size_t matrix = (size_t)view->ne[1] * view->nb[1];
  return matrix && !(all->nb[2] % matrix || view->view_offs % matrix || view->nb[2] % matrix || view->nb[3] % matrix);
}

/* ---- Scratch memory: a group's lists, and then its workspace ---- */

/* A row is one of the result's. Its token is given in floats from the start of x, so that any strides will do. */
typedef struct {
  tmac_layer *layers;       /* one for each matrix that has rows */
  tmac_product *products;   /* likewise */
  int64_t *ends;            /* of each matrix's rows in the sorted lists */
  int64_t *matrix, *token;  /* of each row */
  int64_t *x_rows, *y_rows; /* sorted by matrix */
  char *workspace;
} lists;

static int64_t most_products(const tensor *op) { return least(matrices_in(op->src[0]), ggml.nrows(op)); }

static void *take(uintptr_t *scratch, int64_t count, size_t size) {
  const uintptr_t start = *scratch;
  *scratch += round_up((size_t)count * size, ALIGNMENT);
  return (void *)start;
}

static lists lists_in(uintptr_t scratch, const tensor *op) {
  const int64_t products = most_products(op), rows = is_plain(op) ? 0 : ggml.nrows(op);
  lists l;
  l.layers = take(&scratch, products, sizeof(tmac_layer));
  l.products = take(&scratch, products, sizeof(tmac_product));
  l.ends = take(&scratch, matrices_in(op->src[0]), sizeof(int64_t));
  l.matrix = take(&scratch, rows, sizeof(int64_t));
  l.token = take(&scratch, rows, sizeof(int64_t));
  l.x_rows = take(&scratch, rows, sizeof(int64_t));
  l.y_rows = take(&scratch, rows, sizeof(int64_t));
  l.workspace = (char *)scratch;
  return l;
}

static tmac_layer layer_for(const weights *w, int threads) {
  tmac_layer layer = w->alone;
  check(w, w->calls->tmac_set_threads(&layer, threads));
  return layer;
}

static size_t workspace_size(const weights *w, const tmac_layer *layer, const tensor *op) {
  return w->calls->tmac_group_workspace_size(layer, most_products(op), ggml.nrows(op));
}

/* It is also enough if fewer threads start than were planned. */
static size_t scratch_size(const tensor *op, int threads) {
  const weights *w = packed_weights(op->src[0]);
  const tmac_layer layer = layer_for(w, threads);
  return (uintptr_t)lists_in(0, op).workspace + workspace_size(w, &layer, op);
}

/* ---- Listing the products ---- */

/* Finds each row's matrix and token, and counts each matrix's rows in `ends`. A row with no expert is zero. */
static void route_rows(const weights *w, tensor *op, const lists *l) {
  const tensor *stack = op->src[0], *x = op->src[1], *ids = op->src[2];
  const size_t step = x->ne[1] == 1 ? 0 : x->nb[1];
  memset(l->ends, 0, (size_t)matrices_in(stack) * sizeof *l->ends);
  for (int64_t i3 = 0, row = 0; i3 < op->ne[3]; i3++)
    for (int64_t i2 = 0; i2 < op->ne[2]; i2++) {
      int64_t matrix = ids ? 0 : i3 / (x->ne[3] / stack->ne[3]) * stack->ne[2] + i2 / (x->ne[2] / stack->ne[2]);
      for (int64_t i1 = 0; i1 < op->ne[1]; i1++, row++) {
        if (ids) matrix = *(const int32_t *)((const char *)ids->data + i1 * ids->nb[0] + i2 * ids->nb[1]);
        if (matrix >= matrices_in(stack)) check(w, TMAC_ERROR_ARGUMENT);
        const int64_t column = step && i1 >= x->ne[1] ? i1 % x->ne[1] : i1;
        l->matrix[row] = matrix;
        l->token[row] = (int64_t)((column * step + i2 * x->nb[2] + i3 * x->nb[3]) / sizeof(float));
        if (matrix >= 0)
          l->ends[matrix]++;
        else
          memset((float *)op->data + row * op->ne[0], 0, op->nb[1]);
      }
    }
}

/* A counting sort, which keeps each matrix's rows in order. */
static void sort_rows(const tensor *op, const lists *l) {
  for (int64_t matrix = 0, start = 0; matrix < matrices_in(op->src[0]); matrix++) {
    const int64_t count = l->ends[matrix];
    l->ends[matrix] = start;
    start += count;
  }
  for (int64_t row = 0, rows = ggml.nrows(op); row < rows; row++) {
    if (l->matrix[row] < 0) continue;
    const int64_t place = l->ends[l->matrix[row]]++;
    l->x_rows[place] = l->token[row];
    l->y_rows[place] = row;
  }
}

/* Binds a layer to one of the operation's matrices, which in a view is some rows of one of the weights'. */
static tmac_product product_with(const weights *w, const tensor *op, int64_t matrix, tmac_layer *layer) {
  const tensor *stack = op->src[0], *all = w->tensor;
  const size_t at = stack->view_offs + matrix % stack->ne[2] * stack->nb[2] + matrix / stack->ne[2] * stack->nb[3];
  check(w, w->calls->tmac_bind(layer, packed_matrix(w, (int64_t)(at / all->nb[2])), w->packed_size, NULL, NULL));
  return (tmac_product){.layer = layer, .y = op->data, .y_stride = op->ne[0],
                        .first_output = (int64_t)(at % all->nb[2] / all->nb[1]), .outputs = op->ne[0]};
}

/* Experts, stacks and views. Returns the number of products. */
static int64_t list_products(const weights *w, const tmac_layer *layer, tensor *op, const lists *l) {
  route_rows(w, op, l);
  sort_rows(op, l);
  int64_t count = 0;
  for (int64_t matrix = 0, first = 0; matrix < matrices_in(op->src[0]); first = l->ends[matrix++]) {
    const int64_t batch = l->ends[matrix] - first, *y_rows = l->y_rows + first;
    if (!batch) continue;
    l->layers[count] = *layer;
    tmac_product p = product_with(w, op, matrix, l->layers + count);
    p.batch = batch;
    p.x_rows = l->x_rows + first;
    if (y_rows[batch - 1] - y_rows[0] == batch - 1) /* kernels write neighbouring rows in place */
      p.y += y_rows[0] * p.y_stride;
    else
      p.y_rows = y_rows;
    l->products[count++] = p;
  }
  return count;
}

/* ---- Multiplying ---- */

static void start_group(const weights *w, int threads, tensor *op, const lists *l) {
  const tensor *x = op->src[1];
  const tmac_layer layer = layer_for(w, threads);
  int64_t count = 1, x_stride = 1;
  if (is_plain(op)) {
    *l->layers = layer;
    *l->products = product_with(w, op, 0, l->layers);
    l->products->batch = ggml.nrows(op);
    x_stride = (int64_t)(x->nb[1] / sizeof(float));
  } else {
    count = list_products(w, &layer, op, l);
  }
  check(w, w->calls->tmac_group_start(l->products, count, x->data, x_stride, l->workspace, workspace_size(w, &layer, op)));
}

/* One thread lists the products, and all take tasks. ggml's own barrier follows the last step. */
static void multiply(tensor *op, const worker *me, char *scratch) {
  const weights *w = packed_weights(op->src[0]);
  if (!op->ne[0] || !ggml.nrows(op)) return;
  const lists l = lists_in((uintptr_t)scratch, op);
  if (me->thread == 0) start_group(w, me->threads, op, &l);
  wait_for_all(op, me);
  for (int64_t step = 0, steps = w->calls->tmac_group_steps(l.workspace); step < steps; step++) {
    if (step) wait_for_all(op, me);
    while (w->calls->tmac_group_task(l.workspace, step, me->thread)) continue;
  }
}

const operation mul_mat = {.takes = takes, .scratch_size = scratch_size, .compute = multiply};
