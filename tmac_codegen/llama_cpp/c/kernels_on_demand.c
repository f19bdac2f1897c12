/* Once a model's matrices are known, this loads the library for just those, which Python builds the first time.
 * running.py sets the variables that it reads. */
#include "builder.h"
#include "checksums.h"
#include "kernels.h"

#if defined _WIN32
#define LIBRARY_NAME "\\%08x.dll"
#elif defined __APPLE__
#define LIBRARY_NAME "/%08x.dylib"
#else
#define LIBRARY_NAME "/%08x.so"
#endif

#define WIDE " wide" /* comes before the workloads of a library whose layouts may be of any size */

typedef struct library {
  char *workloads; /* " Q4_K:4096x4096 Q6_K:1024x4096 " */
  bool loaded, is_wide;
  kernels calls;
  struct library *next;
} library;

bool has_kernels(const tensor *w) {
  static const char *const types[] = {
#include "served_types.h" /* from building.py */
  };
  for (size_t i = 0; i < COUNT(types); i++)
    if (!strcmp(types[i], name_of(w->type).text)) return true;
  return false;
}

enum { LONGEST_WORKLOAD = 80 };

static line workload_of(const tensor *w, const char *format) {
  line found = {0};
  add(&found, " %s:%lldx%lld ", format, (long long)w->ne[1], (long long)w->ne[0]);
  return found;
}

/* Those of every matrix that we accepted, and `w`'s. A true format is likely to be that of the others of its type. */
static char *wanted_workloads(const tensor *w, const char *format, const load *model) {
  char *all = needed(calloc(model->count + 2, LONGEST_WORKLOAD));
  const char *start = is_wide(model, w) ? WIDE " " : " ";
  memcpy(all, start, strlen(start));
  for (size_t i = 0; i <= model->count; i++) {
    const offer *o = i < model->count ? &model->offers[i] : NULL;
    if (o && !(o->multiplied && (o->fate == AWAITED || is_slower(o->fate)))) continue; /* so a verdict leads to no new build */
    const tensor *each = o ? &o->matrix : w;
    if (each->type != w->type && strcmp(format, name_of(w->type).text)) continue;
    const line one = workload_of(each, each->type == w->type ? format : name_of(each->type).text);
    if (!strstr(all, one.text)) memcpy(all + strlen(all), one.text + 1, strlen(one.text));
  }
  return all;
}

/* The file ends with the CRC of the rest. */
static bool open_kernels(const char *path, kernels *calls) {
  const span file = map_file(path);
  const uint32_t crc = file.size > 4 ? crc_add(0, file.start, file.size - 4) : 0;
  const bool sound = file.size > 4 && !memcmp(&crc, file.start + file.size - 4, 4);
  unmap(file);
  void *opened = sound ? open_library(path) : NULL;
#define X(name) \
  if (!(calls->name = function_in(opened, #name))) return false;
  KERNEL_CALLS(X)
#undef X
  return true;
}

bool add_kernels_folder(line *path) { return add_variable(path->text, sizeof path->text, "TMAC_RUN_FOLDER"); }

static bool load_kernels(char *workloads, kernels *calls) {
  line path = {0}, python = {0};
  if (!add_kernels_folder(&path) || !add_variable(python.text, sizeof python.text, "TMAC_RUN_PYTHON")) return false;
  add(&path, LIBRARY_NAME, crc_add(0, workloads, strlen(workloads)));
  if (open_kernels(path.text, calls)) return true;
  run_builder(python.text, path.text, workloads);
  return open_kernels(path.text, calls);
}

/* They stay loaded, and new ones go last, so a workload always gets the same one. */
static library *libraries;

/* Beside what it was asked for, a library may have its model's true formats and attention: running.py says when. */
static bool serves(const library *each, const tensor *w, const char *format) {
  tmac_layer layer;
  if (strstr(each->workloads, workload_of(w, format).text)) return true;
  return each->loaded && strcmp(format, name_of(w->type).text) && !each->calls.tmac_find(format, w->ne[1], w->ne[0], 1, &layer);
}

const kernels *kernels_for(const tensor *w, const char *format, const load *model) {
  begin_turn();
  library **place = &libraries;
  while (*place && !((*place)->is_wide == is_wide(model, w) && serves(*place, w, format))) place = &(*place)->next;
  if (!*place) {
    library *fresh = *place = needed(calloc(1, sizeof *fresh));
    fresh->is_wide = is_wide(model, w);
    fresh->workloads = wanted_workloads(w, format, model);
    fresh->loaded = load_kernels(fresh->workloads, &fresh->calls);
  }
  end_turn();
  return (*place)->loaded ? &(*place)->calls : NULL;
}

/* Kernels for one head serve every grouping of heads. */
const kernels *kernels_for_attention(const char *cache, const tensor *keys, const tensor *values) {
  const type_name key_type = name_of(keys->type), value_type = name_of(values->type);
  tmac_attention found;
  begin_turn();
  const library *each = libraries;
  while (each && (!each->loaded || each->calls.tmac_find_attention(key_type.text, keys->ne[0], value_type.text, values->ne[0], &found)))
    each = each->next;
  end_turn();
  if (each) return &each->calls;
  line wanted = {0};
  add(&wanted, "attention:1:%s", cache);
  kernels *calls = needed(malloc(sizeof *calls));
  if (load_kernels(wanted.text, calls)) return calls;
  free(calls);
  return NULL;
}
