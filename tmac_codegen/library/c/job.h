/* One layer against its tokens: what multiply.c does for group.c. */
#pragma once
#include "catalogue.h"

#define MAX_BATCH ((int64_t)1 << 31)
enum { SCRATCH_FLOATS = 8192 };

typedef struct {
  const tmac_layer *layer;
  int64_t batch;
  const float *x;
  float *y;
  int64_t x_stride, y_stride;
  const int64_t *x_rows, *y_rows; /* or NULL, for rows in order */
  int64_t origin;                 /* the output that a row of y starts with */
  char *tokens;                   /* their tables */
  float *scratch;                 /* with y_rows: where results wait to be scattered */
  int64_t thread, threads;        /* who works on it, of how many. Both are 0 outside a team. */
} job;

/* The first bytes of a workspace say what its tables were built for. */
typedef struct __attribute__((may_alias)) {
  uint64_t tables;
  int64_t inputs, batch;
} label;

/* The choice that takes the first tokens of the batch. */
const choice *tmac_job_choice(const job *j);
label tmac_job_label(const job *j);
/* Enough for one token, whichever kernel takes it. */
int64_t tmac_job_token_bytes(const tmac_layer *layer);
void tmac_job_build(const job *j, range tokens);
/* A tile of tokens belongs to the range that holds its first. */
void tmac_job_multiply(const job *j, range blocks, range tokens);

static inline int same_label(label a, label b) {
  return a.tables == b.tables && a.inputs == b.inputs && a.batch == b.batch;
}

/* The blocks in each of as few equal panels as the knob allows. */
static inline int64_t panel_blocks(const choice *c, int64_t blocks) {
  return ceil_div(blocks, ceil_div(blocks, c->panel) * c->kernel->streams) * c->kernel->streams;
}

static inline int check_floats(const float *values, int64_t stride, int64_t width, int64_t batch) {
  if ((batch && !values) || (batch > 1 && stride < width)) return TMAC_ERROR_ARGUMENT;
  return (uintptr_t)values % sizeof(float) ? TMAC_ERROR_ALIGNMENT : TMAC_OK;
}

static inline int is_whole_tiles(const tmac_layer *layer, int64_t first_output, int64_t outputs) {
  if (first_output < 0 || outputs < 0 || outputs > layer->outputs - first_output) return 0;
  const int64_t rows = layout_of(layer)->rows, end = first_output + outputs;
  return !outputs || (first_output % rows == 0 && (end == layer->outputs || end % rows == 0));
}
