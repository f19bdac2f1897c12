/* GET_ROWS of packed weights, as for an embedding that is also the output matrix. */
#include "operations.h"

static bool takes(const tensor *op) {
  const weights *w = packed_weights(op->src[0]);
  return w && w->dequantise && !op->src[0]->view_src && op->type == TYPE_F32 && op->src[1]->type == TYPE_I32;
}

/* Each thread unpacks a row at a time. */
static size_t scratch_size(const tensor *op, int threads) { return threads * round_up(op->src[0]->nb[1], ALIGNMENT); }

static void look_up(tensor *op, const worker *me, char *scratch) {
  const tensor *stack = op->src[0], *indices = op->src[1];
  const weights *w = packed_weights(stack);
  char *blocks = scratch + me->thread * scratch_size(op, 1);
  for (int64_t i = me->thread; i < ggml.nrows(op); i += me->threads) {
    const int64_t i1 = i % op->ne[1], i2 = i / op->ne[1] % op->ne[2], i3 = i / op->ne[1] / op->ne[2];
    const size_t at = i1 * indices->nb[0] + i2 * indices->nb[1] + i3 * indices->nb[2];
    const int32_t row = *(const int32_t *)((const char *)indices->data + at);
    if (row < 0 || row >= stack->ne[1]) check(w, TMAC_ERROR_ARGUMENT);
    unpack_rows(w, (i3 * stack->ne[2] + i2) * stack->ne[1] + row, 1, blocks);
    w->dequantise(blocks, (float *)((char *)op->data + i1 * op->nb[1] + i2 * op->nb[2] + i3 * op->nb[3]), op->ne[0]);
  }
}

const operation get_rows = {.takes = takes, .scratch_size = scratch_size, .compute = look_up};
