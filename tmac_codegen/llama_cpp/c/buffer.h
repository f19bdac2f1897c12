/* The buffer that llama.cpp loads the matrices into. It is only addresses until a tensor arrives, and each tensor is
 * then mapped from the bundle, packed, or left in the model's file. */
#pragma once
#include "offers.h"
#include "slots.h"
#include "weights.h"

static void *buffer_type[SLOTS];

typedef struct {
  span addresses;
  size_t size;
  weights *first;
  int unset; /* tensors that have yet to arrive */
  bool loading, locking, paging;
  int64_t budget; /* of bytes to pack, where the alternative is the model's own file */
  span file;      /* the mapping that the latest tensor came from */
  tmac_pool *pool;
  const kernels *pool_owner;
} storage;

static fate judge(const tensor *t);

static storage *storage_of(void **buffer) { return buffer[slot.context]; }
static void *get_base(void *buffer) {
  return (void *)round_up((uintptr_t)storage_of(buffer)->addresses.start, HUGE_PAGE);
}

/* An embedding is in our buffer in case it is also the output matrix. If it never was offered as one, it stays raw. */
static bool is_multiplied(const tensor *t) { return strcmp(t->name, EMBEDDING) || offer_of(t); }

static size_t allocated_size(void *type, const tensor *t) {
  (void)type;
  lock();
  offers.open = false;
  weights w = {0};
  const size_t packed = is_multiplied(t) && find_layers(t, &w) ? stride_of(&w) * (size_t)matrices_in(t) : 0;
  unlock();
  return (size_t)most((int64_t)ggml.nbytes(t), (int64_t)packed);
}

static int init_tensor(void *buffer, tensor *t) {
  if (t->view_src) return 0;
  storage *own = storage_of(buffer);
  weights *w = t->extra = needed(malloc(sizeof *w));
  *w = (weights){.tensor = t, .home = t->data, .next = own->first};
  own->first = w, own->unset++;
  return 0;
}

/* llama.cpp has allocated every buffer by now, and locked some if it means to. It never locks an extra one. */
static void begin_loading(storage *own) {
  const int64_t room = free_memory();
  own->loading = true, own->locking = locked_bytes() > offers.locked_before;
  /* A quarter is left for the context. A model that must be paged needs half, for the file's pages too. */
  own->paging = (int64_t)own->size > room;
  own->budget = room - most(room / (own->paging ? 2 : 4), LEAST_LEFT);
}

static void end_loading(storage *own) {
  if (own->pool) own->pool_owner->tmac_pool_destroy(own->pool);
  own->pool = NULL, own->file = (span){0};
}

static bool is_in_file(storage *own, const void *blocks, size_t size) {
  if (holds(own->file, blocks, size)) return true;
  own->file = mapping_around(blocks);
  /* llama.cpp has touched all of it. Were that kept, the peak would be the file plus the largest tensor. */
  if (own->file.start && !own->locking) release_mapped(own->file.start, own->file.size);
  return holds(own->file, blocks, size);
}

/* While a model is paged, its experts are best left to the system, which keeps those that are used most. */
static bool afford(storage *own, const weights *w) {
  const int64_t size = (int64_t)stride_of(w) * matrices_in(w->tensor);
  if (own->locking) return true; /* the file's pages are unlocked in exchange */
  if (size > own->budget || (own->paging && !is_matrix(w->tensor))) return false;
  return own->budget -= size, true;
}

static bool map_matrices(weights *w, const char *blocks) {
  const tensor *t = w->tensor;
  for (int64_t i = 0; i < matrices_in(t); i++) {
    tmac_layer layer = w->alone;
    w->matrices[i] = stored_matrix(t, blocks + (size_t)i * t->nb[2], w->packed_size);
    if (!w->matrices[i] || w->calls->tmac_bind(&layer, w->matrices[i], w->packed_size, NULL, NULL)) return false;
  }
  return true;
}

static fate pack_matrices(storage *own, weights *w, const char *blocks, bool in_file) {
  const tensor *t = w->tensor;
  if ((in_file && !afford(own, w)) || !commit(w->home, stride_of(w) * (size_t)matrices_in(t))) return NO_MEMORY;
  if (in_file) fetch_mapped(blocks, ggml.nbytes(t));
  if (!own->pool && !w->calls->tmac_pool_create(cores(), &own->pool)) own->pool_owner = w->calls;
  for (int64_t i = 0; i < matrices_in(t); i++) {
    char *packed = w->home + (size_t)i * stride_of(w);
    w->matrices[i] = packed;
    if (w->calls->tmac_pack_gguf(&w->shared, t->type, blocks + (size_t)i * t->nb[2], t->nb[2], packed, w->packed_size,
                                 own->pool))
      return UNPACKABLE;
  }
  return PACKED;
}

static void leave_raw(weights *w, const char *blocks, bool in_file) {
  const size_t size = ggml.nbytes(w->tensor);
  forget_contents(w);
  char *borrowed = in_file ? map_again(blocks, size, &w->borrowed) : NULL;
  if (!borrowed) return keep_at_home(w, blocks);
  w->tensor->data = borrowed, w->has_raw = true;
}

static void keep_resident(storage *own, const weights *w) {
  int error = w->has_raw ? lock_in_memory(w->tensor->data, ggml.nbytes(w->tensor)) : 0;
  for (int64_t i = 0; !error && w->matrices && i < matrices_in(w->tensor); i++)
    error = lock_in_memory(w->matrices[i], w->packed_size);
  if (error) say("can't lock all of the weights in memory (error %d): raise `ulimit -l`", error), own->locking = false;
}

static fate load(storage *own, weights *w, const char *blocks) {
  const tensor *t = w->tensor;
  if (!own->loading) begin_loading(own);
  const bool in_file = is_in_file(own, blocks, ggml.nbytes(t));
  fate fate = !is_multiplied(t) || !find_layers(t, w) ? NO_KERNELS : judge(t);
  forget_contents(w);
  if (fate == AWAITED) {
    w->matrices = needed(calloc((size_t)matrices_in(t), sizeof *w->matrices));
    fate = map_matrices(w, blocks) ? MAPPED : pack_matrices(own, w, blocks, in_file);
    offers.target = w->calls->tmac_target(&w->alone);
  }
  if (fate > MAPPED) leave_raw(w, blocks, in_file);
  if (in_file && fate <= MAPPED) fence_off(blocks, ggml.nbytes(t));
  if (in_file) release_mapped(blocks, ggml.nbytes(t));
  if (own->locking) keep_resident(own, w);
  return fate;
}

static void set_tensor(void *buffer, tensor *t, const void *data, size_t offset, size_t size) {
  storage *own = storage_of(buffer);
  weights *w = whole(t)->extra;
  lock();
  if (t->view_src || size != ggml.nbytes(t)) {
    memcpy(writable_bytes(w) + t->view_offs + offset, data, size);
  } else {
    const fate fate = load(own, w, data);
    if (offer_of(t)) offer_of(t)->fate = fate;
  }
  own->unset -= !w->was_set, w->was_set = true;
  if (!own->unset) end_loading(own);
  if (!own->unset && offer_of(t)) announce();
  unlock();
}

static void get_tensor(void *buffer, const tensor *t, void *data, size_t offset, size_t size) {
  (void)buffer;
  read_bytes(whole(t)->extra, data, t->view_offs + offset, size);
}

static void fill_tensor(void *buffer, tensor *t, uint8_t value, size_t offset, size_t size) {
  (void)buffer;
  memset(writable_bytes(whole(t)->extra) + t->view_offs + offset, value, size);
}

static void clear_buffer(void *buffer, uint8_t value) {
  for (weights *w = storage_of(buffer)->first; w; w = w->next)
    fill_tensor(buffer, w->tensor, value, 0, ggml.nbytes(w->tensor));
}

/* The tensors may be gone already. */
static void free_buffer(void *buffer) {
  storage *own = storage_of(buffer);
  end_loading(own);
  for (weights *w; (w = own->first); free(w)) own->first = w->next, forget_contents(w);
  unmap(own->addresses), free(own);
}

static void *allocate(void *type, size_t size) {
  const span addresses = reserve(size);
  if (!addresses.start) return NULL;
  storage *own = needed(malloc(sizeof *own));
  *own = (storage){.addresses = addresses, .size = size};
  void **buffer = ggml.backend_cpu_buffer_from_ptr(addresses.start, size);
  memset(buffer, 0, (size_t)slot.type * sizeof *buffer);
  buffer[slot.type] = type, buffer[slot.context] = own;
  buffer[slot.base] = (void *)get_base, buffer[slot.init_tensor] = (void *)init_tensor;
  buffer[slot.set] = (void *)set_tensor, buffer[slot.get] = (void *)get_tensor, buffer[slot.fill] = (void *)fill_tensor;
  buffer[slot.clear] = (void *)clear_buffer, buffer[slot.free] = (void *)free_buffer;
  return buffer;
}

static const char *buffer_type_name(void) { return "CPU_" NAME; }
static size_t alignment(void) { return ALIGNMENT; }

/* It has no `is_host`: with that, llama.cpp would read a file straight into the buffer, and never call set_tensor. */
static void fill_buffer_type(object *extra) {
  buffer_type[slot.type_name] = (void *)buffer_type_name, buffer_type[slot.alignment] = (void *)alignment;
  buffer_type[slot.allocate] = (void *)allocate, buffer_type[slot.allocated_size] = (void *)allocated_size;
  place_on_cpu(buffer_type, extra);
}
