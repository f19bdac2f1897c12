/* `tmac run` becomes the program, so that signals and the exit status are the program's own. It is left to us to say,
 * as that process ends, that neither it nor a child ever met a ggml, and to be heard when we do. */
#pragma once
#include "system.h"

#include <sys/syscall.h>

/* Spelt in two parts, so that a bundle's prefix doesn't replace `TMAC`. */
#define RUN_VARIABLE(name) getenv("TMAC" "_RUN_" name)

enum { HIGH_DESCRIPTOR = 200 };

static struct {
  pid_t process; /* the one that `tmac run` became, if this is it */
  int errors;    /* a copy of its first standard error */
  char errors_name[256], marker[4096];
} watch;

static bool is_open_on(int descriptor, const char *name) {
  char path[64], found[256] = {0};
  snprintf(path, sizeof path, "/proc/self/fd/%d", descriptor);
  return readlink(path, found, sizeof found - 1) > 0 && !strcmp(found, name);
}

/* Some programs close standard error on their way out, and llama-cpp-python silences it while a model loads. */
static int voice(void) {
  const bool silenced = fcntl(STDERR_FILENO, F_GETFD) < 0 || is_open_on(STDERR_FILENO, "/dev/null");
  if (silenced && watch.process == getpid() && is_open_on(watch.errors, watch.errors_name)) return watch.errors;
  return STDERR_FILENO;
}

/* A daemon must not hold its caller's pipe open. */
static void drop_errors(void) {
  if (watch.process && is_open_on(watch.errors, watch.errors_name)) close(watch.errors);
  watch.process = 0;
}

/* Behind pthread_atfork, which is in no shared library. */
int __register_atfork(void (*before)(void), void (*in_parent)(void), void (*in_child)(void), void *library);

__attribute__((constructor)) static void begin_watching(void) {
  const char *process = RUN_VARIABLE("PROCESS"), *marker = RUN_VARIABLE("MARKER");
  if (!process || !marker) return;
  snprintf(watch.marker, sizeof watch.marker, "%s", marker);
  if (atoi(process) != getpid() || readlink("/proc/self/fd/2", watch.errors_name, sizeof watch.errors_name - 1) < 0)
    return;
  watch.process = getpid(), watch.errors = fcntl(STDERR_FILENO, F_DUPFD_CLOEXEC, HIGH_DESCRIPTOR);
  __register_atfork(NULL, NULL, drop_errors, NULL);
}

/* From here on the plug-in itself says what became of each model. Any process may remove the marker to say so. */
static void note_contact(void) {
  if (*watch.marker) unlink(watch.marker);
}

__attribute__((destructor)) static void end_watching(void) {
  static const char line[] = NAME
      ": not used: the program loaded no model through ggml's shared libraries. One with ggml "
      "built in needs rebuilding with BUILD_SHARED_LIBS=ON.\n";
  if (watch.process == getpid() && !unlink(watch.marker)) (void)!write(voice(), line, sizeof line - 1);
}

/* Shells leave by this, which runs no destructor. */
EXPORTED void _exit(int status) {
  end_watching();
  for (;;) syscall(SYS_exit_group, status);
}
