/* Noise only ever adds time. So the contenders take turns, each is judged by its best times, and a verdict is kept only
 * if those agree with one another or the gap is too wide to doubt. */
#include "race.h"

enum { BEST = 3, STEADY_ROUNDS = 5, MOST_ROUNDS = 20 };
/* In microseconds, for a process. A race may take half of what is left, so a slow CPU settles a few in each run. */
enum { ALL_RACES = 1600000, SHORTEST_RACE = 50000 };
enum { SWEPT = 64 << 20, CACHE_LINE = 64 };
static const double CLEARLY = 1.1, WIDELY = 1.5, BY_FAR = 4;

struct meeting {
  int64_t deadline;
  bool is_sure;
};

typedef struct {
  double best[BEST]; /* ascending */
  int count;
} times;

static void time_once(const contender *who, int heat, times *into) {
  const int64_t start = ggml.time_us();
  who->run(who->work[heat]);
  const double taken = (double)(ggml.time_us() - start);
  int place = (int)least(into->count++, BEST);
  for (; place && taken < into->best[place - 1]; place--)
    if (place < BEST) into->best[place] = into->best[place - 1];
  if (place < BEST) into->best[place] = taken;
}

static double last_of_best(const times *t) { return t->best[least(t->count, BEST) - 1]; }
static bool leads(const times *a, const times *b, double factor) { return last_of_best(a) * factor < b->best[0]; }
static bool is_steady(const times *t) { return t->count >= STEADY_ROUNDS && last_of_best(t) <= CLEARLY * t->best[0]; }

static bool is_settled(const times *a, const times *b) {
  const double wide = a->count >= STEADY_ROUNDS ? WIDELY : BY_FAR;
  return a->count > 1 && (leads(a, b, wide) || leads(b, a, wide) || (is_steady(a) && is_steady(b)));
}

/* A model's weights and its cache come from memory for each token, so they are pushed out of the CPU's caches. */
static void sweep(volatile char *other) {
  for (size_t i = 0; other && i < SWEPT; i += CACHE_LINE) other[i] = 1;
}

verdict race(meeting *held, contender holder, contender challenger) {
  const contender both[] = {holder, challenger};
  const span other = reserve(SWEPT);
  char *swept = other.start && commit((char *)round_up((uintptr_t)other.start, HUGE_PAGE), SWEPT)
                    ? (char *)round_up((uintptr_t)other.start, HUGE_PAGE) : NULL;
  times taken[HEATS][2] = {0};
  bool settled[HEATS] = {0};
  sweep(swept); /* the first is slow, and would misjudge the length of a round */
  for (int round = 0; round < MOST_ROUNDS && !held->is_sure; round++) {
    const int64_t start = ggml.time_us();
    for (int heat = 0; heat < HEATS; heat++) {
      if (settled[heat]) continue;
      if (heat == ONE_TOKEN) sweep(swept);
      for (int turn = round; turn < round + 2; turn++) time_once(&both[turn % 2], heat, &taken[heat][turn % 2]);
      settled[heat] = is_settled(&taken[heat][0], &taken[heat][1]);
    }
    held->is_sure = settled[ONE_TOKEN] && settled[A_PROMPT];
    if (2 * ggml.time_us() - start > held->deadline) break;
  }
  unmap(other);
  verdict found = 0;
  for (int heat = 0; heat < HEATS; heat++)
    if (leads(&taken[heat][1], &taken[heat][0], taken[heat][1].count > 1 ? CLEARLY : BY_FAR)) found |= 1 << heat;
  return found;
}

/* ---- One race for each name ---- */

/* A verdict that was not sure enough to keep still holds until the process ends. */
typedef struct result {
  line name;
  verdict found;
  struct result *next;
} result;

static result *results;
static atomic_bool racing; /* guards those, and keeps races from disturbing one another */

static bool recall(const char *name, verdict *found) {
  line forced = {0};
  add_variable(forced.text, sizeof forced.text, "TMAC" "_TAKE_ALL"); /* in two parts, or a bundle's name would replace the first */
  if (!strcmp(forced.text, "1")) return true;
  for (const result *each = results; each; each = each->next)
    if (!strcmp(each->name.text, name)) return *found = each->found, true;
  return false;
}

static void remember(const char *name, verdict found) {
  result *fresh = needed(calloc(1, sizeof *fresh));
  add(&fresh->name, "%s", name);
  fresh->found = found;
  fresh->next = results;
  results = fresh;
}

verdict verdict_on(const char *name, verdict (*hold)(meeting *, const void *), const void *subject) {
  static int64_t spent;
  verdict found = 0;
  lock(&racing);
  if (!recall(name, &found)) {
    const int64_t start = ggml.time_us(), allowed = (ALL_RACES - spent) / 2;
    if (!read_verdict(name, &found) && allowed >= SHORTEST_RACE) {
      meeting held = {.deadline = start + allowed};
      found = hold(&held, subject);
      if (held.is_sure) write_verdict(name, found);
      spent += ggml.time_us() - start;
    }
    remember(name, found);
  }
  unlock(&racing);
  return found;
}

verdict verdict_so_far(const char *name) {
  verdict found = 0;
  lock(&racing);
  if (!recall(name, &found)) read_verdict(name, &found);
  unlock(&racing);
  return found;
}

/* ---- llama.cpp as a contender ---- */

/* The backend keeps its scratch memory from one run to the next. */
typedef struct {
  void *backend, *graph;
} stock;

void *stock_work(void *context, tensor *op) {
  stock *work = needed(malloc(sizeof *work));
  *work = (stock){.backend = ggml.backend_dev_init(ggml.device, NULL), .graph = ggml.new_graph_custom(context, 16, false)};
  ggml.build_forward_expand(work->graph, op);
  ggml.backend_cpu_set_n_threads(work->backend, 1);
  return work;
}

void run_stock_work(void *work) { ggml.backend_graph_compute(((stock *)work)->backend, ((stock *)work)->graph); }

void free_stock_work(void *work) {
  ggml.backend_free(((stock *)work)->backend);
  free(work);
}
