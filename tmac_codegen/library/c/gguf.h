/* GGUF's blocks, taken apart and put together 16 at a time. Internal: the packer uses it. */
#pragma once
#include "lanes.h"

/* Where each field's items start, and how many there are in all. A real is two items, low byte first, and an integer
 * is counted from the least that the format allows. */
enum { AT_CODES = 0, AT_SUB_SCALES = 256, AT_SUB_OFFSETS = 272, AT_SCALE = 288, AT_OFFSET = 292 };
enum { AT_PLACES = 294, AT_HIGH_PLACES = 358, AT_FLAGS = 422, ITEMS = 454 };
enum { MAX_BLOCK_BYTES = 224 };
enum { SCALE_PLAIN, SCALE_HALVED, SCALE_EXPONENT, SCALE_UE4M3 };

/* `Bits`, `Trits` and `Scattered` of models/ggml_types.py, which explains them. A byte holds `per_byte` items. */
typedef struct {
  int is_trits, at, size, run, per_byte, first_item, width, shift, first_bit, flip;
  const uint16_t *starts; /* of `size` scattered items, or NULL */
} tmac_gguf_part;

typedef struct {
  int id;             /* ggml's number for the type */
  const char *format; /* the canonical name */
  int inputs, bytes;  /* of a block */
  float zero;
  int scale_coding;
  int8_t codebook[16];
  int has_places, even_flags;
  float factor;
  int part_count;
  const tmac_gguf_part *parts;
} tmac_gguf_type;

/* The generator writes these from models/ggml_types.py. */
extern const tmac_gguf_type tmac_gguf_types[];
extern const int tmac_gguf_type_count;

/* Sets the items of the fields that the type has. The scale becomes the bits of the format's own real. */
void tmac_gguf_split(const tmac_gguf_type *type, const uint8_t *const blocks[LANES], lanes items[ITEMS]);

/* The inverse, into `count` blocks that follow one another. It changes `items`, and returns 0 if the type can't hold
 * the items of some lane. */
int tmac_gguf_join(const tmac_gguf_type *type, lanes items[ITEMS], uint8_t *blocks, int count);
