/* The way in that LD_PRELOAD gives, on Linux. */
#pragma once
#include "slots.h"

static bool install(void *cpu);

/* ollama has its own copy of the call below built in, but it loads the CPU backend and this variable's as libraries. */
__attribute__((constructor)) static void ask_ollama_to_load_us(void) {
  Dl_info own;
  if (!strcmp(program_invocation_short_name, "ollama") && dladdr(&slot, &own))
    setenv("GGML_BACKEND_PATH", own.dli_fname, 0);
}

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
  void *(*stock)(void *, const char *) = (void *(*)(void *, const char *))stock_function(__func__, backend, caller);
  const char *(*called)(void *) = (const char *(*)(void *))stock_function("ggml_backend_reg_name", backend, caller);
  if (called && !strcmp(called(backend), "CPU")) install(backend);
  return stock ? stock(backend, name) : NULL;
}
