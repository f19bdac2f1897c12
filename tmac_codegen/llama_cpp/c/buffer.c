/* The buffer that llama.cpp loads the matrices into. It is only addresses until a tensor arrives, and each tensor is
 * then mapped from the bundle, packed, left in the model's file, or moved to a buffer of llama.cpp's. */
#include "buffer.h"

static void *buffer_type[SLOTS];

typedef struct {
  span addresses, stored_file;
  size_t size;
  span narrowed; /* addresses for the tensors that are packed in their true formats */
  size_t narrowed_size;
  load *model;
  weights *first;
  atomic_bool held; /* while a tensor arrives */
  int unset;        /* tensors that have yet to */
  bool loading, locking, cannot_lock, paging;
  int64_t budget; /* of bytes to pack, where the alternative is the model's own file */
  span file;      /* the mapping that the latest tensor came from */
  enum { UNTRIED, PASSED, FAILED } trials[MOST_TYPES];
  tmac_pool *pool;
  const kernels *pool_owner;
} storage;

static storage *storage_of(void **buffer) { return buffer[slot.context]; }

/* ---- Loading ---- */

/* llama.cpp has allocated every buffer by now, and locked some if it means to. It never locks an extra one. */
static void begin_loading(storage *own) {
  const int64_t room = free_memory();
  own->loading = true;
  own->locking = locked_bytes((span){0}) > own->model->locked_before;
  /* A quarter is left for the context. A model that must be paged needs half, for the file's pages too. */
  own->paging = (int64_t)own->size > room;
  own->budget = room - most(room / (own->paging ? 2 : 4), LEAST_LEFT);
}

static void end_loading(storage *own) {
  if (own->pool) own->pool_owner->tmac_pool_destroy(own->pool);
  own->pool = NULL;
  own->file = (span){0};
  end_load(own->model);
}

static bool is_in_file(storage *own, const void *blocks, size_t size) {
  if (holds(own->file, blocks, size)) return true;
  own->file = mapping_around(blocks);
  if (!own->file.start) return false;
  own->locking |= locked_bytes(own->file) > own->model->locked_before;
  /* llama.cpp has touched all of it. Were that kept, the peak would be the file plus the largest tensor. */
  if (!own->locking) release_mapped(own->file.start, own->file.size, false);
  return holds(own->file, blocks, size);
}

/* While a model is paged, its experts are best left to the system, which keeps those that are used most. */
static bool afford(storage *own, const weights *w) {
  if (own->locking) return true; /* the file's pages are unlocked in exchange */
  if ((int64_t)packed_bytes(w) > own->budget || (own->paging && !is_matrix(w->tensor))) return false;
  own->budget -= (int64_t)packed_bytes(w);
  return true;
}

/* Narrowed tensors lie side by side. In their own places, huge pages would fill the room that each leaves. */
static char *place_for(storage *own, const weights *w) {
  if (!w->is_narrowed || w->was_set) return w->home;
  if (!own->narrowed.start) own->narrowed = reserve(own->size);
  if (!own->narrowed.start) return w->home;
  char *place = (char *)round_up((uintptr_t)own->narrowed.start, HUGE_PAGE) + own->narrowed_size;
  own->narrowed_size += packed_bytes(w);
  return place;
}

static fate pack(storage *own, weights *w, const char *blocks, bool in_file, const offer *offered) {
  const tensor *t = w->tensor;
  if (!find_layers(w, own->model)) return NO_KERNELS;
  if (own->trials[t->type] == UNTRIED) own->trials[t->type] = own->model->on_trial || gives_stock_answers(w) ? PASSED : FAILED;
  if (own->trials[t->type] == FAILED) return FAILED_TRIAL;
  narrow_layers(w, own->model, blocks);
  if (offered) race_matrix_unit(w, blocks);
  const fate raced = offered ? race_products(w, blocks, offered->stock_type) : PACKED;
  if (is_slower(raced)) return raced;
  own->model->target = w->calls->tmac_target(&w->alone);
  if (use_stored(w, own->stored_file, blocks)) return MAPPED;
  if (in_file && !afford(own, w)) return NO_MEMORY;
  char *place = place_for(own, w);
  if (!commit(place, packed_bytes(w))) return NO_MEMORY;
  if (in_file) fetch_mapped(blocks, ggml.nbytes(t));
  if (!own->pool && !w->calls->tmac_pool_create(cores(), &own->pool)) own->pool_owner = w->calls;
  for (size_t i = 0; i < (size_t)matrices_in(t); i++)
    if (packer_of(w)(&w->shared, t->type, blocks + i * t->nb[2], t->nb[2], place + i * w->stride, w->packed_size, own->pool))
      return UNPACKABLE;
  w->packed = place;
  return PACKED;
}

static void keep_resident(storage *own, const weights *w) {
  const tensor *t = w->tensor;
  const int error = w->packed ? lock_in_memory(w->packed, packed_bytes(w) - w->stride + w->packed_size)
                              : lock_in_memory(t->data, ggml.nbytes(t));
  if (error) say("can't lock all of the weights in memory (error %d): raise the limit, as with `ulimit -l`", error);
  own->cannot_lock = error;
}

static void receive(storage *own, weights *w, const char *blocks) {
  const tensor *t = w->tensor;
  if (!own->loading) begin_loading(own);
  const bool in_file = is_in_file(own, blocks, ggml.nbytes(t));
  forget_contents(w);
  const offer *offered = w->was_set ? NULL : awaited_offer(own->model, t);
  const fate fate = pack(own, w, blocks, in_file, offered);
  const bool moved = is_slower(fate) && move_to_stock(w, blocks, offered->stock_type);
  if (moved) own->budget -= (int64_t)ggml.nbytes(t);
  if (!w->packed && !moved) leave_raw(w, blocks, in_file);
  if (is_slower(fate) && !moved) show_as_plain(w);
  if (in_file) release_mapped(blocks, ggml.nbytes(t), w->packed || moved);
  if (own->locking && !own->cannot_lock && !moved) keep_resident(own, w);
  if (!w->was_set) settle(own->model, t, fate);
}

/* ---- A buffer's functions ---- */

static void *get_base(void *buffer) { return (void *)round_up((uintptr_t)storage_of(buffer)->addresses.start, HUGE_PAGE); }

static int init_tensor(void *buffer, tensor *t) {
  if (t->view_src) return 0;
  storage *own = storage_of(buffer);
  weights *w = t->weights = needed(malloc(sizeof *w));
  *w = (weights){.tensor = t, .home = t->data, .next = own->first};
  own->first = w;
  own->unset++;
  return 0;
}

static void set_tensor(void *buffer, tensor *t, const void *data, size_t offset, size_t size) {
  storage *own = storage_of(buffer);
  weights *w = whole(t)->weights;
  lock(&own->held);
  if (t->view_src || size != ggml.nbytes(t))
    memcpy(writable_bytes(w) + t->view_offs + offset, data, size);
  else
    receive(own, w, data);
  if (!w->was_set) own->unset--;
  w->was_set = true;
  if (!own->unset) {
    end_loading(own);
    report(own->model);
  }
  unlock(&own->held);
}

static void get_tensor(void *, const tensor *t, void *data, size_t offset, size_t size) {
  read_bytes(whole(t)->weights, data, t->view_offs + offset, size);
}

static void fill_tensor(void *, tensor *t, uint8_t value, size_t offset, size_t size) {
  memset(writable_bytes(whole(t)->weights) + t->view_offs + offset, value, size);
}

static void clear_buffer(void *buffer, uint8_t value) {
  for (weights *w = storage_of(buffer)->first; w; w = w->next)
    if (!w->stock_buffer) memset(writable_bytes(w), value, ggml.nbytes(w->tensor));
}

/* The tensors may be gone already. */
static void free_buffer(void *buffer) {
  storage *own = storage_of(buffer);
  end_loading(own);
  for (weights *w = own->first, *next; w; w = next) {
    next = w->next;
    forget_contents(w);
    ggml.backend_buffer_free(w->stock_buffer);
    free(w);
  }
  free_load(own->model);
  unmap(own->stored_file);
  unmap(own->narrowed);
  unmap(own->addresses);
  free(own);
}

/* ---- The buffer type's ---- */

static void *allocate(void *type, size_t size) {
  const span addresses = reserve(size);
  if (!addresses.start) return NULL;
  storage *own = needed(malloc(sizeof *own));
  *own = (storage){.addresses = addresses, .size = size, .model = take_load(), .stored_file = map_stored_file()};
  void **buffer = ggml.backend_cpu_buffer_from_ptr(addresses.start, size);
  memset(buffer, 0, (size_t)slot.type * sizeof *buffer);
  buffer[slot.type] = type;
  buffer[slot.context] = own;
  buffer[slot.base] = get_base;
  buffer[slot.init_tensor] = init_tensor;
  buffer[slot.set] = set_tensor;
  buffer[slot.get] = get_tensor;
  buffer[slot.fill] = fill_tensor;
  buffer[slot.clear] = clear_buffer;
  buffer[slot.free] = free_buffer;
  return buffer;
}

static size_t allocated_size(void *, tensor *t) {
  weights w = {.tensor = t};
  plan_spending(current_load());
  return (size_t)most((int64_t)ggml.nbytes(t), find_layers(&w, current_load()) ? (int64_t)packed_bytes(&w) : 0);
}

static const char *buffer_type_name(void) { return "CPU_" NAME; }
static size_t alignment(void) { return ALIGNMENT; }

/* It has no `is_host`: with that, llama.cpp would read a file straight into the buffer, and never call set_tensor. */
void *make_buffer_type(object *hooks) {
  buffer_type[slot.type_name] = buffer_type_name;
  buffer_type[slot.alignment] = alignment;
  buffer_type[slot.allocate] = allocate;
  buffer_type[slot.allocated_size] = allocated_size;
  buffer_type[slot.device] = ggml.device;
  buffer_type[slot.extra] = hooks;
  return buffer_type;
}

bool is_ours(const tensor *t) {
  return t && whole(t)->buffer && ggml.backend_buffer_get_type(whole(t)->buffer) == buffer_type;
}

const weights *packed_weights(const tensor *t) {
  const weights *w = is_ours(t) ? whole(t)->weights : NULL;
  return w && w->packed && t->type == w->tensor->type ? w : NULL;
}
