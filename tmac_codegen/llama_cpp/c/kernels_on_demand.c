/* Once a model's matrices are known, this loads the library for just those, which Python builds the first time.
 * running.py sets the variables that it reads. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <spawn.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

#include "checksums.h"
#include "kernels.h"

#define FOR_BUILDER "TMAC_RUN_BUILDER_" /* comes before the name of each of the builder's variables */

typedef struct library {
  char *workloads; /* " Q4_K:4096x4096 Q6_K:1024x4096 " */
  bool loaded;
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

typedef struct {
  char text[80];
} workload;

static workload workload_of(const tensor *w, const char *format) {
  workload found;
  snprintf(found.text, sizeof found.text, " %s:%ldx%ld ", format, w->ne[1], w->ne[0]);
  return found;
}

/* Those of every matrix that we accepted, and `w`'s. A true format is likely to be that of the others of its type. */
static char *wanted_workloads(const tensor *w, const char *format, const load *model) {
  char *all = strcpy(needed(calloc(model->count + 1, sizeof(workload))), " ");
  for (size_t i = 0; i <= model->count; i++) {
    const offer *o = i < model->count ? &model->offers[i] : NULL;
    if (o && !(o->multiplied && (o->fate == AWAITED || is_slower(o->fate)))) continue; /* so a verdict leads to no new build */
    const tensor *each = o ? &o->matrix : w;
    if (each->type != w->type && strcmp(format, name_of(w->type).text)) continue;
    const workload one = workload_of(each, each->type == w->type ? format : name_of(each->type).text);
    if (!strstr(all, one.text)) strcat(all, one.text + 1);
  }
  return all;
}

/* The file ends with the CRC of the rest. */
static bool open_kernels(const char *path, kernels *calls) {
  const span file = map_file(path);
  const uint32_t crc = file.size > 4 ? crc_add(0, file.start, file.size - 4) : 0;
  const bool sound = file.size > 4 && !memcmp(&crc, file.start + file.size - 4, 4);
  unmap(file);
  void *opened = sound ? dlopen(path, RTLD_NOW | RTLD_LOCAL) : NULL;
#define X(name) \
  if (!(calls->name = function_in(opened, #name))) return false;
  KERNEL_CALLS(X)
#undef X
  return true;
}

/* The builder has the program's standard error, and none of its other streams or its variables. */
static void build_kernels(char *python, char *path, char *workloads) {
  line parent = {0};
  add(&parent, "%d", getpid());
  char *arguments[] = {python, "-Pm", "tmac_codegen.cli.behind_run", parent.text, "kernels", path, workloads, NULL};
  char *variables[256] = {0};
  for (char **each = environ, **next = variables; *each && next + 1 < variables + COUNT(variables); each++)
    if (!strncmp(*each, FOR_BUILDER, strlen(FOR_BUILDER))) *next++ = *each + strlen(FOR_BUILDER);
  posix_spawn_file_actions_t streams;
  posix_spawn_file_actions_init(&streams);
  posix_spawn_file_actions_addopen(&streams, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  posix_spawn_file_actions_addopen(&streams, STDOUT_FILENO, "/dev/null", O_WRONLY, 0);
  pid_t child;
  const int error = posix_spawn(&child, python, &streams, NULL, arguments, variables);
  posix_spawn_file_actions_destroy(&streams);
  if (error) say("can't start %s to build the kernels: %s", python, strerror(error));
  while (!error && waitpid(child, NULL, 0) < 0 && errno == EINTR) continue;
}

bool add_kernels_folder(line *path) { return add_variable(path->text, sizeof path->text, "TMAC_RUN_FOLDER"); }

static bool load_kernels(char *workloads, kernels *calls) {
  char path[4096], *folder = getenv("TMAC_RUN_FOLDER"), *python = getenv("TMAC_RUN_PYTHON");
  if (!folder || !python) return false;
  snprintf(path, sizeof path, "%s/%08x.so", folder, crc_add(0, workloads, strlen(workloads)));
  if (open_kernels(path, calls)) return true;
  build_kernels(python, path, workloads);
  return open_kernels(path, calls);
}

/* Libraries stay loaded, and new ones go last, so a workload always gets the same one. */
const kernels *kernels_for(const tensor *w, const char *format, const load *model) {
  static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
  static library *libraries;
  const workload wanted = workload_of(w, format);
  pthread_mutex_lock(&mutex);
  library **place = &libraries;
  while (*place && !strstr((*place)->workloads, wanted.text)) place = &(*place)->next;
  if (!*place) {
    library *fresh = *place = needed(calloc(1, sizeof *fresh));
    fresh->workloads = wanted_workloads(w, format, model);
    fresh->loaded = load_kernels(fresh->workloads, &fresh->calls);
  }
  pthread_mutex_unlock(&mutex);
  return (*place)->loaded ? &(*place)->calls : NULL;
}

/* Kernels for one head serve every grouping of heads. */
const kernels *kernels_for_attention(const char *cache) {
  line wanted = {0};
  add(&wanted, "attention:1:%s", cache);
  kernels *calls = needed(malloc(sizeof *calls));
  if (load_kernels(wanted.text, calls)) return calls;
  free(calls);
  return NULL;
}
