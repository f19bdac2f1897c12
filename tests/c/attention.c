/* Attention's promises in tmac.h, for a bundle with attention:8/2:64:F16. Every buffer ends at a guard page. */
#define _GNU_SOURCE
#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "tmac.h"

#define EXPECT(condition) \
  if (!(condition)) printf("line %d: %s\n", __LINE__, #condition), exit(1)

enum { SIZE = 64, HEADS = 8, KEY_HEADS = 2, MANY = 16 };
static tmac_attention attention;

static void *guarded(size_t size) {
  const size_t page = (size_t)getpagesize(), whole = (size + page - 1) / page * page;
  char *start = mmap(NULL, whole + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  EXPECT(!mprotect(start + page, whole, PROT_READ | PROT_WRITE));
  return memset(start + page + whole - size, 0xff, size);
}

/* float16 numbers of either sign, from 0.25 to 2. */
static tmac_rows random_cache(int64_t keys) {
  uint16_t *halves = guarded((size_t)keys * KEY_HEADS * SIZE * 2);
  for (int64_t i = 0; i < keys * KEY_HEADS * SIZE; i++) halves[i] = (uint16_t)(rand() % 2 << 15 | (0x3400 + rand() % 0xc00));
  return (tmac_rows){.data = halves, .row = KEY_HEADS * SIZE * 2, .head = SIZE * 2};
}

static size_t y_bytes(const tmac_heads *h) { return (size_t)(h->sequences * h->tokens) * HEADS * SIZE * sizeof(float); }

static tmac_heads question(int64_t tokens, int64_t keys) {
  tmac_heads h = {.sequences = 1, .tokens = tokens, .keys = keys, .heads = HEADS, .key_heads = KEY_HEADS, .scale = 0.125f};
  float *q = guarded(y_bytes(&h));
  uint16_t *mask = guarded((size_t)(tokens * keys) * 2);
  for (int64_t i = 0; i < tokens * HEADS * SIZE; i++) q[i] = (float)(rand() % 2001 - 1000) / 400;
  for (int64_t i = 0; i < tokens * keys; i++) mask[i] = i % keys > keys - tokens + i / keys ? 0xfc00 : 0;
  h.q = (tmac_rows){.data = q, .row = HEADS * SIZE * 4, .head = SIZE * 4};
  h.k = random_cache(keys);
  h.v = random_cache(keys);
  h.mask = (tmac_rows){.data = mask, .row = 2 * keys};
  return h;
}

static float *answer(tmac_heads h, int threads, tmac_pool *pool) {
  const size_t size = tmac_attention_workspace_size(&attention, &h, threads);
  h.y = guarded(y_bytes(&h));
  EXPECT(tmac_attend(&attention, &h, threads, guarded(size), size, pool) == TMAC_OK);
  return h.y;
}

static int is_near(const float *a, const float *b, size_t bytes) {
  for (size_t i = 0; i < bytes / sizeof *a; i++)
    if (!(fabsf(a[i] - b[i]) < 0.005f)) return 0;
  return 1;
}

/* As if by MANY threads, in an order that none would keep to. Returns the tasks of the first step. */
static int64_t answer_by_tasks(tmac_heads *h) {
  const size_t size = tmac_attention_workspace_size(&attention, h, MANY);
  void *workspace = guarded(size);
  int64_t tasks = 0;
  h->y = guarded(y_bytes(h));
  EXPECT(tmac_attention_start(&attention, h, MANY, workspace, size) == TMAC_OK);
  for (int64_t step = 0; step < tmac_attention_steps(workspace); step++)
    while (tmac_attention_task(workspace, step, rand() % MANY)) tasks += !step;
  return tasks;
}

static void check_threads(tmac_pool *pool) {
  static const int64_t sizes[][2] = {{1, 1}, {1, 255}, {1, 8191}, {3, 1000}, {5, 4099}, {70, 333}, {200, 200}};
  for (size_t i = 0; i < sizeof sizes / sizeof *sizes; i++) {
    tmac_heads h = question(sizes[i][0], sizes[i][1]);
    const int64_t tasks = answer_by_tasks(&h);
    EXPECT(tasks >= MANY || h.keys < 4096);
    EXPECT(!memcmp(h.y, answer(h, MANY, NULL), y_bytes(&h)));
    EXPECT(!memcmp(h.y, answer(h, MANY, pool), y_bytes(&h)));
    EXPECT(is_near(h.y, answer(h, 1, NULL), y_bytes(&h)));
  }
}

/* Two sequences list the same rows of one cache: the first in order, and the second backwards among gaps. */
static void check_listed_rows(int64_t tokens) {
  enum { KEYS = 150 };
  tmac_heads h = question(tokens, KEYS);
  h.mask.data = NULL;
  const float *plain = answer(h, 2, NULL);
  const size_t bytes = y_bytes(&h);
  int32_t(*rows)[2 * KEYS] = guarded(2 * sizeof *rows);
  for (int key = 0; key < KEYS; key++) rows[0][key] = key, rows[1][2 * key + 1] = KEYS - 1 - key;
  h.sequences = 2, h.keys = 2 * KEYS, h.key_rows = rows[0];
  const float *listed = answer(h, 2, NULL);
  EXPECT(is_near(plain, listed, bytes) && is_near(plain, listed + bytes / sizeof *listed, bytes));
}

static void check_workspace(void) {
  tmac_heads h = {.sequences = 1, .heads = HEADS, .key_heads = KEY_HEADS};
  for (h.tokens = 1; h.tokens < 3000; h.tokens = 3 * h.tokens + 1)
    for (h.keys = 1; h.keys < 1 << 20; h.keys *= 3)
      for (int threads = 1; threads < 70; threads++) {
        const size_t size = tmac_attention_workspace_size(&attention, &h, threads);
        tmac_heads longer = h;
        longer.keys *= 3;
        EXPECT(size && size < (size_t)threads << 20); /* whatever the context */
        EXPECT(size <= tmac_attention_workspace_size(&attention, &h, threads + 1));
        EXPECT(size <= tmac_attention_workspace_size(&attention, &longer, threads));
      }
}

static void check_errors(void) {
  tmac_attention other;
  EXPECT(tmac_find_attention("Q8_0", SIZE, "F16", SIZE, &other) == TMAC_ERROR_FORMAT);
  EXPECT(tmac_find_attention(NULL, SIZE, "F16", SIZE, &other) == TMAC_ERROR_ARGUMENT);
  tmac_heads good = question(2, 100), h;
  good.y = guarded(y_bytes(&good));
  const size_t size = tmac_attention_workspace_size(&attention, &good, 1);
  char *workspace = guarded(size + 64);
  EXPECT(tmac_attend(&other, &good, 1, workspace, size, NULL) == TMAC_ERROR_ARGUMENT);
  EXPECT(tmac_attend(&attention, &good, 0, workspace, size, NULL) == TMAC_ERROR_ARGUMENT);
  EXPECT(tmac_attend(&attention, &good, 1, workspace, size - 1, NULL) == TMAC_ERROR_SIZE);
  EXPECT(tmac_attend(&attention, &good, 1, workspace + 8, size, NULL) == TMAC_ERROR_ALIGNMENT);
#define REFUSED(change, error) h = good, change; EXPECT(tmac_attend(&attention, &h, 1, workspace, size, NULL) == error)
  REFUSED(h.key_heads = 3, TMAC_ERROR_ARGUMENT);
  REFUSED(h.keys = -1, TMAC_ERROR_ARGUMENT);
  REFUSED(h.v.data = NULL, TMAC_ERROR_ARGUMENT);
  REFUSED(h.y = NULL, TMAC_ERROR_ARGUMENT);
  REFUSED(h.soft_cap = NAN, TMAC_ERROR_ARGUMENT);
  REFUSED(h.k.row++, TMAC_ERROR_ALIGNMENT);
  REFUSED(h.q.head += 2, TMAC_ERROR_ALIGNMENT);
}

static void *check_all(void *pool) {
  check_threads(pool);
  check_listed_rows(1);
  check_listed_rows(9);
  check_workspace();
  check_errors();
  return NULL;
}

int main(void) {
  tmac_pool *pool;
  pthread_t thread;
  pthread_attr_t small;
  EXPECT(tmac_find_attention("F16", SIZE, "F16", SIZE, &attention) == TMAC_OK && tmac_pool_create(2, &pool) == TMAC_OK);
  EXPECT(!pthread_attr_init(&small) && !pthread_attr_setstacksize(&small, 128 << 10));
  EXPECT(!pthread_create(&thread, &small, check_all, pool) && !pthread_join(thread, NULL));
  printf("%s\n", attention.target);
}
