/* Lends this machine's memory and cores to the program at the other end of stdin and stdout.
 *
 * A request is three 64-bit words (an operation, a number, the payload's size), then the payload.
 * An answer is two (0 or the signal that is ending the runner, the payload's size), then the payload.
 * It exits when its input ends. Given a command instead, it runs that and measures it.
 *
 * With GUEST defined, it is a library that takes over the program which preloads it, and can call that one's libraries.
 */
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "tmac.h"

enum { ALLOCATE, FREE, WRITE, READ, EXECUTABLE, CALL, READ_FILE, START_POOL, FUNCTIONS, PIN, CONFINE };
enum { ARGUMENTS = 9, LONGEST_FILE = 1 << 20, NO_MEMORY = 255 };

typedef int64_t word;
typedef word function(word, word, word, word, word, word, word, word, word);
extern function run_calls, read_ring;

static void move(ssize_t (*how)(int, void *, size_t), int file, void *data, word size) {
  for (ssize_t done; size > 0; data = (char *)data + done, size -= done)
    if ((done = how(file, data, size)) <= 0) _exit(0);
}

static ssize_t put(int file, void *data, size_t size) { return write(file, data, size); }

static void answer(word status, const void *payload, word size) {
  move(put, 1, (word[]){status, size}, 2 * sizeof(word));
  move(put, 1, (void *)payload, size);
}

static void give(word value) { answer(0, &value, sizeof value); }

static void die(int signal) {
  answer(signal, 0, 0);
  _exit(1);
}

static word nanoseconds(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * (word)1000000000 + time.tv_nsec;
}

static void spin(word duration) {
  for (const word end = nanoseconds() + duration; nanoseconds() < end;) continue;
}

/* Each call is a function's address and its arguments, and is overwritten by its result and its time. */
static void call(word *words, word calls, word timeout) {
  alarm(timeout);
  for (word i = 0; i < calls; i++) {
    const word *a = words + i * (1 + ARGUMENTS), start = nanoseconds();
    const word result = ((function *)a[0])(a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9]);
    words[2 * i] = result, words[2 * i + 1] = nanoseconds() - start;
  }
  alarm(0);
  answer(0, words, 2 * calls * sizeof(word));
}

static void read_file(const char *path) {
  static char text[LONGEST_FILE];
  const int file = open(path, O_RDONLY);
  word size = 0;
  for (ssize_t more; (more = read(file, text + size, sizeof text - size)) > 0;) size += more;
  close(file);
  answer(0, text, size);
}

static void start_pool(word threads) {
  tmac_pool *pool;
  if (tmac_pool_create(threads, &pool)) die(NO_MEMORY);
  give((word)pool);
}

static word only_core(int thread) {
  cpu_set_t allowed;
  if (sched_getaffinity(thread, sizeof allowed, &allowed) || CPU_COUNT(&allowed) != 1) return -1;
  word core = 0;
  while (!CPU_ISSET(core, &allowed)) core++;
  return core;
}

/* Threads are listed in the order of their creation, and take the cores in the order given. The answer is where each
 * thread is now confined, which shows any refusal. */
static void pin(const word *cores, word count) {
  static word places[CPU_SETSIZE];
  word found = 0;
  DIR *threads = opendir("/proc/self/task");
  for (struct dirent *entry; threads && found < CPU_SETSIZE && (entry = readdir(threads));) {
    const int thread = atoi(entry->d_name);
    if (!thread) continue;
    if (found < count) {
      cpu_set_t one;
      CPU_ZERO(&one);
      CPU_SET(cores[found], &one);
      sched_setaffinity(thread, sizeof one, &one);
    }
    places[found++] = only_core(thread);
  }
  if (threads) closedir(threads);
  answer(0, places, found * sizeof(word));
}

/* The answer is how many of the cores the system granted. */
static void confine(const word *cores, word count) {
  cpu_set_t set;
  CPU_ZERO(&set);
  for (word i = 0; i < count; i++) CPU_SET(cores[i], &set);
  give(sched_setaffinity(0, sizeof set, &set) || sched_getaffinity(0, sizeof set, &set) ? 0 : CPU_COUNT(&set));
}

#ifdef GUEST
#define FIND_SYMBOL dlsym
#define CLEAR_CACHE(start, end) /* Android's libc has no such call. Linux does it when a new page becomes executable. */
#else
#define FIND_SYMBOL 0
#define CLEAR_CACHE __builtin___clear_cache
#endif

static void serve(word operation, word number, word *payload, word size) {
  char *address = (char *)number;
  switch (operation) {
    case ALLOCATE:
      address = mmap(NULL, number, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
      if (address == MAP_FAILED) die(NO_MEMORY);
      madvise(address, number, MADV_HUGEPAGE);
      return give((word)address);
    case FREE: return give(munmap(address, payload[0]));
    case WRITE: return give((word)memcpy(address, payload, size));
    case READ: return answer(0, address, payload[0]);
    case EXECUTABLE:
      CLEAR_CACHE(address, address + payload[0]);
      return give(mprotect(address, payload[0], PROT_READ | PROT_EXEC));
    case CALL: return call(payload, size / sizeof(word) / (1 + ARGUMENTS), number);
    case READ_FILE: return read_file((char *)payload);
    case START_POOL: return start_pool(number);
    case PIN: return pin(payload, size / sizeof(word));
    case CONFINE: return confine(payload, size / sizeof(word));
    case FUNCTIONS: {
      const word functions[] = {(word)run_calls, (word)read_ring, (word)memcpy, (word)spin, (word)FIND_SYMBOL};
      return answer(0, functions, sizeof functions);
    }
  }
}

static void serve_all(void) {
  const int fatal[] = {SIGSEGV, SIGBUS, SIGILL, SIGTRAP, SIGFPE, SIGABRT, SIGALRM};
  for (size_t i = 0; i < sizeof fatal / sizeof *fatal; i++) signal(fatal[i], die);
  for (word head[3];;) {
    move(read, 0, head, sizeof head);
    word *payload = calloc(1, head[2] + sizeof(word));
    if (!payload) die(NO_MEMORY);
    move(read, 0, payload, head[2]);
    serve(head[0], head[1], payload, head[2]);
    free(payload);
  }
}

#ifdef GUEST
__attribute__((constructor)) static void take_over(void) {
  dlopen("libggml.so", RTLD_NOW | RTLD_NOLOAD); /* Android starts a preloaded library before the program's own */
  serve_all();
}
#else
/* After the command's output comes a line with its status, its seconds and its peak of memory in bytes. */
static int measure(char **command) {
  const word start = nanoseconds();
  const pid_t child = fork();
  if (!child) {
    execv(command[0], command);
    perror(command[0]);
    _exit(127);
  }
  int status;
  struct rusage usage;
  if (child < 0 || wait4(child, &status, 0, &usage) < 0) return perror(command[0]), 1;
  status = WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status);
  printf("\n%d %f %ld\n", status, (nanoseconds() - start) / 1e9, usage.ru_maxrss * 1024);
  return 0;
}

int main(int count, char **arguments) {
  if (count > 1) return measure(arguments + 1);
  serve_all();
}
#endif
