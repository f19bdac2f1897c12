#include "kernels.h"
#include "kernels_digest.h" /* from building.py */

#define X(name) .name = name,
static const kernels LINKED = {KERNEL_CALLS(X)};

bool has_kernels(const tensor *w) {
  tmac_layer layer;
  return !tmac_find(name_of(w->type).text, w->ne[1], w->ne[0], 1, &layer);
}

const kernels *kernels_for(const tensor *, const char *, const load *) { return &LINKED; }
const kernels *kernels_for_attention(const char *, const tensor *, const tensor *) { return &LINKED; }

bool add_kernels_folder(line *path) {
  add_cache_folder(path);
  if (!*path->text) return false;
  add(path, "/bundle-" KERNELS_DIGEST);
  return true;
}
