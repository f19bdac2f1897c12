/* The comment over each decoder lists the block's fields in order, with their sizes in bytes. */
#include "gguf.h"

#include <stddef.h>

enum { HALF_SIGN = 0x8000, HALF_INFINITY = 0x7C00, HALF_EXPONENT_ONE = 0x0400 };

static uint16_t half_at(const uint8_t *raw) { return (uint16_t)(raw[0] | raw[1] << 8); }

static uint16_t half_doubled(uint16_t half) {
    unsigned sign = half & HALF_SIGN, size = half & (HALF_SIGN - 1);
    if (size >= HALF_INFINITY) return half;
    size += size < HALF_EXPONENT_ONE ? size : HALF_EXPONENT_ONE; /* a subnormal has no exponent to raise */
    return (uint16_t)(sign | (size < HALF_INFINITY ? size : HALF_INFINITY));
}

/* Each run of `run` bytes gives the lowest field of all its bytes, then the next field of all, and so on. */
static void unpack(const uint8_t *raw, int bytes, int bits, int run, uint8_t *codes) {
    for (int start = 0; start < bytes; start += run)
        for (int shift = 0; shift < 8; shift += bits)
            for (int i = 0; i < run; i++) *codes++ = (uint8_t)(raw[start + i] >> shift & ((1 << bits) - 1));
}

/* A byte is a fraction of 256, and its trits are that fraction's digits in base 3. */
static void unpack_trits(const uint8_t *raw, int run, int digits, uint8_t *codes) {
    for (int i = 0; i < run; i++) {
        unsigned fraction = raw[i];
        for (int digit = 0; digit < digits; digit++) {
            fraction = (fraction & 255) * 3;
            codes[digit * run + i] = (uint8_t)(fraction >> 8);
        }
    }
}

/* d 2, signs 16. ±d is 2d * (bit - 0.5). */
static void decode_q1_0(const uint8_t *raw, tmac_gguf_block *block) {
    block->scale = half_doubled(half_at(raw));
    block->offset = 0;
    unpack(raw + 2, 16, 1, 1, block->codes);
}

/* d 2, codes 16 */
static void decode_q2_0(const uint8_t *raw, tmac_gguf_block *block) {
    block->scale = half_at(raw);
    block->offset = 0;
    unpack(raw + 2, 16, 2, 1, block->codes);
}

/* five trits a byte 32 and 16, four trits a byte 4, d 2 */
static void decode_tq1_0(const uint8_t *raw, tmac_gguf_block *block) {
    block->scale = half_at(raw + 52);
    block->offset = 0;
    unpack_trits(raw, 32, 5, block->codes);
    unpack_trits(raw + 32, 16, 5, block->codes + 160);
    unpack_trits(raw + 48, 4, 4, block->codes + 240);
}

/* codes 64, d 2 */
static void decode_tq2_0(const uint8_t *raw, tmac_gguf_block *block) {
    block->scale = half_at(raw + 64);
    block->offset = 0;
    unpack(raw, 64, 2, 32, block->codes);
}

/* sub-scale and sub-offset nibbles 16, codes 64, d 2, dmin 2 */
static void decode_q2_k(const uint8_t *raw, tmac_gguf_block *block) {
    block->scale = half_at(raw + 80);
    block->offset = half_at(raw + 82) ^ HALF_SIGN;
    unpack(raw + 16, 64, 2, 32, block->codes);
    for (int group = 0; group < 16; group++) {
        block->sub_scales[group] = (int8_t)(raw[group] & 15);
        block->sub_offsets[group] = (int8_t)(raw[group] >> 4);
    }
}

/* codes' top bits 32, their low bits 64, sub-scales' low nibbles 8, their top bits 4, d 2 */
static void decode_q3_k(const uint8_t *raw, tmac_gguf_block *block) {
    uint8_t low[16], top[16];
    block->scale = half_at(raw + 108);
    block->offset = 0;
    unpack(raw + 32, 64, 2, 32, block->codes);
    for (int bit = 0; bit < 8; bit++)
        for (int i = 0; i < 32; i++) block->codes[bit * 32 + i] |= (uint8_t)((raw[i] >> bit & 1) << 2);
    unpack(raw + 96, 8, 4, 8, low);
    unpack(raw + 104, 4, 2, 4, top);
    for (int group = 0; group < 16; group++) block->sub_scales[group] = (int8_t)((low[group] | top[group] << 4) - 32);
}

/* d 2, codes 16 */
static void decode_q4_0(const uint8_t *raw, tmac_gguf_block *block) {
    block->scale = half_at(raw);
    block->offset = 0;
    unpack(raw + 2, 16, 4, 16, block->codes);
}

/* d 2, offset 2, codes 16 */
static void decode_q4_1(const uint8_t *raw, tmac_gguf_block *block) {
    block->scale = half_at(raw);
    block->offset = half_at(raw + 2);
    unpack(raw + 4, 16, 4, 16, block->codes);
}

/* d 2, dmin 2, sub-scales 4, sub-offsets 4, shared 4, codes 128.
 * Groups 0-3 have the low six bits of the sub-scale and sub-offset bytes. Groups 4-7 have a nibble of a shared
 * byte, under the two bits left over. */
static void decode_q4_k(const uint8_t *raw, tmac_gguf_block *block) {
    block->scale = half_at(raw);
    block->offset = half_at(raw + 2) ^ HALF_SIGN;
    unpack(raw + 16, 128, 4, 32, block->codes);
    for (int i = 0; i < 4; i++) {
        int scale = raw[4 + i], offset = raw[8 + i], shared = raw[12 + i];
        block->sub_scales[i] = (int8_t)(scale & 63);
        block->sub_offsets[i] = (int8_t)(offset & 63);
        block->sub_scales[4 + i] = (int8_t)(scale >> 6 << 4 | (shared & 15));
        block->sub_offsets[4 + i] = (int8_t)(offset >> 6 << 4 | shared >> 4);
    }
}

static const tmac_gguf_type TYPES[] = {
    {2, "w4g32", 32, 18, 8, decode_q4_0},
    {3, "w4g32o", 32, 20, 0, decode_q4_1},
    {10, "w2g16o-k256u4", 256, 84, 0, decode_q2_k},
    {11, "w3g16-k256s6", 256, 110, 4, decode_q3_k},
    {12, "w4g32o-k256u6", 256, 144, 0, decode_q4_k},
    {34, "w2g256", 256, 54, 1, decode_tq1_0},
    {35, "w2g256", 256, 66, 1, decode_tq2_0},
    {41, "w1g128", 128, 18, 0.5f, decode_q1_0},
    {42, "w2g64", 64, 18, 1, decode_q2_0},
};

const tmac_gguf_type *tmac_gguf_find(int id) {
    for (size_t i = 0; i < sizeof TYPES / sizeof *TYPES; i++)
        if (TYPES[i].id == id) return &TYPES[i];
    return NULL;
}
