#include "host.h"
#include "kernels.h"

#define EMBEDDING "token_embd.weight"

/* Those in progress, the latest first. `held` guards the list, and the offers of a load that has no buffer. */
static load *loads;
static atomic_bool held, any_offer;

static load *find_current(void) {
  lock(&held);
  load *found = loads;
  while (found && found->thread != this_thread()) found = found->next;
  unlock(&held);
  return found;
}

void end_load(load *model) {
  lock(&held);
  load **place = &loads;
  while (*place && *place != model) place = &(*place)->next;
  if (*place) *place = model->next;
  unlock(&held);
}

void free_load(load *model) {
  end_load(model);
  free(model->offers);
  free(model);
}

void abandon_load(void) {
  load *last = find_current();
  if (last && !last->has_buffer) free_load(last);
}

load *begin_load(void) {
  abandon_load();
  load *model = needed(malloc(sizeof *model));
  /* A tensor may need addresses for its place and for a second mapping. With no memory to pack any, stock decides. */
  const int64_t room = free_memory() < LEAST_LEFT ? 0 : (free_addresses() - LEAST_LEFT) / 2;
  *model = (load){.locked_before = locked_bytes((span){0}), .room = room, .thread = this_thread()};
  lock(&held);
  model->next = loads;
  loads = model;
  unlock(&held);
  return model;
}

load *current_load(void) {
  load *model = find_current();
  return model && !model->reported ? model : begin_load();
}

static load *load_with_no_buffer(void) {
  load *model = current_load();
  return model->has_buffer ? begin_load() : model;
}

load *take_load(void) {
  load *model = load_with_no_buffer();
  lock(&held);
  model->has_buffer = true;
  unlock(&held);
  return model;
}

/* ---- Offers ---- */

/* whisper.cpp's tensors have no names, but those of one type and shape can stand in for one another. */
static bool is_offer_of(const offer *o, const tensor *t) {
  const tensor *m = &o->matrix;
  return m->type == t->type && !memcmp(m->ne, t->ne, sizeof t->ne) && (!*m->name || !strcmp(m->name, t->name));
}

offer *find_offer(const load *model, const tensor *t) {
  for (size_t i = 0; i < model->count; i++)
    if (is_offer_of(&model->offers[i], t)) return &model->offers[i];
  return NULL;
}

/* A GPU copies weights over from plain memory to run a prompt, and can't from ours or llama.cpp's repacked ones. Where
 * it has a host buffer type, llama.cpp prefers that to us, and so offers us nothing unless the user turned it or the GPU
 * off. Metal has none. */
static bool is_wanted_by_gpu(const tensor *op) {
  for (size_t i = 0; i < device_count(); i++) {
    void *device = ggml.backend_dev_get(i);
    if (!ggml.backend_dev_host_buffer_type(device) && ggml.backend_dev_offload_op(device, op)) return true;
  }
  return false;
}

/* Not one whose rows may be looked up, which llama.cpp's own extra buffers can't do. */
bool can_change_buffers(const tensor *t) { return *t->name && strcmp(t->name, EMBEDDING); }

/* A race needs the tensor's bytes and its kernels, which come later. Most tensors can still go to stock's buffer then. */
static fate consider(load *model, const tensor *op, offer *made) {
  const tensor *w = op->src[0];
  const int64_t size = (int64_t)ggml.nbytes(w);
  if (!ggml.is_quantized(w->type) || !has_kernels(w)) return NO_KERNELS;
  made->stock_type = stock_buffer_type(op);
  if (made->stock_type == ggml.backend_cpu_buffer_type() && is_wanted_by_gpu(op)) return FOR_THE_GPU;
  const fate raced = made->multiplied && !can_change_buffers(w) ? fate_so_far(w->type, made->stock_type) : PACKED;
  if (is_slower(raced)) return raced;
  if (size > model->room) return NO_MEMORY;
  model->room -= size;
  return AWAITED;
}

/* The last load may have ended unseen, if it failed or we took nothing. But each model of llama.cpp's has one
 * embedding, and names for all its tensors. */
static bool is_of_another_model(const load *model) {
  for (size_t i = 0; i < model->count; i++)
    if (!*model->offers[i].matrix.name || !strcmp(model->offers[i].matrix.name, EMBEDDING)) return true;
  return false;
}

/* llama.cpp offers its embedding again if that is the output matrix too. whisper.cpp multiplies by it without saying so. */
bool accept_offer(const tensor *op) {
  const tensor *w = op->src[0];
  const bool is_table = is_op(op, "GET_ROWS"), is_embedding = is_table && !strcmp(w->name, EMBEDDING);
  if (is_table ? *w->name && !is_embedding : !is_op(op, "MUL_MAT") && !is_op(op, "MUL_MAT_ID")) return false;
  any_offer = true;
  load *model = load_with_no_buffer();
  if (is_embedding && is_of_another_model(model)) model = begin_load();
  offer made = {.matrix = *w, .multiplied = !is_embedding};
  made.fate = consider(model, op, &made);
  lock(&held);
  offer *place = *w->name ? find_offer(model, w) : NULL;
  if (!place) {
    model->offers = needed(realloc(model->offers, (model->count + 1) * sizeof *model->offers));
    place = &model->offers[model->count++];
  }
  *place = made;
  unlock(&held);
  return made.fate == AWAITED;
}

bool is_multiplied(const load *model, const tensor *t) {
  if (strcmp(t->name, EMBEDDING)) return true;
  const offer *found = find_offer(model, t);
  return found && found->multiplied && found->fate <= AWAITED;
}

offer *awaited_offer(const load *model, const tensor *t) {
  for (size_t i = 0; i < model->count; i++)
    if (model->offers[i].fate == AWAITED && is_offer_of(&model->offers[i], t)) return &model->offers[i];
  return NULL;
}

void settle(load *model, const tensor *t, fate fate) {
  offer *found = awaited_offer(model, t);
  if (found) found->fate = fate;
}

static bool awaits_any(const load *model) {
  for (size_t i = 0; i < model->count; i++)
    if (model->offers[i].fate == AWAITED) return true;
  return false;
}

/* A load from which we took nothing has no end that we see, so it is reported when its weights are first used. */
void note_stock_weights(const tensor *t) {
  if (!atomic_exchange(&any_offer, true)) report_no_offers();
  report_if_projector(t);
  lock(&held);
  for (load *each = loads; each; each = each->next)
    if (!each->has_buffer && !each->reported && !awaits_any(each) && find_offer(each, t)) report(each);
  unlock(&held);
}
