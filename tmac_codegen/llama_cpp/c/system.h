/* All that the plug-in asks of the operating system. Include the system's own headers before this one. */
#pragma once
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "settings.h" /* NAME and STORED_NAME, from building.py */

#ifdef _WIN32
#define EXPORTED /* the linker is given their names */
#else
#define EXPORTED __attribute__((visibility("default")))
#pragma GCC visibility push(hidden) /* or, once preloaded, our names would displace the program's */
#endif

#pragma clang diagnostic ignored "-Wc23-extensions" /* an unused parameter has no name */

#define COUNT(array) (sizeof(array) / sizeof *(array))

enum { HUGE_PAGE = 2 << 20 };

typedef struct {
  char *start; /* NULL if there is no such memory */
  size_t size;
} span;

static inline size_t round_up(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }
static inline int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t most(int64_t a, int64_t b) { return a > b ? a : b; }

static inline bool holds(span whole, const void *data, size_t size) {
  return whole.start <= (const char *)data && (const char *)data + size <= whole.start + whole.size;
}

void write_line(const char *line);

/* These two append to a text, in a room of that size. All text is UTF-8. */
bool add_variable(char *text, size_t size, const char *name); /* of the environment. False if it is unset, empty or too long. */
void add_processor_details(char *text, size_t size);          /* whatever tells CPUs apart, where ggml's description doesn't */

int cores(void);
uintptr_t this_thread(void);
void give_way(void);

/* For brief turns: a thread that waits stays awake. */
static inline void lock(atomic_bool *held) {
  while (atomic_exchange(held, true)) give_way();
}
static inline void unlock(atomic_bool *held) { *held = false; }

/* ---- Libraries ---- */

void *library_at(const void *address);              /* which then stays loaded */
void *function_in(void *library, const char *name); /* or in a library that it needs */
void *function_anywhere(const char *name);          /* even in a library that the program keeps to itself */
void *allocate_for(void *library, size_t size);     /* memory that the library's own code may free */
/* The one std::vector among a library's variables that holds just these items, or NULL. Only Windows searches. */
void *find_vector(void *library, void *const *items, size_t count);

/* ---- Memory ---- */

/* Addresses, which cost no memory until `commit`. The first huge page inside them has `size` bytes after it. */
span reserve(size_t size);
bool commit(void *data, size_t size);
void unmap(span memory);                           /* what `reserve` or one of the maps below gave */
int lock_in_memory(const void *data, size_t size); /* returns 0 or the system's error */
int64_t locked_bytes(span file);                   /* the whole process's if the system counts them, else this mapping's */
int64_t free_memory(void);                         /* what this process could still take */
int64_t free_addresses(void);                      /* under a limit, those left once the open models are mapped */

/* ---- Small files. A failure goes unreported. ---- */

void make_folder(const char *path);
void read_text(const char *path, char *text, size_t size); /* into zeros, of which the last stays */
void write_text(const char *path, const char *text);

/* ---- Mapped files ---- */

span map_file(const char *path);
/* In the folder of the library that holds the address. With no name, it is that library's own file. */
span map_file_beside(const void *address, const char *name);
span mapping_around(const void *data);                       /* if it is a shared, read-only one */
/* A second mapping of the same pages of the file, which outlives the first. Returns where `data` is in it, or NULL. */
char *map_again(const void *data, size_t size, span *mapping);
void fetch_mapped(const void *data, size_t size); /* one call in place of a fault for every few pages */
/* Unlocks the whole pages in a range and takes them out of this process, so that the system may reuse them. */
void release_mapped(const void *data, size_t size, bool for_good); /* `for_good` if they won't be read again */

/* ---- Everywhere but on Windows ---- */

span pages_over(const void *data, size_t size);
void *function_at_path(const char *path, const char *name); /* if that library is loaded */
