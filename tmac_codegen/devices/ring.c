/* Passes over a ring of copies of an operand, with no Python between one and the next. */
#include "tmac.h"

typedef int64_t word;
typedef int function(word, word, word, word, word, word, word, word, word);

/* Each call is a function's address and nine arguments. Returns the first error. */
int64_t run_calls(const word (*calls)[10], int64_t count) {
  int error = TMAC_OK;
  for (int64_t i = 0; i < count && !error; i++) {
    const word *a = calls[i];
    error = ((function *)a[0])(a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9]);
  }
  return error;
}

typedef struct {
  const char *start;
  int64_t lines; /* in each stream */
  int streams, ahead;
} reading;

/* One load brings in a whole cache line. */
static inline __attribute__((always_inline)) void read_streams(const char *start, int64_t lines, int streams, int ahead) {
  for (int64_t line = 0; line < lines; line++)
#pragma unroll
    for (int stream = 0; stream < streams; stream++) {
      const char *at = start + (stream * lines + line) * 64;
      if (ahead) __builtin_prefetch(at + ahead);
      (void)*(const volatile uint64_t *)at;
    }
}

static void read_share(void *context, int64_t share) {
  const reading *r = context;
  const char *start = r->start + share * r->streams * r->lines * 64;
  switch (r->streams) {
    case 1: read_streams(start, r->lines, 1, r->ahead); break;
    case 2: read_streams(start, r->lines, 2, r->ahead); break;
    case 4: read_streams(start, r->lines, 4, r->ahead); break;
    default: read_streams(start, r->lines, 8, r->ahead);
  }
}

/* Reads each copy as 1, 2, 4 or 8 streams on each thread, and does nothing else. Returns the bytes read of one. */
int64_t read_ring(const char *ring, int64_t copies, int64_t bytes, int streams, int ahead, int threads, tmac_pool *pool) {
  reading r = {ring, bytes / 64 / streams / threads, streams, ahead};
  for (int64_t i = 0; i < copies; i++, r.start += bytes)
    if (threads > 1)
      pool->run(pool, threads, read_share, &r, threads);
    else
      read_share(&r, 0);
  return r.lines * 64 * streams * threads;
}
