/* Finding a layer's kernels, and giving it weights. */
#include "catalogue.h"

const char *tmac_error_text(int error) {
  switch (error) {
    case TMAC_OK: return "no error";
    case TMAC_ERROR_ARGUMENT: return "a pointer is null, or a count or range is out of bounds";
    case TMAC_ERROR_FORMAT: return "this bundle has no such format";
    case TMAC_ERROR_CPU: return "this CPU lacks the bundle's instructions";
    case TMAC_ERROR_SIZE: return "a buffer is too short";
    case TMAC_ERROR_ALIGNMENT: return "a buffer is misaligned";
    case TMAC_ERROR_LAYOUT: return "the weights were packed for another layout or shape";
    case TMAC_ERROR_VALUE: return "the format can't hold a code, scale, zero point or offset exactly";
    case TMAC_ERROR_TABLES: return "the workspace holds no tables for this layer and batch";
    case TMAC_ERROR_THREADS: return "the system refused a thread or its memory";
    case TMAC_ERROR_DAMAGED: return "the file is damaged, or holds no packed weights";
    case TMAC_ERROR_VERSION: return "the file is from a later release than this bundle";
    case TMAC_ERROR_NO_LAYER: return "the file has no such layer";
    case TMAC_ERROR_NO_UNIT: return "this bundle has no kernel for a matrix unit of this CPU";
    default: return "unknown error";
  }
}

size_t tmac_alignment(void) { return ALIGNMENT; }

static double ratio(int64_t a, int64_t b) { return a > b ? (double)a / (double)b : (double)b / (double)a; }

static const plan *nearest_plan(const entry *found, const tmac_layer *layer) {
  const plan *best = 0;
  double shortest = 0;
  for (const plan *p = found->plans; p < found->plans + found->plan_count; p++) {
    /* The shape decides, and the thread count breaks ties. */
    const double distance = ratio(p->outputs, layer->outputs) * ratio(p->inputs, layer->inputs) *
                            (2 - 1e-9 / ratio(p->threads, layer->threads));
    if (!best || distance < shortest) best = p, shortest = distance;
  }
  return best;
}

int tmac_find(const char *format, int64_t outputs, int64_t inputs, int threads, tmac_layer *layer) {
  if (!layer) return TMAC_ERROR_ARGUMENT;
  for (int i = 0; i < 8; i++) layer->internal[i] = 0;
  if (!format || outputs < 1 || inputs < 1 || outputs > MAX_WIDTH || inputs > MAX_WIDTH || threads < 1)
    return TMAC_ERROR_ARGUMENT;
  int error = TMAC_ERROR_FORMAT;
  for (const entry *found = tmac_entries; found < tmac_entries + tmac_entry_count; found++) {
    if (!answers_to(found, format)) continue;
    error = TMAC_ERROR_CPU;
    if (tmac_cpu_features(found->features) != found->features) continue;
    layer->outputs = outputs, layer->inputs = inputs, layer->threads = threads;
    layer->output_tile = found->layout->rows;
    layer->internal[ENTRY] = found;
    layer->internal[PLAN] = nearest_plan(found, layer);
    return TMAC_OK;
  }
  return error;
}

int tmac_set_threads(tmac_layer *layer, int threads) {
  if (!is_found(layer) || threads < 1) return TMAC_ERROR_ARGUMENT;
  const entry *found = layer->internal[ENTRY];
  const plan *best = layer->internal[PLAN];
  for (const plan *p = found->plans; p < found->plans + found->plan_count; p++) {
    if (p->outputs != best->outputs || p->inputs != best->inputs) continue;
    const double distance = ratio(p->threads, threads), shortest = ratio(best->threads, threads);
    if (distance < shortest || (distance == shortest && p < best)) best = p;
  }
  layer->threads = threads, layer->internal[PLAN] = best;
  return TMAC_OK;
}

int tmac_matrix_threads(const tmac_layer *layer) {
  if (!is_found(layer)) return -1;
  const plan *p = layer->internal[PLAN];
  int64_t count = -1;
  for (const choice *c = p->choices; c < p->choices + p->choice_count; c++)
    if (c->kernel->on_cores) count = most(count, matrix_threads_of(layer, c));
  return (int)count;
}

int tmac_set_matrix_threads(tmac_layer *layer, int threads) {
  if (!is_found(layer) || threads < 0) return TMAC_ERROR_ARGUMENT;
  if (tmac_matrix_threads(layer) < 0) return TMAC_ERROR_NO_UNIT;
  layer->internal[MATRIX_THREADS] = (const void *)((intptr_t)threads + 1);
  return TMAC_OK;
}

const char *tmac_target(const tmac_layer *layer) {
  return is_found(layer) ? ((const entry *)layer->internal[ENTRY])->target : 0;
}

size_t tmac_packed_size(const tmac_layer *layer) {
  return is_found(layer) ? HEADER_BYTES + blocks_of(layer) * block_bytes(layer) : 0;
}

int tmac_bind(tmac_layer *layer, const void *packed, size_t packed_size, const float *bias, const int32_t *order) {
  if (!is_found(layer)) return TMAC_ERROR_ARGUMENT;
  const int error = check_packed(layer, packed, packed_size);
  if (error) return error;
  if (((uintptr_t)bias | (uintptr_t)order) % 4) return TMAC_ERROR_ALIGNMENT;
  for (int64_t i = 0; order && i < layer->inputs; i++)
    if (order[i] < 0 || order[i] >= layer->inputs) return TMAC_ERROR_ARGUMENT;
  layer->internal[PACKED] = packed, layer->internal[BIAS] = bias, layer->internal[ORDER] = order;
  return TMAC_OK;
}
