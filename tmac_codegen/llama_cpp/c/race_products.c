/* Our product with a format, against llama.cpp's with the same weights in the buffer that it would have chosen.
 * And ours on the cores, against ours on a matrix unit. */
#include "race.h"
#include "weights.h"

enum { LEAST_INPUTS = 1024, WEIGHTS = 4 << 20, OUTPUT_UNIT = 64 };

typedef struct {
  const weights *w;
  const char *blocks;
  void *stock_type; /* or NULL, for the matrix unit */
} subject;

typedef struct {
  const kernels *calls;
  tmac_product product;
  const float *x;
  char *workspace;
  size_t size;
} our_work;

static void run_our_work(void *work) {
  const our_work *own = work;
  if (own->calls->tmac_group_start(&own->product, 1, own->x, own->product.layer->inputs, own->workspace, own->size)) return;
  for (int64_t step = 0; step < own->calls->tmac_group_steps(own->workspace); step++)
    while (own->calls->tmac_group_task(own->workspace, step, 0)) continue;
}

/* Both sides share the tokens and the result. The challenger is `other`, or else llama.cpp. */
static verdict race_with(meeting *held, const kernels *calls, const tmac_layer *layer, const tmac_layer *other, tensor *stock) {
  const size_t size = calls->tmac_group_workspace_size(layer, 1, PROMPT_TOKENS);
  const size_t floats = (size_t)(layer->inputs + layer->outputs) * (PROMPT_TOKENS + 1);
  void *context = ggml.init((context_settings){.size = floats * sizeof(float) + (1 << 16)});
  char *room = needed(malloc(size + ALIGNMENT));
  our_work works[HEATS], others[HEATS];
  contender ours = {.run = run_our_work}, theirs = {.run = other ? run_our_work : run_stock_work};
  for (int heat = 0; heat < HEATS; heat++) {
    tensor *x = ggml.new_tensor_2d(context, TYPE_F32, layer->inputs, tokens_in(heat)), *y = ggml.mul_mat(context, stock, x);
    fill_with_noise(x->data, x->ne[0] * x->ne[1], &(uint32_t){1});
    works[heat] = (our_work){
        .calls = calls,
        .product = {.layer = layer, .batch = x->ne[1], .y = y->data, .y_stride = layer->outputs},
        .x = x->data,
        .workspace = (char *)round_up((uintptr_t)room, ALIGNMENT),
        .size = size,
    };
    ours.work[heat] = &works[heat];
    others[heat] = works[heat], others[heat].product.layer = other;
    theirs.work[heat] = other ? &others[heat] : stock_work(context, y);
  }
  const verdict found = race(held, ours, theirs);
  for (int heat = 0; !other && heat < HEATS; heat++) free_stock_work(theirs.work[heat]);
  free(room);
  ggml.free(context);
  return found;
}

/* The matrix repeats the tensor's own rows, which keeps its true format, up to a size that suits any model. */
static verdict hold(meeting *held, const void *given) {
  const subject *of = given;
  const weights *w = of->w;
  const int64_t inputs = (int64_t)round_up(LEAST_INPUTS, (size_t)w->tensor->ne[0]);
  const int64_t outputs = (int64_t)round_up((size_t)most(WEIGHTS / inputs, 1), OUTPUT_UNIT);
  tmac_layer layer;
  if (w->calls->tmac_find(w->format, outputs, inputs, 1, &layer)) return 0;
  if (w->calls->tmac_matrix_threads(&w->shared) > 0) w->calls->tmac_set_matrix_threads(&layer, 1);
  void *context = ggml.init((context_settings){.size = 1 << 12, .no_alloc = true});
  tensor *stock = ggml.new_tensor_2d(context, w->tensor->type, inputs, outputs);
  const size_t size = ggml.nbytes(stock), period = ggml.nbytes(w->tensor), packed_size = w->calls->tmac_packed_size(&layer);
  char *blocks = needed(malloc(size));
  for (size_t at = 0; at < size; at += period) memcpy(blocks + at, of->blocks, (size_t)least((int64_t)period, (int64_t)(size - at)));

  const span room = reserve(packed_size);
  char *packed = (char *)round_up((uintptr_t)room.start, HUGE_PAGE);
  void *buffer = of->stock_type ? ggml.backend_alloc_ctx_tensors_from_buft(context, of->stock_type) : NULL;
  const bool ready = (buffer || !of->stock_type) && room.start && commit(packed, packed_size) &&
                     !packer_of(w)(&layer, stock->type, blocks, size, packed, packed_size, NULL) &&
                     !w->calls->tmac_bind(&layer, packed, packed_size, NULL, NULL);
  if (ready && buffer) ggml.backend_tensor_set(stock, blocks, 0, size);
  free(blocks);
  tmac_layer on_unit = layer;
  w->calls->tmac_set_matrix_threads(&on_unit, 1);
  const verdict found = ready ? race_with(held, w->calls, &layer, buffer ? NULL : &on_unit, stock) : 0;
  ggml.backend_buffer_free(buffer);
  unmap(room);
  ggml.free(context);
  return found;
}

static line name_of_race(const char *format, bool is_widened, void *stock_type) {
  line name = {0};
  add(&name, "our %s%s, against llama.cpp's in %s", is_widened ? "wide " : "", format, ggml.backend_buft_name(stock_type));
  return name;
}

fate race_products(const weights *w, const char *blocks, void *stock_type) {
  const line name = name_of_race(w->format, w->is_widened, stock_type);
  return fate_after(verdict_on(name.text, hold, &(subject){.w = w, .blocks = blocks, .stock_type = stock_type}));
}

void race_matrix_unit(weights *w, const char *blocks) {
  static atomic_bool was_said;
  if (w->calls->tmac_matrix_threads(&w->shared)) return;
  line name = {0};
  add(&name, "our %s on the cores, against ours on the matrix unit", w->format);
  if (!won(verdict_on(name.text, hold, &(subject){.w = w, .blocks = blocks}), A_PROMPT)) return;
  w->calls->tmac_set_matrix_threads(&w->alone, 1);
  w->calls->tmac_set_matrix_threads(&w->shared, 1);
  if (!atomic_exchange(&was_said, true)) say("one thread takes prompts on the matrix unit, for the types where that was faster");
}

fate fate_so_far(int type, void *stock_type) {
  const line name = name_of_race(name_of(type).text, false, stock_type);
  return fate_after(verdict_so_far(name.text));
}
