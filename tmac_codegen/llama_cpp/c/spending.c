/* Spends free memory on wide layouts, which are faster than a grid's own. A bundle's plug-in has none to choose. */
#include "load.h"

enum { LONGEST_CONTEXT = 1 << 18 }; /* tokens */
enum { EXPERTS_FOR_EACH_USED = 8 }; /* in a typical model */

typedef struct {
  const char *type;
  double size, wide_size; /* as multiples of the file's */
  double gain;            /* the time saved for each byte that is added, in no unit */
} widening;

static const widening *widening_of(const tensor *t) {
  static const widening all[] = {
#include "widenings.h" /* from building.py */
      {0}};
  for (const widening *each = all; each->type; each++)
    if (!strcmp(each->type, name_of(t->type).text)) return each;
  return NULL;
}

static double gain_of(const offer *o) {
  const widening *own = widening_of(&o->matrix);
  if (!own || o->fate != AWAITED || !o->multiplied || !*o->matrix.name || o->added_bytes) return 0;
  return own->gain / (is_matrix(&o->matrix) ? 1 : EXPERTS_FOR_EACH_USED);
}

/* An F16 cache holds the outputs of the matrices for keys and values. Where the queries share one, this is too much. */
static int64_t cache_bytes_for_a_token(const load *model) {
  int64_t bytes = 0;
  for (const offer *each = model->offers; each < model->offers + model->count; each++) {
    const char *name = each->matrix.name;
    if (strstr(name, "attn_k") || strstr(name, "attn_v") || strstr(name, "attn_qkv")) bytes += 2 * each->matrix.ne[1];
  }
  return bytes;
}

/* For the tokens that the command asks for. If it doesn't say, for the greatest power of two that fits. */
static int64_t cache_bytes(const load *model, int64_t room) {
  line asked = {0};
  const int64_t each = cache_bytes_for_a_token(model);
  int64_t tokens = 0;
  add_variable(asked.text, 10, "TMAC_RUN_CONTEXT");
  for (const char *digit = asked.text; *digit; digit++) tokens = 10 * tokens + (*digit - '0');
  if (tokens > 0) return tokens * each;
  for (tokens = LONGEST_CONTEXT; tokens * each > most(room, 0);) tokens /= 2;
  return tokens * each;
}

/* Half of what the model and its context leave, and never so much that buffer.c would leave a tensor unpacked. */
static int64_t spare_bytes(const load *model) {
  int64_t size = 0;
  for (const offer *each = model->offers; each < model->offers + model->count; each++) {
    const widening *own = widening_of(&each->matrix);
    size += (int64_t)((double)ggml.nbytes(&each->matrix) * (own ? own->size : 1));
  }
  const int64_t free = free_memory(), left = free - size - cache_bytes(model, free - size);
  return least(least((left - LEAST_LEFT) / 2, free * 2 / 3 - size), model->room / 2);
}

void plan_spending(load *model) {
  line spends = {0};
  if (model->has_planned || !model->count) return;
  model->has_planned = true;
  if (!add_variable(spends.text, sizeof spends.text, "TMAC_RUN_SPENDS")) return;
  offer *const end = model->offers + model->count;
  for (int64_t spare = spare_bytes(model);;) { /* a turn for each distinct gain, and each type has at most two */
    double best = 0;
    for (const offer *each = model->offers; each < end; each++)
      if (gain_of(each) > best) best = gain_of(each);
    if (best == 0) return;
    for (offer *each = model->offers; each < end; each++) {
      if (gain_of(each) < best) continue;
      const widening *own = widening_of(&each->matrix);
      const int64_t added = (int64_t)((double)ggml.nbytes(&each->matrix) * (own->wide_size - own->size)) + 1;
      if ((spare -= added) < 0) return;
      each->added_bytes = added;
      model->has_spent = true;
    }
  }
}

bool is_wide(const load *model, const tensor *t) {
  if (!widening_of(t)) return model->has_spent;
  const offer *found = find_offer(model, t);
  return found && found->added_bytes;
}
