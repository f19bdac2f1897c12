/* The lines that say what runs where. */
#include "load.h"

static const char *const REASONS[FATES] = {
    [AWAITED] = "not loaded",
    [NO_KERNELS] = "no kernels",
    [FAILED_TRIAL] = "a trial product differed",
    [SLOWER_FOR_A_TOKEN] = "it was faster for one token",
    [SLOWER_FOR_A_PROMPT] = "it was faster for a prompt",
    [FOR_THE_GPU] = "the GPU runs its prompts",
    [NO_MEMORY] = "too little free memory",
    [UNPACKABLE] = "a scale can't be packed",
};

const char *reason_for(fate fate) { return REASONS[fate]; }

/* The name of a GPU, or NULL. */
static const char *any_gpu(void) {
  for (size_t i = 0; i < device_count(); i++)
    if (ggml.backend_dev_host_buffer_type(ggml.backend_dev_get(i)))
      return ggml.backend_dev_name(ggml.backend_dev_get(i));
  return NULL;
}

void report_no_offers(void) {
  if (any_gpu())
    say("not used: the weights are on %s, or kept ready for it to run prompts. With --no-host, the CPU's share runs "
        "on our kernels, prompts and all. With --device none, everything does.", any_gpu());
  else
    say("not used: the program offered no matrices, as with --no-repack or every layer on a GPU");
}

/* llama.cpp loads a projector apart from its model, and offers none of it. Its encoders' names begin "v." and "a.". */
void report_if_projector(const tensor *t) {
  static atomic_bool told;
  if ((strncmp(t->name, "v.", 2) && strncmp(t->name, "a.", 2)) || atomic_exchange(&told, true)) return;
  say("also left to llama.cpp: the projector's %.1f MB (not offered)", ggml.backend_buffer_get_size(t->buffer) / 1e6);
}

void report(load *model) {
  if (!model->count || atomic_exchange(&model->reported, true)) return;
  double bytes[FATES][MOST_TYPES] = {{0}}, total = 0, ours = 0, mapped = 0, spent = 0;
  for (const offer *each = model->offers; each < model->offers + model->count; each++) {
    const double size = each->multiplied ? (double)ggml.nbytes(&each->matrix) : 0;
    bytes[each->fate][each->matrix.type] += size;
    total += size;
    if (each->fate <= MAPPED) ours += size;
    if (each->fate == MAPPED) mapped += size;
    if (each->fate == PACKED) spent += (double)each->added_bytes;
  }
  if (!total) return report_no_offers();
  line text = {0};
  add(&text, "%.1f%% of the bytes of the %s matrices run on its %s%skernels", 100 * ours / total,
      any_gpu() ? "CPU's" : "model's", ours ? model->target : "", ours ? " " : "");
  if (mapped) add(&text, ", and %.1f%% are mapped from the bundle", 100 * mapped / total);
  if (spent) add(&text, ", which spend %.1f MB of free memory on faster layouts", spent / 1e6);
  const char *before = ". Left to llama.cpp: ";
  for (int fate = AWAITED; fate < FATES; fate++)
    for (int type = 0; type < MOST_TYPES; type++)
      if (bytes[fate][type]) {
        add(&text, "%s%.1f%% in %s (%s)", before, 100 * bytes[fate][type] / total, name_of(type).text, REASONS[fate]);
        before = ", ";
      }
  say("%s", text.text);
}
