/* Puts a buffer type first among the extra ones of ggml's CPU backend, as llama.cpp's own repacking is one.
 * There are two ways in: ggml loads this library as a backend, or Linux preloads it (preloading.c). */
#include "operations.h"

static bool try_to_join(void *cpu) {
  const char *cause;
  if ((cause = link_to_ggml(cpu)))
    say("not used: this ggml's shared libraries lack %s", cause);
  else if (!find_lists())
    say("not used: this ggml's list of extra buffer types is hidden. On Windows, it needs GGML_CPU_REPACK=ON to be found");
  else if ((cause = learn_slots()))
    say("not used: this ggml's %s are laid out in a way that this release doesn't know", cause);
  else if (!publish_buffer_type(make_buffer_type(make_hooks())))
    say("not used: it must be loaded before any model, and before any other plug-in of its kind");
  else
    return true;
  return false;
}

bool join(void *cpu) {
  static atomic_bool held, told;
  static _Atomic uintptr_t joiner; /* whose own calls to ggml may come back here, through preloading.c */
  static bool joined;
  if (joiner == this_thread()) return false;
  lock(&held);
  joiner = this_thread();
  if (!ggml.cpu) joined = try_to_join(cpu);
  if (joined) library_at(&joined); /* the CPU backend now points into this library */
  joiner = 0;
  unlock(&held);
  if (cpu != ggml.cpu && !atomic_exchange(&told, true))
    say("the program has two copies of ggml, and only the first runs on our kernels");
  return joined;
}

/* For GGML_BACKEND_PATH and ggml_backend_load. Several CPU backends may be loaded, and only the registry knows which
 * is in use. */
EXPORTED void *ggml_backend_init(void) {
  void *(*registered)(const char *) = function_anywhere("ggml_backend_reg_by_name");
  void *cpu = registered ? registered("CPU") : NULL;
  if (cpu) return join(cpu) ? backend_with_no_devices() : NULL;
  say("not used: it needs ggml as shared libraries (BUILD_SHARED_LIBS=ON), with the CPU backend loaded first");
  return NULL;
}
