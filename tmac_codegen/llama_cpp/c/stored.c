/* A tensor is found by its name, and used only if the model's bytes and the packed ones are those that were exported.
 * So a fine-tune never gets another's weights, and a damaged file or another export's is ignored. */
#include "checksums.h"
#include "weights.h"

typedef struct {
  const char *name;
  size_t offset, stride; /* of its matrices in the file */
  uint32_t source_crc, packed_crc;
} stored;

static const stored STORED[] = {
#include "stored_tensors.h" /* from stored_tensors.py */
    {0}};

span map_stored_file(void) { return STORED->name ? map_file_beside(STORED, STORED_NAME) : (span){0}; }

static uint32_t crc_of_mapped(const char *data, size_t size) {
  fetch_mapped(data, size);
  return crc_add(0, data, size);
}

bool use_stored(weights *w, span file, const char *blocks) {
  const tensor *t = w->tensor;
  const stored *found = STORED;
  while (found->name && strcmp(found->name, t->name)) found++;
  const size_t size = found->stride * (size_t)(matrices_in(t) - 1) + w->packed_size;
  if (!found->name || found->offset + size > file.size) return false;
  const char *packed = file.start + found->offset;
  tmac_layer layer = w->alone;
  if (w->calls->tmac_bind(&layer, packed, w->packed_size, NULL, NULL)) return false; /* another layout or shape */
  if (crc_of_mapped(blocks, ggml.nbytes(t)) != found->source_crc || crc_of_mapped(packed, size) != found->packed_crc)
    return false;
  w->packed = packed;
  w->stride = found->stride;
  return true;
}
