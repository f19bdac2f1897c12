/* y = W x for weights of a few bits.
 *
 *   tmac_layer layer;
 *   tmac_find("w2g128z", outputs, inputs, 1, &layer);
 *   tmac_pack(&layer, &source, packed, tmac_packed_size(&layer));
 *   tmac_bind(&layer, packed, tmac_packed_size(&layer), NULL, NULL);
 *   tmac_matmul(&layer, x, batch, y, workspace, tmac_workspace_size(&layer, batch), NULL);
 *
 * Apart from the pool, nothing here needs libc, allocates or keeps state, and no call uses more than 32 KB of
 * stack. Threads may share a layer. Every `int` result is TMAC_OK or an error.
 */
#ifndef TMAC_H
#define TMAC_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

enum {
  TMAC_OK = 0,
  TMAC_ERROR_ARGUMENT = 1,  /* a null pointer, or a count or range out of bounds */
  TMAC_ERROR_FORMAT = 2,    /* this bundle has no such format */
  TMAC_ERROR_CPU = 3,       /* this CPU lacks the bundle's instructions */
  TMAC_ERROR_SIZE = 4,      /* a buffer is too short */
  TMAC_ERROR_ALIGNMENT = 5, /* a buffer is misaligned */
  TMAC_ERROR_LAYOUT = 6,    /* the weights were packed for another layout or shape */
  TMAC_ERROR_VALUE = 7,     /* the format can't hold a code, scale, zero point or offset exactly */
  TMAC_ERROR_TABLES = 8,    /* the workspace holds no tables for this layer and batch */
  TMAC_ERROR_THREADS = 9,   /* the system refused a thread or its memory */
  TMAC_ERROR_DAMAGED = 10,  /* the file is damaged, or holds no packed weights */
  TMAC_ERROR_VERSION = 11,  /* the file is from a later release than this bundle */
  TMAC_ERROR_NO_LAYER = 12, /* the file has no layer of that name, or none is left */
  TMAC_ERROR_NO_UNIT = 13,  /* this bundle has no kernel for a matrix unit of this CPU */
};
const char *tmac_error_text(int error);

/* ---- Finding a kernel ---- */

/* The caller owns it, and may copy it. Read the first four fields; write none. */
typedef struct tmac_layer {
  int64_t outputs, inputs;
  int64_t output_tile; /* ranges of outputs start at multiples of this */
  int64_t threads;
  const void *internal[8];
} tmac_layer;

/* Any shape of an exported format works, up to 2^24 outputs and inputs. `format` is a name in kernels.json or its
 * GGUF type's name. `threads` will share each product: it selects the kernels that were tuned for that many.
 * This asks the CPU what it can run, which is slow in a virtual machine: find once, and keep the layer.
 * A bundle with AMX kernels also asks Linux for the use of tiles, and takes its AVX-512 kernels if refused. */
int tmac_find(const char *format, int64_t outputs, int64_t inputs, int threads, tmac_layer *layer);

/* As if the layer had been found for that many threads, but quick. It keeps its weights. */
int tmac_set_threads(tmac_layer *layer, int threads);

/* Lets so many of a product's threads use the CPU's matrix unit (SME), in place of the number that tuning found, which
 * is 0 untuned. The outputs keep their bits. Without a kernel for such a unit, it gives TMAC_ERROR_NO_UNIT. */
int tmac_set_matrix_threads(tmac_layer *layer, int threads);
int tmac_matrix_threads(const tmac_layer *layer); /* the most that any batch has, or -1 without such a kernel */

/* The best of the bundle's targets that this CPU runs, such as "avx512". NULL for a layer that was not found. */
const char *tmac_target(const tmac_layer *layer);

/* Bytes. The sizes are 0 for a layer that was not found, or a batch that is negative or over 2^31.
 * A workspace also serves smaller batches. It grows with the layer's threads. */
size_t tmac_packed_size(const tmac_layer *layer);
size_t tmac_workspace_size(const tmac_layer *layer, int64_t batch);
size_t tmac_alignment(void); /* of packed weights and workspaces; x, y and the rest need only their types' */

/* ---- Packing ---- */

struct tmac_pool;

/* W = scale * sub_scale * (code - zero) + offset * sub_offset. Arrays are dense, and a row is an output.
 * In a format with a grid, the codes must be in it, and each stands for the grid's value. */
typedef struct tmac_source {
  const uint8_t *codes;    /* [outputs][inputs] */
  const float *scales;     /* [outputs][groups]; with two levels, [outputs][super-groups] */
  const float *zeros;      /* [outputs][groups], or NULL where all are `zero` */
  float zero;
  const float *offsets;    /* as scales, or NULL for none */
  const void *sub_scales;  /* two-level formats: [outputs][groups] of int8_t or uint8_t, as the format says */
  const void *sub_offsets; /* likewise */
  const float *codebook;   /* codebook formats: [2^bits] whole numbers from -128 to 127, to stand in for the codes */
  const float *factors;    /* -e4m3 formats: [outputs], which multiply the scales, or NULL for none */
} tmac_source;

/* Packing never rounds. A quantiser of your own passes its scales and offsets through this first. */
float tmac_round_scale(const tmac_layer *layer, float value);

int tmac_pack(const tmac_layer *layer, const tmac_source *source, void *packed, size_t packed_size);

/* From a tensor's bytes in a GGUF file. `type` is ggml's number for the type. `pool` may be NULL. */
int tmac_pack_gguf(const tmac_layer *layer, int type, const void *blocks, size_t blocks_size, void *packed,
                   size_t packed_size, struct tmac_pool *pool);

/* The inverse: writes the GGUF blocks of any range of rows, which needn't start or end at a tile. The layer need not
 * be bound. The bytes are those that tmac_pack_gguf was given, except where several values of a byte mean the
 * same: trits in TQ1_0 and PTQ1_0, and scales from 0x7f up in NVFP4. One of those values then stands for all.
 * Weights from tmac_pack unpack too, or give TMAC_ERROR_VALUE if the type can't hold them. */
int tmac_unpack_gguf(const tmac_layer *layer, int type, const void *packed, size_t packed_size, int64_t first_output,
                     int64_t outputs, void *blocks, size_t blocks_size);

/* A Q4_0, Q4_1, Q5_0, Q5_1 or Q8_0 tensor may have narrower codes or longer groups than its type, as those from
 * `tmac convert` do. This names the format that holds its values at their true size, such as "w2g128z". For an
 * ordinary tensor it returns TMAC_ERROR_FORMAT, after reading only its first blocks. */
int tmac_true_format(int type, const void *blocks, size_t blocks_size, int64_t outputs, int64_t inputs, char format[32]);

/* As tmac_pack_gguf and tmac_unpack_gguf, for a layer of that format. */
int tmac_pack_narrowed(const tmac_layer *layer, int type, const void *blocks, size_t blocks_size, void *packed,
                       size_t packed_size, struct tmac_pool *pool);
int tmac_unpack_narrowed(const tmac_layer *layer, int type, const void *packed, size_t packed_size, int64_t first_output,
                         int64_t outputs, void *blocks, size_t blocks_size);

/* Gives the layer its weights, which must outlive it. `bias` is [outputs] or NULL.
 * `order` is [inputs] or NULL: column j of the codes multiplies x[order[j]]. */
int tmac_bind(tmac_layer *layer, const void *packed, size_t packed_size, const float *bias, const int32_t *order);

/* Looks up an embedding: `values` is [count][inputs], and gets those rows of a bound layer's W, without the bias. */
int tmac_read_rows(const tmac_layer *layer, const int64_t *rows, int64_t count, float *values);

/* ---- The file that `tmac export --weights` wrote ----
 *
 *   tmac_file_open(data, size, &file);
 *   tmac_file_find(&file, "blk.0.ffn_up.weight", &stored);
 *   tmac_find(stored.format, stored.outputs, stored.inputs, threads, &layer);
 *   tmac_load(&layer, &stored, room, tmac_load_size(&layer, &stored), pool);
 *
 * These structs are the caller's, as a layer is. They point into the file's bytes, which must outlive them and the
 * layers, and not change. Whatever the bytes are, nothing outside them is read. */

typedef struct tmac_file {
  int64_t layers;
  const void *internal[7];
} tmac_file;

typedef struct tmac_stored {
  int64_t outputs, inputs;
  const void *packed; /* as the file has them: only tmac_load checks these bytes */
  size_t packed_size;
  char format[96];
  const void *internal[12];
} tmac_stored;

/* Checks the index, and reads no weights. `data` is a multiple of 4, and best one of tmac_alignment(). */
int tmac_file_open(const void *data, size_t size, tmac_file *file);

/* Lists the layers: gives the one after `previous`, which may be `stored` itself, or with NULL the first. */
int tmac_file_next(const tmac_file *file, const tmac_stored *previous, tmac_stored *stored);

/* Names are UTF-8. Each call searches the index from its start, so take thousands of layers with tmac_file_next. */
int tmac_file_find(const tmac_file *file, const char *name, tmac_stored *stored);

/* As snprintf does, it returns the name's length, and writes what fits with a final 0. */
size_t tmac_stored_name(const tmac_stored *stored, char *name, size_t size);

/* The room that tmac_load needs. It is 0 where the weights are used in place: the file is aligned, and was packed for
 * the target that this CPU runs. Otherwise it is a little over tmac_packed_size, and grows with the layer's threads. */
size_t tmac_load_size(const tmac_layer *layer, const tmac_stored *stored);

/* Verifies the weights' checksum, and binds them with their bias and order. If need be, it first repacks them into
 * `room`, which is aligned and must outlive the layer. `pool` may be NULL. */
int tmac_load(tmac_layer *layer, const tmac_stored *stored, void *room, size_t room_size, struct tmac_pool *pool);

/* ---- Multiplying ---- */

/* Runs task(context, i) for each i below `tasks`, on at most `threads` threads, and returns when all are done.
 * Use tmac_pool_create, or put this first in a struct of your own. */
typedef struct tmac_pool {
  void (*run)(struct tmac_pool *pool, int threads, void (*task)(void *, int64_t), void *context, int64_t tasks);
} tmac_pool;

/* x is [batch][inputs] and y is [batch][outputs]; they may overlap. With no pool, the calling thread does it all. */
int tmac_matmul(const tmac_layer *layer, const float *x, int64_t batch, float *y, void *workspace,
                size_t workspace_size, tmac_pool *pool);

/* One of a group's products: a layer, and the tokens that it multiplies. Fields that you leave at 0 mean "all". */
typedef struct tmac_product {
  const tmac_layer *layer;
  int64_t batch;
  float *y;
  int64_t y_stride;
  const int64_t *x_rows; /* [batch]: token i is at x + x_rows[i] * x_stride. NULL means 0, 1, 2... */
  const int64_t *y_rows; /* [batch]: its result goes to y + y_rows[i] * y_stride. Likewise. */
  int64_t first_output, outputs; /* a range of whole output tiles, with which each row of y then starts */
} tmac_product;

/* For up to 2^24 products, whose batches add up to `tokens`. Where their layers differ, take the largest answer.
 * It also serves the same layers when they are set to fewer threads. */
size_t tmac_group_workspace_size(const tmac_layer *layer, int64_t products, int64_t tokens);

/* Several products as one piece of work: a mixture's experts, or Q, K and V. Neighbours in the list share their tables
 * where their tokens and kernels allow it. It uses as many threads as the layer with the fewest.
 * Strides count floats. Rows aren't checked, and no result may overlap x or another result. */
int tmac_matmul_group(const tmac_product *products, int64_t count, const float *x, int64_t x_stride, void *workspace,
                      size_t workspace_size, tmac_pool *pool);

/* The same on threads that are already running, numbered from 0. One calls tmac_group_start, and then each does
 *
 *   for (int64_t step = 0; barrier(), step < tmac_group_steps(workspace); step++)
 *     while (tmac_group_task(workspace, step, thread)) continue;
 *
 * A task returns 0 when none is left for this thread. Threads take over one another's work, so only thread 0 has to
 * come. The layers and rows must last until the end. */
int tmac_group_start(const tmac_product *products, int64_t count, const float *x, int64_t x_stride, void *workspace,
                     size_t workspace_size);
int64_t tmac_group_steps(const void *workspace);
int64_t tmac_group_task(void *workspace, int64_t step, int64_t thread);

/* The two halves of tmac_matmul, for a caller's own threads. Finish every token's tables before accumulating.
 * Layers with the same format, inputs and order can share the tables; where they can't, the error is
 * TMAC_ERROR_TABLES, but a different order goes unnoticed.
 * x and y point to the whole batch, and strides count floats from one token to the next. */
int tmac_precompute(const tmac_layer *layer, const float *x, int64_t x_stride, int64_t batch, int64_t first_token,
                    int64_t tokens, void *workspace, size_t workspace_size);
/* The range ends at a multiple of output_tile, or at the last output. */
int tmac_accumulate(const tmac_layer *layer, const void *workspace, size_t workspace_size, int64_t batch,
                    int64_t first_output, int64_t outputs, float *y, int64_t y_stride);

/* ---- Attention ----
 *
 *   y = softmax(soft_cap * tanh(scale * q . k / soft_cap) + slope * mask) v
 *
 *   tmac_find_attention("F16", 128, "F16", 128, &attention);
 *   tmac_attend(&attention, &heads, threads, workspace, tmac_attention_workspace_size(&attention, &heads, threads), pool);
 */

typedef struct tmac_attention {
  const char *target; /* as tmac_target gives it */
  const void *internal;
} tmac_attention;

/* The types are F16, BF16, Q8_0 or Q4_0, as llama.cpp stores them, and the sizes are a head's. Find once, and keep it. */
int tmac_find_attention(const char *key_type, int64_t key_size, const char *value_type, int64_t value_size,
                        tmac_attention *attention);

/* An array of dense rows, and the bytes from one row, one head and one sequence to the next. */
typedef struct tmac_rows {
  const void *data;
  int64_t row, head, sequence;
} tmac_rows;

/* What you leave at 0 is not used, apart from `scale`. */
typedef struct tmac_heads {
  int64_t sequences, tokens, keys; /* each sequence has so many tokens, and keys of its own */
  int64_t heads, key_heads;        /* neighbouring query heads share a key head */
  tmac_rows q;                     /* floats, with a row for each token */
  tmac_rows k, v;                  /* a row for each key. They may overlap. */
  tmac_rows mask;                  /* float16, with a row of `keys` for each token. -inf hides a key. */
  int64_t mask_heads, mask_sequences; /* head h has the mask's h % mask_heads, and likewise a sequence */
  const int32_t *key_rows;            /* [sequences][keys]: each key's row of k and v, or -1 for none. Not checked. */
  const float *sinks;                 /* [heads]: one more logit for each softmax, which has no value */
  float *y;                           /* [sequences][tokens][heads][value_size]. It overlaps nothing else. */
  float scale, soft_cap;
  float max_bias; /* ALiBi's, from which each head's slope follows */
} tmac_heads;

/* It reads no pointer, and is 0 where a count is out of bounds. It also serves fewer threads, and fewer keys. */
size_t tmac_attention_workspace_size(const tmac_attention *attention, const tmac_heads *heads, int threads);

/* A token that sees no key gives zeros. Whatever a hidden key or value holds, NaN included, doesn't count.
 * The same `threads` give the same bits, with or without a pool. */
int tmac_attend(const tmac_attention *attention, const tmac_heads *heads, int threads, void *workspace,
                size_t workspace_size, tmac_pool *pool);

/* The same on threads that are already running, used as tmac_group_start, tmac_group_steps and tmac_group_task are. */
int tmac_attention_start(const tmac_attention *attention, const tmac_heads *heads, int threads, void *workspace,
                         size_t workspace_size);
int64_t tmac_attention_steps(const void *workspace);
int64_t tmac_attention_task(void *workspace, int64_t step, int64_t thread);

/* ---- The optional pool, which needs libc's threads ---- */

/* `threads` counts the caller's own, and is capped at the cores that the process may use. Workers spin briefly,
 * then sleep. A caller that finds the pool busy, or is the child of a fork, does the work alone. */
int tmac_pool_create(int threads, tmac_pool **pool);
void tmac_pool_destroy(tmac_pool *pool);

#ifdef __cplusplus
}
#endif
#endif
