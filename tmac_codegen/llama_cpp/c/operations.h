/* An operation of ggml's that we compute. To add one, write an op_*.c that defines it, and list it in operations.c. */
#pragma once
#include "buffer.h"

typedef struct {
  /* Asked of every such node on the CPU, whatever buffers it reads: by one thread as a graph is planned, which is the
   * time to build or try kernels, and then by each that computes. All the answers for a node must agree. */
  bool (*takes)(const tensor *op);
  size_t (*scratch_size)(const tensor *op, int threads);        /* it replaces stock's */
  void (*compute)(tensor *op, const worker *me, char *scratch); /* on each thread. ggml's own barrier follows. */
} operation;

object *make_hooks(void);
