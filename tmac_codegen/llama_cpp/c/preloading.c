/* The way in that LD_PRELOAD gives. Nothing of ours runs in a process that never makes this one call. */
#define _GNU_SOURCE
#include <dlfcn.h>

#include "system.h"

bool join(void *cpu); /* in plugin.c */
EXPORTED void *ggml_backend_reg_get_proc_address(void *backend, const char *name);

/* ggml's own function, from the libraries that the backend's or the caller's needs. RTLD_NEXT alone would miss those
 * that Python has loaded. */
static void *stock_function(const char *name, const void *backend, const void *caller) {
  const void *near[] = {backend, caller};
  for (size_t i = 0; i < COUNT(near); i++) {
    void *found = function_in(library_at(near[i]), name);
    if (found && found != (void *)ggml_backend_reg_get_proc_address) return found;
  }
  return dlsym(RTLD_NEXT, name);
}

/* llama.cpp asks for the extra buffer types through this public call, whichever way it was built or loaded. */
EXPORTED void *ggml_backend_reg_get_proc_address(void *backend, const char *name) {
  const void *caller = __builtin_return_address(0);
  void *(*stock)(void *, const char *) = stock_function(__func__, backend, caller);
  const char *(*called)(void *) = stock_function("ggml_backend_reg_name", backend, caller);
  if (called && !strcmp(called(backend), "CPU")) join(backend);
  return stock ? stock(backend, name) : NULL;
}
