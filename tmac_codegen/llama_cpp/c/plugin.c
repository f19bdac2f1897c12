/* Puts a buffer type first among the extra ones of ggml's CPU backend, as llama.cpp's own repacking is one.
 * There are two ways in: ggml loads this library as a backend, or the system preloads it. */
#include "operations.h"

#ifdef CAN_BE_PRELOADED
#include "preloading.h"
#include "watching.h"
#else
static void note_contact(void) {}
#endif

#ifdef SERVED_TYPES
#include "on_demand.h"
#else
#include "exported.h"
#endif

static bool join(void) {
  fill_hooks(), put_first(own_list, buffer_type);
  if (public_list) put_first(public_list, buffer_type);
  void **types = listed_types();
  return (types && types[0] == buffer_type) || (remove_first(own_list), false);
}

static bool try_to_install(void *cpu) {
  const char *cause;
  note_contact();
  if ((cause = link_to_ggml(cpu)))
    say("not used: this ggml's shared libraries lack %s", cause);
  else if (!find_lists())
    say("not used: this ggml's list of extra buffer types is hidden. On Windows, it needs GGML_CPU_REPACK=ON to be found");
  else if ((cause = learn_slots()))
    say("not used: this ggml's %s are laid out in a way that this release doesn't know", cause);
  else if (!join())
    say("not used: it must be loaded before any model, and before any other plug-in of its kind");
  else
    return library_at(&slot), true; /* the CPU backend now points into this library, which must stay loaded */
  return false;
}

static bool install(void *cpu) {
  static bool tried, installed, told;
  lock();
  if (!tried) tried = true, installed = try_to_install(cpu);
  if (cpu != ggml.cpu && !told)
    told = true, say("the program has two copies of ggml, and only the first runs on our kernels");
  unlock();
  return installed;
}

/* ---- As a backend: GGML_BACKEND_PATH, or ggml_backend_load ---- */

static const char *backend_name(void) { return NAME; }

/* A version, then functions. It has no devices. */
static void *registration(void) {
  static void *table[SLOTS];
  void *probe[SLOTS];
  int name;
  memcpy(probe, stubs, sizeof probe), memcpy(probe, ggml.cpu, sizeof(int));
  if (!LEARN(name, ggml.backend_reg_name(probe), AT(probe))) return NULL;
  for (int i = 1; i < SLOTS; i++) table[i] = i == name ? (void *)backend_name : (void *)decline;
  return memcpy(table, ggml.cpu, sizeof(int));
}

EXPORTED void *ggml_backend_init(void) {
  void *(*cpu)(void) = (void *(*)(void))function_anywhere("ggml_backend_cpu_reg");
  if (cpu) return install(cpu()) ? registration() : NULL;
  note_contact();
  say("not used: ggml's CPU backend is built into the program, and must be a shared library (BUILD_SHARED_LIBS=ON)");
  return NULL;
}
