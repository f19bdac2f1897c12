/* The plug-in of `tmac run`. It has no kernels of its own: once the model's matrices are known, it loads the library
 * for just those, which Python builds the first time. running.py sets the variables that it reads. */
#pragma once
#include "fingerprint.h"
#include "kernels.h"
#include "trial.h"

#include <spawn.h>
#include <sys/wait.h>

typedef struct library {
  char *workloads; /* " Q4_K:4096x4096 Q6_K:1024x4096 " */
  bool loaded;
  kernels calls;
  struct library *next;
} library;

typedef struct {
  char text[80];
} workload;

static workload workload_of(const tensor *w) {
  workload found;
  snprintf(found.text, sizeof found.text, " %s:%lldx%lld ", name_of(w->type).text, (long long)w->ne[1],
           (long long)w->ne[0]);
  return found;
}

static bool has_kernels(const tensor *w) {
  static const char *const types[] = {SERVED_TYPES};
  for (size_t i = 0; i < COUNT(types); i++)
    if (!strcmp(types[i], name_of(w->type).text)) return true;
  return false;
}

/* `w`'s, and those of every other matrix that we accepted. */
static char *wanted_workloads(const tensor *w) {
  char *all = needed(calloc(offers.count + 1, sizeof(workload)));
  strcpy(all, " ");
  for (size_t i = 0; i <= offers.count; i++) {
    if (i < offers.count && offers.all[i].fate != AWAITED) continue;
    const workload one = workload_of(i < offers.count ? &offers.all[i].matrix : w);
    if (!strstr(all, one.text)) strcat(all, one.text + 1);
  }
  return all;
}

/* The file ends with the fingerprint of the rest. */
static bool open_kernels(const char *path, kernels *calls) {
  const span file = map_file(path);
  const uint64_t found = file.size > 8 ? fingerprint(file.start, file.size - 8) : 0;
  const bool sound = file.size > 8 && !memcmp(&found, file.start + file.size - 8, 8);
  unmap(file);
  void *opened = sound ? dlopen(path, RTLD_NOW | RTLD_LOCAL) : NULL;
#define X(name) \
  if (!(*(void **)&calls->name = function_in(opened, #name))) return false;
  KERNEL_CALLS(X)
#undef X
  return true;
}

/* The builder has the program's standard error, and leaves its other streams alone. */
static void build_kernels(char *python, char *path, char *workloads) {
  char *arguments[] = {python, "-P", "-m", "tmac_codegen.cli.building_for_run", path, workloads, NULL};
  posix_spawn_file_actions_t streams;
  posix_spawn_file_actions_init(&streams);
  posix_spawn_file_actions_addopen(&streams, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  posix_spawn_file_actions_adddup2(&streams, voice(), STDOUT_FILENO);
  posix_spawn_file_actions_adddup2(&streams, STDOUT_FILENO, STDERR_FILENO);
  pid_t child;
  const int error = posix_spawn(&child, python, &streams, NULL, arguments, environ);
  posix_spawn_file_actions_destroy(&streams);
  if (error) say("can't start %s to build the kernels: %s", python, strerror(error));
  while (!error && waitpid(child, NULL, 0) < 0 && errno == EINTR) continue;
}

static bool load_kernels(char *workloads, kernels *calls) {
  char path[4096], *folder = getenv("TMAC_RUN_FOLDER"), *python = getenv("TMAC_RUN_PYTHON");
  if (!folder || !python) return false;
  snprintf(path, sizeof path, "%s/%016llx.so", folder, (unsigned long long)fingerprint(workloads, strlen(workloads)));
  return open_kernels(path, calls) || (build_kernels(python, path, workloads), open_kernels(path, calls));
}

static const kernels *kernels_for(const tensor *w) {
  static library *libraries, *found;
  if (trying) return &found->calls; /* the trial has a shape of its own, and is of the kernels that were just found */
  const workload wanted = workload_of(w);
  for (found = libraries; found && !strstr(found->workloads, wanted.text);) found = found->next;
  if (!found) {
    found = needed(malloc(sizeof *found));
    *found = (library){.workloads = wanted_workloads(w), .next = libraries};
    found->loaded = load_kernels(found->workloads, &found->calls);
    libraries = found;
  }
  return found->loaded ? &found->calls : NULL;
}

static const void *stored_matrix(const tensor *w, const char *blocks, size_t packed_size) {
  (void)w, (void)blocks, (void)packed_size;
  return NULL;
}
