/* The matrices that llama.cpp offered as it loaded the latest model, and the line that says what became of them. */
#pragma once
#include "ggml.h"

#define EMBEDDING "token_embd.weight"

enum { LEAST_LEFT = 512 << 20 }; /* of the free memory, for the context */

typedef enum { PACKED, MAPPED, AWAITED, NO_KERNELS, FAILED_TRIAL, FOR_THE_GPU, NO_MEMORY, UNPACKABLE, FATES } fate;

static const char *const REASONS[FATES] = {
    [AWAITED] = "not loaded",
    [NO_KERNELS] = "no kernels",
    [FAILED_TRIAL] = "a trial product differed",
    [FOR_THE_GPU] = "the GPU runs its prompts",
    [NO_MEMORY] = "too little free memory",
    [UNPACKABLE] = "a scale can't be packed",
};

typedef struct {
  tensor matrix;
  fate fate;
} offer;

static struct {
  offer *all;
  size_t count;
  int64_t locked_before; /* to tell whether llama.cpp locks this model in memory */
  int64_t room;          /* for more tensors in our buffer; buffer.h decides which of them to pack */
  const char *target;
  atomic_bool open;      /* Offers come in one run. `--fit` makes several runs, and only the last is loaded. */
  atomic_bool unsaid, ever;
} offers;

static void open_offers(void) {
  if (offers.open && offers.unsaid) return;
  offers.count = 0, offers.locked_before = locked_bytes();
  /* A tensor may need addresses for its place and for a second mapping. With no memory to pack any, stock decides. */
  offers.room = free_memory() < LEAST_LEFT ? 0 : (free_addresses() - LEAST_LEFT) / 2;
  offers.open = offers.unsaid = offers.ever = true;
}

static offer *offer_of(const tensor *w) {
  for (offer *each = offers.all; each < offers.all + offers.count; each++)
    if (!strcmp(each->matrix.name, w->name)) return each;
  return NULL;
}

static void note_offer(const tensor *w, fate fate) {
  offer *found = offer_of(w);
  if (!found) {
    offers.all = needed(realloc(offers.all, ++offers.count * sizeof *offers.all));
    found = &offers.all[offers.count - 1];
  }
  *found = (offer){*w, fate};
}

static bool awaits_any(void) {
  for (size_t i = 0; i < offers.count; i++)
    if (offers.all[i].fate == AWAITED) return true;
  return false;
}

/* The name of a GPU, or NULL. */
static const char *any_gpu(void) {
  for (size_t i = 0; i < device_count(); i++)
    if (ggml.backend_dev_host_buffer_type(ggml.backend_dev_get(i)))
      return ggml.backend_dev_name(ggml.backend_dev_get(i));
  return NULL;
}

static void say_nothing_was_offered(void) {
  if (any_gpu())
    say("not used: the weights are on %s, or kept ready for it to run prompts. With --no-host, the CPU's share runs "
        "on our kernels, prompts and all. With --device none, everything does.", any_gpu());
  else
    say("not used: the program offered no matrices, as with --no-repack, every layer on a GPU, or ollama's own engine");
}

static void announce(void) {
  if (!atomic_exchange(&offers.unsaid, false)) return;
  if (!offers.count) return say_nothing_was_offered();
  double shares[FATES][MOST_TYPES] = {{0}}, total = 0, ours = 0, mapped = 0;
  for (const offer *each = offers.all; each < offers.all + offers.count; each++) {
    const double bytes = (double)ggml.nbytes(&each->matrix);
    shares[each->fate][each->matrix.type] += bytes, total += bytes;
    ours += each->fate <= MAPPED ? bytes : 0, mapped += each->fate == MAPPED ? bytes : 0;
  }
  line text = {0};
  add(&text, "%.1f%% of the bytes of the %s matrices run on its %s%skernels", 100 * ours / total,
      any_gpu() ? "CPU's" : "model's", ours ? offers.target : "", ours ? " " : "");
  if (mapped) add(&text, ", and %.1f%% are mapped from the bundle", 100 * mapped / total);
  const char *before = ". Left to llama.cpp: ";
  for (int fate = AWAITED; fate < FATES; fate++)
    for (int type = 0; type < MOST_TYPES; type++)
      if (shares[fate][type]) {
        const double share = 100 * shares[fate][type] / total;
        add(&text, "%s%.1f%% in %s (%s)", before, share, name_of(type).text, REASONS[fate]);
        before = ", ";
      }
  say("%s", text.text);
}
