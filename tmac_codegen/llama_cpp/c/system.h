/* All that the plug-in asks of the operating system. Each system's header defines what this one declares. */
#pragma once
#define _GNU_SOURCE
#include <stdarg.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "settings.h" /* NAME, and what else the generator knows */

#define COUNT(array) (sizeof(array) / sizeof *(array))

enum { HUGE_PAGE = 2 << 20 };

typedef struct {
  char *start;
  size_t size;
} span;

static size_t round_up(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }
static int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
static int64_t most(int64_t a, int64_t b) { return a > b ? a : b; }

static inline span pages_over(const void *data, size_t size, size_t page) {
  const uintptr_t start = (uintptr_t)data / page * page;
  return (span){(char *)start, round_up((uintptr_t)data + size, page) - start};
}

static bool holds(span whole, const void *data, size_t size) {
  return whole.start <= (const char *)data && (const char *)data + size <= whole.start + whole.size;
}

static __attribute__((format(printf, 1, 2))) void say(const char *format, ...);
static void *needed(void *memory);
static void write_line(const char *line);

/* ---- Threads ---- */

static int cores(void);
static uintptr_t this_thread(void);
static void give_way(void);

/* The system's plain lock. With `wait`, it never fails. */
static bool take_mutex(bool wait);
static void release_mutex(void);

/* ---- Libraries ---- */

/* The loaded library that holds an address. It then stays loaded. */
static void *library_at(const void *address);
/* From the library, or from one that it needs. */
static void *function_in(void *library, const char *name);
/* From whichever library has it, even one that the program keeps to itself. */
static void *function_anywhere(const char *name);
/* Memory that the library's own code may free. */
static void *allocate_for(void *library, size_t size);

/* ---- Memory ---- */

/* Addresses, which cost no memory until `commit`. The first huge page inside them has `size` bytes after it. */
static span reserve(size_t size);
static bool commit(void *data, size_t size);
/* For what `reserve` or one of the maps below gave. */
static void unmap(span memory);
/* Returns 0 or the system's error. */
static int lock_in_memory(const void *data, size_t size);

/* 0 where the system doesn't say. */
static int64_t locked_bytes(void);
/* What this process could still take. */
static int64_t free_memory(void);
/* Under a limit, the addresses that will be left once the open files, the model among them, are mapped. */
static int64_t free_addresses(void);

/* ---- Mapped files. A span has no start if there is no such thing. ---- */

/* From the folder of the library that holds an address. */
static inline span map_file_beside(const void *address, const char *name);
/* The shared, read-only mapping of a file that `data` lies in. */
static span mapping_around(const void *data);
/* A second mapping of the same pages of the file, which outlives the first. Returns where `data` is in it, or NULL. */
static char *map_again(const void *data, size_t size, span *mapping);
/* One call in place of a fault for every few pages. */
static void fetch_mapped(const void *data, size_t size);
/* Unlocks a file's pages and takes them out of this process, so that the system may reuse them. */
static void release_mapped(const void *data, size_t size);
/* For pages that won't be read again. */
static void fence_off(const void *data, size_t size);

#if defined(_WIN32)
#include "system_windows.h"
#elif defined(__APPLE__)
#include "system_macos.h"
#else
#include "system_linux.h"
#endif

/* ---- The same everywhere ---- */

/* It is cut short if need be, with room left for its line's end. */
typedef struct {
  char text[2048];
} line;

static void add_from_list(line *to, const char *format, va_list values) {
  const size_t length = strlen(to->text);
  vsnprintf(to->text + length, sizeof to->text - 1 - length, format, values);
}

static __attribute__((format(printf, 2, 3))) void add(line *to, const char *format, ...) {
  va_list values;
  va_start(values, format), add_from_list(to, format, values), va_end(values);
}

static void say(const char *format, ...) {
  line whole = {NAME ": "};
  va_list values;
  va_start(values, format), add_from_list(&whole, format, values), va_end(values);
  memcpy(whole.text + strlen(whole.text), "\n", 2), write_line(whole.text);
}

static void *needed(void *memory) {
  if (!memory) say("out of memory"), abort();
  return memory;
}

/* One lock guards all that is shared. A thread may take it again, as a trial product does in the middle of a load. */
static struct {
  atomic_uintptr_t owner;
  int depth;
} held;

static bool take_lock(bool wait) {
  if (held.owner != this_thread() && !take_mutex(wait)) return false;
  return held.owner = this_thread(), ++held.depth;
}

static void lock(void) { take_lock(true); }
static bool try_lock(void) { return take_lock(false); }

static void unlock(void) {
  if (!--held.depth) held.owner = 0, release_mutex();
}
