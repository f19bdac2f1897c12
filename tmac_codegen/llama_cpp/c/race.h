/* A race times two ways to do the same work, on the calling thread. Its verdict is kept for this CPU, ggml and kernels. */
#pragma once
#include "ggml.h"

enum { ONE_TOKEN, A_PROMPT, HEATS, PROMPT_TOKENS = 64 };

/* A bit for each heat in which the challenger was clearly the faster. A tie goes to the holder. */
typedef int verdict;
static inline bool won(verdict found, int heat) { return found >> heat & 1; }
static inline int64_t tokens_in(int heat) { return heat == A_PROMPT ? PROMPT_TOKENS : 1; }

typedef struct {
  void (*run)(void *work);
  void *work[HEATS];
} contender;

/* Unless `name` has a verdict, this calls `hold`, which readies two contenders and returns what `race` does, or 0 if
 * it can't. All of that counts towards the time that a process may spend. With none left, the holder stays. */
typedef struct meeting meeting;
verdict verdict_on(const char *name, verdict (*hold)(meeting *, const void *subject), const void *subject);
verdict race(meeting *, contender holder, contender challenger);
verdict verdict_so_far(const char *name); /* without a race */

/* llama.cpp's own way to compute an operation, as a contender's work. */
void *stock_work(void *context, tensor *op);
void run_stock_work(void *work);
void free_stock_work(void *work);

/* In verdicts.c: their files. */
bool read_verdict(const char *name, verdict *found);
void write_verdict(const char *name, verdict found);
void add_cache_folder(line *path); /* the one that storage/home.py names. It adds nothing if there is none. */
