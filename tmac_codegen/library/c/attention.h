/* Attention: the generated tables, and what attention_part.c does for attention.c.
 *
 * A row is one query head of one token. A group is the rows that read one key head: `sharing` for each token.
 * A block is as many of a group's rows as a kernel takes, and a tile as many keys.
 */
#pragma once
#include "catalogue.h"

enum { MOST_TILE_KEYS = 64 };

/* Adds a tile to a block's state: each row's top, then each one's total, then their outs. `starts` count the 2-byte
 * words from a head's first key or value to each of the tile's. Meanwhile it prefetches a tile's worth of rows from
 * `ahead`, which lie `step` bytes apart. */
typedef void attend_kernel(const void *queries, const void *keys, const void *values, const int64_t *key_starts,
                           const int64_t *value_starts, const float *bias, float *state, const void *keys_ahead,
                           const void *values_ahead, int64_t keys_step, int64_t values_step, int64_t has_bias, float cap);
typedef void tile_kernel(const void *keys, const void *values, const int64_t *key_starts, const int64_t *value_starts,
                         void *prepared);
typedef void query_kernel(const float *queries, void *rounded);

/* Serves groups from `first_rows` up to the next one's. */
typedef struct {
  int64_t first_rows;
  int64_t rows, keys, panel;
  int rows_last; /* whether a block's queries, bias and outs have its rows side by side */
  attend_kernel *attend;
  tile_kernel *prepare; /* or NULL. `attend` then takes what it leaves in place of the keys. */
  /* Optional: the same in integers. Rounded queries start with their lengths, and a tile with its keys' and values'. */
  query_kernel *round_queries;
  tile_kernel *round_tile;
  attend_kernel *attend_rounded;
} attention_kernels;

/* One kind of cache on one target. Better targets come first. */
typedef struct {
  const char *key_type, *value_type;
  int64_t key_size, value_size;
  int64_t key_bytes, value_bytes; /* of a row */
  const char *target;
  uint32_t features;
  int choice_count;
  const attention_kernels *choices;
} attention_entry;

extern const attention_entry tmac_attention_entries[];
extern const int tmac_attention_entry_count;

/* A call, with its sizes worked out. */
typedef struct {
  tmac_heads in;
  const attention_entry *entry;
  const attention_kernels *kernels;
  int64_t groups, sharing;           /* Where each head has a mask of its own, each is a group. */
  int64_t part_groups, part_tokens;  /* at most */
  int64_t blocks;                    /* in a group of a part, at most */
  int64_t query_bytes, state_floats; /* of a block */
} attention_call;

typedef struct {
  int64_t sequence;
  range groups, tokens, keys;
} attention_part;

/* A state is a line that says whether it met any key, and then each group's blocks. */
int64_t tmac_part_state_bytes(const attention_call *call);
int64_t tmac_part_scratch_bytes(const attention_call *call);
void tmac_part_attend(const attention_call *call, const attention_part *part, char *state, char *scratch);

/* Writes one group's results, from the states that `count` parts left for their ranges of keys.
 * It may use `spare`, another state, and the scratch memory. */
void tmac_part_finish(const attention_call *call, const attention_part *part, int64_t group, const char *states,
                      int64_t count, char *spare, char *scratch);
