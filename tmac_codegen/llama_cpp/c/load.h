/* One load of one model: the matrices that the program offered, and what became of each. */
#pragma once
#include "race.h"

enum { LEAST_LEFT = 512 << 20 }; /* of the free memory, for the context */

typedef enum {
  PACKED, MAPPED, AWAITED,
  NO_KERNELS, FAILED_TRIAL, SLOWER_FOR_A_TOKEN, SLOWER_FOR_A_PROMPT, FOR_THE_GPU, NO_MEMORY, UNPACKABLE, FATES
} fate;

/* Of a race that llama.cpp challenged us to. It is PACKED if we keep the work. */
static inline fate fate_after(verdict found) {
  return won(found, ONE_TOKEN) ? SLOWER_FOR_A_TOKEN : won(found, A_PROMPT) ? SLOWER_FOR_A_PROMPT : PACKED;
}
static inline bool is_slower(fate fate) { return fate == SLOWER_FOR_A_TOKEN || fate == SLOWER_FOR_A_PROMPT; }

typedef struct {
  tensor matrix;
  bool multiplied; /* false for an embedding that is not also the output matrix */
  void *stock_type; /* of the buffer that it would be in without us */
  fate fate;
  int64_t added_bytes; /* by a wide layout, if it is to have one */
} offer;

typedef struct load {
  offer *offers;
  size_t count;
  int64_t locked_before;          /* to tell whether llama.cpp locks this model in memory */
  int64_t room;                   /* for more tensors in our buffer; buffer.c decides which of them to pack */
  const char *target;             /* of the kernels in use */
  const struct kernels *on_trial; /* if this is a trial's load, the kernels that it tries */
  uintptr_t thread;
  bool has_buffer, has_planned, has_spent;
  atomic_bool reported;
  struct load *next;
} load;

/* ggml names no load in its calls, but one thread makes all of a load's, up to the allocation of its buffer. */
load *begin_load(void);
load *current_load(void); /* the calling thread's */
load *take_load(void);    /* likewise, for a new buffer, which then owns it */
void abandon_load(void);  /* the calling thread's, if it never got a buffer */
void end_load(load *model);
void free_load(load *model);

bool accept_offer(const tensor *op); /* of its first source */
bool is_multiplied(const load *model, const tensor *t);
offer *find_offer(const load *model, const tensor *t);    /* or NULL */
offer *awaited_offer(const load *model, const tensor *t); /* or NULL */
bool can_change_buffers(const tensor *t);
void settle(load *model, const tensor *t, fate fate);
void note_stock_weights(const tensor *t); /* that an operation reads from another buffer than ours */

/* In spending.c. The plan is made once, after the last offer. */
void plan_spending(load *model);
bool is_wide(const load *model, const tensor *t); /* whether its kernels are in the library of wide layouts */

/* In race_products.c: by the verdict on a type, if it has one yet. */
fate fate_so_far(int type, void *stock_type);

/* In report.c. */
const char *reason_for(fate fate); /* NULL for work that we keep */
void report(load *model);
void report_no_offers(void);
void report_if_projector(const tensor *t);
