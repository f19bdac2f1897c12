/* FLASH_ATTN_EXT: op_attention.c computes it, and attention_trial.c compares that with stock first. */
#pragma once
#include "kernels.h"
#include "race.h"

/* ggml's sources and parameters. A sparse mask's bound is only a hint. */
enum { QUERIES, KEYS, VALUES, MASK, SINKS, KEY_ROWS, KNOWN_SOURCES };
enum { SCALE, MAX_BIAS, SOFT_CAP, PRECISION, MOST_VISIBLE, KNOWN_PARAMETERS };

/* One kind of cache, and whose attention runs on it. */
typedef struct cache_kind {
  int key_type, value_type;
  int64_t key_size, value_size;
  const kernels *calls; /* NULL if it is stock's */
  tmac_attention attention;
  struct cache_kind *next;
} cache_kind;

void describe_attention(const tensor *op, tmac_heads *heads);
bool attends_as_stock_does(const cache_kind *kind);
verdict race_attention(const cache_kind *kind, const char *name); /* with llama.cpp as the challenger */
