/* The plug-in of a bundle. Its kernels are linked in, and the weights of `export --weights` may lie beside it. */
#pragma once
#include "fingerprint.h"
#include "kernels.h"

static bool has_kernels(const tensor *w) {
  tmac_layer layer;
  return !tmac_find(name_of(w->type).text, w->ne[1], w->ne[0], 1, &layer);
}

static const kernels *kernels_for(const tensor *w) {
#define X(name) name,
  static const kernels linked = {KERNEL_CALLS(X)};
#undef X
  (void)w;
  return &linked;
}

/* A matrix in the bundle's file. It is known by its bytes in the model, so a fine-tune never gets another's weights. */
typedef struct {
  const char *type;
  int64_t outputs, inputs;
  uint64_t source, packed; /* fingerprints */
  int64_t layer;           /* its place among the file's */
} stored;

static const stored STORED[] = {STORED_MATRICES{0}};

/* Where a layer's packed weights are, if the file has it. The file is mapped once, for as long as the process lasts. */
static span stored_layer(int64_t place) {
  static span *layers;
  static int64_t count;
  if (!layers) {
    const span mapped = map_file_beside(&layers, STORED_NAME);
    tmac_file file;
    tmac_stored each;
    if (tmac_file_open(mapped.start, mapped.size, &file)) unmap(mapped);
    layers = needed(calloc((size_t)file.layers + 1, sizeof *layers));
    while (!tmac_file_next(&file, count ? &each : NULL, &each)) layers[count++] = (span){(char *)each.packed, each.packed_size};
  }
  return place < count ? layers[place] : (span){0};
}

/* The fingerprint stands in for the file's own checksum. It is quicker, and also tells another export's file from ours. */
static const void *stored_matrix(const tensor *w, const char *blocks, size_t packed_size) {
  const type_name type = name_of(w->type);
  uint64_t source = 0;
  for (const stored *each = STORED; each->type && stored_layer(0).start; each++) {
    if (each->outputs != w->ne[1] || each->inputs != w->ne[0] || strcmp(each->type, type.text)) continue;
    if (!source) fetch_mapped(blocks, w->nb[2]), source = fingerprint(blocks, w->nb[2]);
    const span packed = stored_layer(each->layer);
    if (each->source != source || packed_size > packed.size) continue;
    fetch_mapped(packed.start, packed_size);
    return fingerprint(packed.start, packed_size) == each->packed ? packed.start : NULL;
  }
  return NULL;
}
