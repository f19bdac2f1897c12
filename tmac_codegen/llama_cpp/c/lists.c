/* The CPU backend has its own list of extra buffer types. It copies that to a public one when a program first asks. */
#include "host.h"

/* A std::vector, as every C++ library lays one out. */
typedef struct {
  void **begin, **end, **capacity;
} vector;

static vector *own_list, *public_list; /* the second only if we had to ask for it before joining */

/* It ends in NULL. */
static void **public_types(void) {
  void **(*listed)(void *) = ggml.backend_reg_get_proc_address(ggml.cpu, "ggml_backend_dev_get_extra_bufts");
  return listed ? listed(ggml.device) : NULL;
}

/* A DLL from MSVC or clang-cl doesn't export the list, so it is found by its contents, if it has any. */
bool find_lists(void) {
  vector *(*exported)(void) = function_in(ggml.library, "_Z39ggml_backend_cpu_get_extra_buffer_typesv");
  if (exported) return (own_list = exported());
  void **types = public_types();
  size_t count = 0;
  while (types && types[count]) count++;
  if (count) public_list = find_vector(ggml.library, types, count + 1);
  if (public_list) own_list = find_vector(ggml.library, types, count);
  return own_list;
}

/* The vector frees its array at exit, so the new one comes from the heap too. */
static void put_first(vector *list, void *type) {
  const size_t count = (size_t)(list->end - list->begin);
  void **longer = needed(allocate_for(ggml.library, (count + 1) * sizeof *longer));
  longer[0] = type;
  if (count) memcpy(longer + 1, list->begin, count * sizeof *longer);
  *list = (vector){.begin = longer, .end = longer + count + 1, .capacity = longer + count + 1};
}

void add_buffer_type(void *type) { put_first(own_list, type); }

void remove_buffer_type(void) {
  own_list->end--;
  memmove(own_list->begin, own_list->begin + 1, (size_t)(own_list->end - own_list->begin) * sizeof(void *));
}

bool publish_buffer_type(void *type) {
  add_buffer_type(type);
  if (public_list) put_first(public_list, type);
  void **types = public_types();
  if (types && types[0] == type) return true;
  remove_buffer_type();
  return false;
}

/* It asks the types after ours, as llama.cpp would go on to. */
void *stock_buffer_type(const tensor *op) {
  tensor *w = op->src[0];
  void *ours = w->buffer, *found = NULL;
  for (void **type = own_list->begin + 1; !found && type < own_list->end; type++) {
    if (!*type) continue;
    w->buffer = ggml.backend_buft_alloc_buffer(*type, 0);
    if (ggml.backend_dev_supports_op(ggml.device, op)) found = *type;
    ggml.backend_buffer_free(w->buffer);
  }
  w->buffer = ours;
  return found ? found : ggml.backend_cpu_buffer_type();
}
