/* What Linux, Android and macOS have in common. */
#define _GNU_SOURCE
#ifdef __ANDROID__
#define __errno_location __errno
#endif
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "system.h"

uintptr_t this_thread(void) { return (uintptr_t)pthread_self(); }
void give_way(void) { sched_yield(); }

bool add_variable(char *text, size_t size, const char *name) {
  const char *value = getenv(name);
  if (!value || !*value || strlen(text) + strlen(value) >= size) return false;
  memcpy(text + strlen(text), value, strlen(value) + 1);
  return true;
}

/* ---- Small files ---- */

void make_folder(const char *path) { mkdir(path, 0777); }

void read_text(const char *path, char *text, size_t size) {
  const int file = open(path, O_RDONLY | O_CLOEXEC);
  if (file < 0) return;
  (void)!pread(file, text, size - 1, 0);
  close(file);
}

void write_text(const char *path, const char *text) {
  const int file = open(path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666);
  if (file < 0) return;
  (void)!write(file, text, strlen(text));
  close(file);
}

/* ---- Libraries ---- */

void *library_at(const void *address) {
  Dl_info found;
  return dladdr(address, &found) ? dlopen(found.dli_fname, RTLD_NOW | RTLD_NOLOAD | RTLD_NODELETE) : NULL;
}

void *function_in(void *library, const char *name) { return library ? dlsym(library, name) : NULL; }
void *allocate_for(void *, size_t size) { return malloc(size); }
void *find_vector(void *, void *const *, size_t) { return NULL; }

void *function_at_path(const char *path, const char *name) {
  void *library = dlopen(path, RTLD_LAZY | RTLD_NOLOAD), *found = function_in(library, name);
  if (library) dlclose(library);
  return found;
}

/* ---- Memory ---- */

span pages_over(const void *data, size_t size) {
  const size_t page = (size_t)getpagesize(), start = (uintptr_t)data / page * page;
  return (span){(char *)start, round_up((uintptr_t)data + size, page) - start};
}

span reserve(size_t size) {
  size = round_up(size, HUGE_PAGE) + HUGE_PAGE;
  char *start = mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) return (span){0};
#ifdef MADV_HUGEPAGE
  madvise(start, size, MADV_HUGEPAGE);
#endif
  return (span){start, size};
}

bool commit(void *data, size_t size) {
  const uintptr_t start = (uintptr_t)data / HUGE_PAGE * HUGE_PAGE, end = round_up((uintptr_t)data + size, HUGE_PAGE);
  return !mprotect((void *)start, end - start, PROT_READ | PROT_WRITE);
}

void unmap(span memory) {
  if (memory.start) munmap(memory.start, memory.size);
}

int lock_in_memory(const void *data, size_t size) { return mlock(data, size) ? errno : 0; }

/* ---- Mapped files ---- */

span map_file(const char *path) {
  const int file = open(path, O_RDONLY | O_CLOEXEC);
  if (file < 0) return (span){0};
  const size_t size = (size_t)lseek(file, 0, SEEK_END);
  char *start = mmap(NULL, size, PROT_READ, MAP_SHARED, file, 0);
  close(file);
  return start == MAP_FAILED ? (span){0} : (span){start, size};
}

span map_file_beside(const void *address, const char *name) {
  Dl_info own;
  if (!dladdr(address, &own)) return (span){0};
  if (!name) return map_file(own.dli_fname);
  char path[4096];
  const char *slash = strrchr(own.dli_fname, '/');
  snprintf(path, sizeof path, "%.*s%s", slash ? (int)(slash + 1 - own.dli_fname) : 0, own.dli_fname, name);
  return map_file(path);
}

/* On Linux, a fault maps up to a huge page of the file around it, so reading a small tensor would bring back its large
 * neighbours. Other advice makes the range a mapping of its own, which faults don't cross. */
void release_mapped(const void *data, size_t size, bool for_good) {
  const size_t page = (size_t)getpagesize(), start = round_up((uintptr_t)data, page);
  const size_t end = ((uintptr_t)data + size) / page * page;
  if (start >= end) return;
  if (for_good) madvise((void *)start, end - start, MADV_RANDOM);
  munlock((void *)start, end - start);
  madvise((void *)start, end - start, MADV_DONTNEED);
}
