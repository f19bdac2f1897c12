/* Rows of a bound layer as floats, rounded step by step as `QuantizedWeights.dequantize` rounds them. */
#include "unpack.h"

#pragma STDC FP_CONTRACT OFF

static int read_row(const tmac_layer *layer, int64_t output, float *values) {
  const layout *l = layout_of(layer);
  const header *head = layer->internal[PACKED];
  const int32_t *order = layer->internal[ORDER];
  cursor c = row_cursor(l, head, block_bytes(layer), output);
  float meanings[256];
  const int has_codebook = has_field(l, CODEBOOK), top = (1 << l->bits) - 1;
  for (int code = 0; code <= top; code++) {
    meanings[code] = has_codebook ? get_codebook(&c, code) : (float)code;
    if (l->grid && l->grid->values) meanings[code] = (float)l->grid->values[code] / (float)l->grid->divisor;
  }
  for (; c.record < records_of(layer); c.record++) {
    const int64_t start = c.record * l->inputs;
    const int count = (int)least(l->inputs, layer->inputs - start), group = l->super_group ? l->group : count;
    const float scale = get_real(&c, SCALES) * (l->real == E4M3 ? get_real(&c, FACTORS) : 1);
    const float zero = l->zeros == CONSTANT ? head->zero : get_zero(&c), offset = l->offsets ? get_real(&c, OFFSETS) : 0;
    float own_scale = scale, own_offset = offset;
    uint8_t codes[WINDOW];
    for (int i = 0, left_in_group = 0; i < count; i++, left_in_group--) {
      if (i % WINDOW == 0 && get_codes(&c, i, (int)least(WINDOW, count - i), codes)) return TMAC_ERROR_VALUE;
      if (l->super_group && !left_in_group) {
        left_in_group = group;
        own_scale = scale * (float)get_sub(&c, SUB_SCALES, i / group);
        own_offset = offset * (float)get_sub(&c, SUB_OFFSETS, i / group);
      }
      values[order ? order[start + i] : start + i] = (meanings[codes[i % WINDOW] & top] - zero) * own_scale + own_offset;
    }
  }
  return TMAC_OK;
}

int tmac_read_rows(const tmac_layer *layer, const int64_t *rows, int64_t count, float *values) {
  if (!is_found(layer) || !layer->internal[PACKED] || count < 0 || (count && (!rows || !values))) return TMAC_ERROR_ARGUMENT;
  for (int64_t i = 0; i < count; i++)
    if (rows[i] < 0 || rows[i] >= layer->outputs) return TMAC_ERROR_ARGUMENT;
  int error = TMAC_OK;
  for (int64_t i = 0; !error && i < count; i++) error = read_row(layer, rows[i], values + i * layer->inputs);
  return error;
}
