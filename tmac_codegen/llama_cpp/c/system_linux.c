/* Linux and Android. Both are compiled with glibc's headers, so this keeps to calls whose types and constants Android's
 * libc shares. That rules out sysconf. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <link.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#include "system.h"

#ifdef __ANDROID__
/* glibc's headers give these two other names. */
EXPORTED int plain_sscanf(const char *text, const char *format, ...) __asm__("sscanf");
EXPORTED int plain_fscanf(FILE *file, const char *format, ...) __asm__("fscanf");
#define sscanf plain_sscanf
#define fscanf plain_fscanf

enum { ANDROID_LOG_INFO = 4 };
EXPORTED int __android_log_write(int priority, const char *tag, const char *text);

/* An app's standard error leads nowhere. */
void write_line(const char *line) {
  __android_log_write(ANDROID_LOG_INFO, NAME, line);
  (void)!write(STDERR_FILENO, line, strlen(line));
}

/* Android's loader keeps an app away from most of the system's libraries, and complains. */
static bool may_open(const char *path) {
  return path && strncmp(path, "/system/", 8) && strncmp(path, "/apex/", 6) && strncmp(path, "/vendor/", 8);
}
#else
void write_line(const char *line) { (void)!write(STDERR_FILENO, line, strlen(line)); }
static bool may_open(const char *path) { return path; }
#endif

enum { POPULATE_READ = 22 /* madvise's, since Linux 5.14 */ };

int cores(void) { return get_nprocs(); }

/* ggml calls every ARM CPU "CPU". These are the kinds of its cores. */
void add_processor_details(char *text, size_t size) {
  FILE *file = fopen("/proc/cpuinfo", "re");
  for (char line[256]; file && fgets(line, sizeof line, file);)
    if ((!strncmp(line, "CPU implementer", 15) || !strncmp(line, "CPU part", 8) || !strncmp(line, "uarch", 5)) && !strstr(text, line))
      snprintf(text + strlen(text), size - strlen(text), "%s", line);
  if (file) fclose(file);
}

/* ---- Libraries ---- */

static int note_path(struct dl_phdr_info *library, size_t, void *paths) {
  if (may_open(library->dlpi_name)) fprintf(paths, "%s%c", library->dlpi_name, 0);
  return 0;
}

void *function_anywhere(const char *name) {
  char *paths;
  size_t size;
  FILE *list = open_memstream(&paths, &size);
  if (!list) return NULL;
  dl_iterate_phdr(note_path, list);
  fclose(list);
  void *found = NULL;
  for (const char *path = paths; !found && path < paths + size; path += strlen(path) + 1)
    found = function_at_path(path, name);
  free(paths);
  return found;
}

/* ---- Mapped files ---- */

/* Locking may have cut it into several. */
span mapping_around(const void *data) {
  FILE *maps = fopen("/proc/self/maps", "re");
  if (!maps) return (span){0};
  span run = {0};
  char mode[5];
  unsigned long low, high, offset, inode, run_inode = 0;
  while (fscanf(maps, "%lx-%lx %4s %lx %*s %lu%*[^\n]", &low, &high, mode, &offset, &inode) == 5) {
    const bool shared = !strcmp(mode, "r--s");
    if (shared && offset && inode == run_inode && run.start + run.size == (char *)low)
      run.size += high - low;
    else if (holds(run, data, 1))
      break;
    else
      run = shared ? (span){(char *)low, high - low} : (span){0};
    run_inode = inode;
  }
  fclose(maps);
  return holds(run, data, 1) ? run : (span){0};
}

char *map_again(const void *data, size_t size, span *mapping) {
  const span first = pages_over(data, size);
  char *start = mremap(first.start, 0, first.size, MREMAP_MAYMOVE);
  if (start == MAP_FAILED) return NULL;
  *mapping = (span){start, first.size};
  return start + ((const char *)data - first.start);
}

void fetch_mapped(const void *data, size_t size) {
  const span all = pages_over(data, size);
  madvise(all.start, all.size, POPULATE_READ);
}

/* ---- How much memory there is ---- */

/* The number after `key` at the start of a line, or -1. */
static int64_t figure(const char *folder, const char *name, const char *key) {
  char path[4096], line[256];
  snprintf(path, sizeof path, "%s/%s", folder, name);
  FILE *file = fopen(path, "re");
  if (!file) return -1;
  long long value = -1;
  while (fgets(line, sizeof line, file))
    if (!strncmp(line, key, strlen(key)) && sscanf(line + strlen(key), "%lld", &value) == 1) break;
  fclose(file);
  return value;
}

static int64_t own_bytes(const char *key) { return most(figure("/proc/self", "status", key), 0) * 1024; }
int64_t locked_bytes(span) { return own_bytes("VmLck:"); }

/* The least that a control group or one above it has left. Cached files don't count, as they make way. */
static int64_t room_in_group(const char *root, const char *group, const char *limit_file, const char *used_key) {
  char folder[2048];
  snprintf(folder, sizeof folder, "%s%s/", root, group);
  int64_t room = INT64_MAX;
  for (char *end; (end = strrchr(folder + strlen(root), '/'));) {
    *end = 0;
    const int64_t limit = figure(folder, limit_file, "");
    if (limit >= 0) room = least(room, limit - most(figure(folder, "memory.stat", used_key), 0));
  }
  return room;
}

static int64_t room_under(int resource, const char *used_key) {
  struct rlimit limit;
  if (getrlimit(resource, &limit) || limit.rlim_cur > INT64_MAX) return INT64_MAX;
  return (int64_t)limit.rlim_cur - own_bytes(used_key);
}

/* By the system's count, the container's and the process's own limit. */
int64_t free_memory(void) {
  const int64_t available = figure("/proc", "meminfo", "MemAvailable:");
  int64_t room = least(available < 0 ? INT64_MAX : available * 1024, room_under(RLIMIT_DATA, "VmData:"));
  FILE *groups = fopen("/proc/self/cgroup", "re");
  for (char line[1024], group[1024]; groups && fgets(line, sizeof line, groups);)
    if (sscanf(line, "0::%1023[^\n]", group) == 1)
      room = least(room, room_in_group("/sys/fs/cgroup", group, "memory.max", "anon "));
    else if (sscanf(line, "%*d:memory:%1023[^\n]", group) == 1)
      room = least(room, room_in_group("/sys/fs/cgroup/memory", group, "memory.limit_in_bytes", "total_rss "));
  if (groups) fclose(groups);
  return room;
}

int64_t free_addresses(void) {
  int64_t room = room_under(RLIMIT_AS, "VmSize:");
  const int64_t descriptors = room == INT64_MAX ? 0 : figure("/proc/self", "status", "FDSize:");
  for (int descriptor = 3; descriptor < descriptors; descriptor++) {
    char path[64], magic[4];
    if (pread(descriptor, magic, 4, 0) != 4 || memcmp(magic, "GGUF", 4)) continue;
    snprintf(path, sizeof path, "/proc/self/fd/%d", descriptor);
    const int file = open(path, O_RDONLY | O_CLOEXEC);
    if (file < 0) continue;
    room -= lseek(file, 0, SEEK_END);
    close(file);
  }
  return room;
}
