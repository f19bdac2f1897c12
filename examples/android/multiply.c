/* One call: y = W x, for weights that were packed beforehand and lie at a multiple of tmac_alignment(). */
#include <stdlib.h>

#include "tmac.h"

int multiply(const void *packed, size_t packed_size, int outputs, int inputs, const float *x, float *y) {
  tmac_layer layer;
  int error = tmac_find("w4g32", outputs, inputs, 1, &layer);
  if (error || (error = tmac_bind(&layer, packed, packed_size, NULL, NULL))) return error;
  const size_t size = tmac_workspace_size(&layer, 1);
  void *workspace;
  if (posix_memalign(&workspace, tmac_alignment(), size)) return TMAC_ERROR_SIZE;
  error = tmac_matmul(&layer, x, 1, y, workspace, size, NULL);
  free(workspace);
  return error;
}
