/* Two of the CPU backend's private functions, which a DLL from MSVC or clang-cl doesn't export, and how to do without. */
#pragma once
#include "ggml.h"

enum { SPINS = 4000, MOST_EXTRA_TYPES = 16 };

/* Waits for all the threads that compute an operation. Ours counts them in the result's padding, which starts as zeros. */
static void wait_for_all(tensor *op, int threads, void *threadpool) {
  if (ggml.barrier) return ggml.barrier(threadpool);
  atomic_int *arrived = (atomic_int *)op->padding, *round = arrived + 1;
  const int this_round = *round;
  if (++*arrived == threads) return (void)(*arrived = 0, ++*round);
  for (int spins = 0; *round == this_round;)
    if (spins < SPINS)
      spins++;
    else
      give_way();
}

/* The public call's list, which ends in NULL. The backend makes it from its own, the first time that anything asks. */
static void **listed_types(void) {
  void **(*listed)(void *) =
      (void **(*)(void *))ggml.backend_reg_get_proc_address(ggml.cpu, "ggml_backend_dev_get_extra_bufts");
  return listed ? listed(ggml.device) : NULL;
}

/* The backend's own list, and the public one if we had to ask for it before joining. */
static buffer_types *own_list, *public_list;

#ifdef _WIN32
/* The one vector among the backend's variables that holds just these, or NULL. */
static buffer_types *vector_of(void **types, size_t count) {
  buffer_types *found = NULL;
  span section;
  for (int which = 0; (section = variables_of(ggml.library, which)).start; which++)
    for (char *at = section.start; holds(section, at, sizeof *found); at += sizeof(void *)) {
      buffer_types *each = (buffer_types *)at;
      void *contents[MOST_EXTRA_TYPES];
      const size_t size = count * sizeof *contents;
      if ((uintptr_t)each->end - (uintptr_t)each->begin != size || (uintptr_t)each->capacity - (uintptr_t)each->end > sizeof contents ||
          !try_to_read(contents, each->begin, size) || memcmp(contents, types, size))
        continue;
      if (found) return NULL;
      found = each;
    }
  return found;
}

/* An empty list looks like any other zeros. */
static void search_for_lists(void) {
  void **types = listed_types();
  size_t count = 0;
  while (types && types[count]) count++;
  if (count && count < MOST_EXTRA_TYPES && (public_list = vector_of(types, count + 1))) own_list = vector_of(types, count);
}
#else
static void search_for_lists(void) {}
#endif

static bool find_lists(void) {
  buffer_types *(*exported)(void) =
      (buffer_types *(*)(void))function_in(ggml.library, "_Z39ggml_backend_cpu_get_extra_buffer_typesv");
  if (exported)
    own_list = exported();
  else
    search_for_lists();
  return own_list;
}
