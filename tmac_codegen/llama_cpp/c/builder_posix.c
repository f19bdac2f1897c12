#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <spawn.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>
#ifdef __APPLE__
#include <crt_externs.h>
#define environ (*_NSGetEnviron())
#endif

#include "builder.h"

void run_builder(char *python, char *path, char *workloads) {
  line parent = {0};
  add(&parent, "%d", getpid());
  char *arguments[] = {python, "-Pm", BUILDER, parent.text, "kernels", path, workloads, NULL};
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

void *open_library(const char *path) { return dlopen(path, RTLD_NOW | RTLD_LOCAL); }

static pthread_mutex_t turn = PTHREAD_MUTEX_INITIALIZER;
void begin_turn(void) { pthread_mutex_lock(&turn); }
void end_turn(void) { pthread_mutex_unlock(&turn); }
