/* What Linux, Android and macOS have in common. system.h says what each function is for. */
#pragma once
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define EXPORTED __attribute__((visibility("default")))

static uintptr_t this_thread(void) { return (uintptr_t)pthread_self(); }
static void give_way(void) { sched_yield(); }

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static bool take_mutex(bool wait) { return !(wait ? pthread_mutex_lock(&mutex) : pthread_mutex_trylock(&mutex)); }
static void release_mutex(void) { pthread_mutex_unlock(&mutex); }

/* ---- Libraries ---- */

static void *library_at(const void *address) {
  Dl_info found;
  return dladdr(address, &found) ? dlopen(found.dli_fname, RTLD_NOW | RTLD_NOLOAD | RTLD_NODELETE) : NULL;
}

static void *function_in(void *library, const char *name) { return library ? dlsym(library, name) : NULL; }

static void *function_at_path(const char *path, const char *name) {
  void *library = dlopen(path, RTLD_LAZY | RTLD_NOLOAD), *found = function_in(library, name);
  if (library) dlclose(library);
  return found;
}

static void *allocate_for(void *library, size_t size) { return (void)library, malloc(size); }

/* ---- Memory ---- */

static span pages(const void *data, size_t size) { return pages_over(data, size, (size_t)getpagesize()); }

static span reserve(size_t size) {
  size = round_up(size, HUGE_PAGE) + HUGE_PAGE;
  char *start = mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) return (span){0};
#ifdef MADV_HUGEPAGE
  madvise(start, size, MADV_HUGEPAGE);
#endif
  return (span){start, size};
}

static bool commit(void *data, size_t size) {
  const span all = pages_over(data, size, HUGE_PAGE);
  return !mprotect(all.start, all.size, PROT_READ | PROT_WRITE);
}

static void unmap(span memory) {
  if (memory.start) munmap(memory.start, memory.size);
}

static int lock_in_memory(const void *data, size_t size) { return mlock(data, size) ? errno : 0; }

/* ---- Mapped files ---- */

static span map_file(const char *path) {
  const int file = open(path, O_RDONLY | O_CLOEXEC);
  if (file < 0) return (span){0};
  const size_t size = (size_t)lseek(file, 0, SEEK_END);
  char *start = mmap(NULL, size, PROT_READ, MAP_SHARED, file, 0);
  close(file);
  return start == MAP_FAILED ? (span){0} : (span){start, size};
}

static span map_file_beside(const void *address, const char *name) {
  Dl_info own;
  if (!dladdr(address, &own)) return (span){0};
  char path[4096];
  const char *slash = strrchr(own.dli_fname, '/');
  snprintf(path, sizeof path, "%.*s%s", slash ? (int)(slash + 1 - own.dli_fname) : 0, own.dli_fname, name);
  return map_file(path);
}

static void release_mapped(const void *data, size_t size) {
  const span all = pages(data, size);
  munlock(all.start, all.size);
  madvise(all.start, all.size, MADV_DONTNEED);
}
