/* Between a GGUF block's items and a grid's layouts: the symbols of a table, or the codes of weighted planes. Internal: pack_gguf.c uses it. */
#pragma once
#include "catalogue.h"
#include "gguf.h"

enum { MOST_SYMBOLS = 128 }; /* in a block of 256 inputs */
typedef lanes symbol[2];     /* its low byte, and its high byte */
typedef uint16_t wide_lanes __attribute__((vector_size(2 * LANES), may_alias));
typedef uint64_t halves __attribute__((vector_size(LANES)));

static inline lanes flag_of(int flag_run, const lanes items[ITEMS], int index) {
  return flag_run == 1 ? bits_of(items[AT_FLAGS + (index >> 3)], index & 7, splat(1)) : items[AT_FLAGS + index];
}

static inline void add_flag(const grid *g, lanes items[ITEMS], int index, lanes flag) {
  if (g->flag_run == 1)
    items[AT_FLAGS + (index >> 3)] |= up(flag, index & 7);
  else
    items[AT_FLAGS + index] |= flag;
}

/* Where symbols hold flags, the bit of one that has the flag of its code `index`. */
static inline int flag_bit(const layout *l, int index) { return index * l->grid->level_bits + l->bits - 1; }

/* The types that have a grid and no places hold trits, and their grid's entries count in base 3. */
static void places_of_trits(const layout *l, lanes items[ITEMS]) {
  for (int run = 0; run < l->inputs / 4; run++) {
    const lanes *trits = items + AT_CODES + 4 * run;
    items[AT_PLACES + run] = trits[0] + 3 * trits[1] + 9 * trits[2] + 27 * trits[3];
  }
}

/* Each lane's place in the grid. They go through memory, from which single numbers are quickest to take. */
static inline void store_places(const grid *g, const lanes items[ITEMS], int run, volatile wide_lanes *places) {
  const lanes low = items[AT_PLACES + run], high = g->count > 256 ? items[AT_HIGH_PLACES + run] : splat(0);
  *places = __builtin_convertvector(low, wide_lanes) | __builtin_convertvector(high, wide_lanes) << 8;
}

static inline size_t place_in(const volatile wide_lanes *places, int lane) { return ((const volatile uint16_t *)places)[lane]; }

static inline void set_symbol(symbol *own, const wide_lanes *value, int is_long) {
  (*own)[0] = __builtin_convertvector(*value, lanes), (*own)[1] = is_long ? __builtin_convertvector(*value >> 8, lanes) : splat(0);
}

/* Where symbols hold flags: `run` codes each, with `level_bits` for a code. */
SPECIALISED void put_flags_in_symbols(const layout *l, const lanes items[ITEMS], symbol *symbols, int run, int level_bits, int flag_run) {
  const int top = l->bits - 1, inputs = l->inputs, shift = __builtin_ctz(flag_run);
  for (int first = 0; first < inputs; first += 8)
#pragma clang loop unroll(full)
    for (int i = 0; i < 8; i++) {
      const int place = (first + i) % run * level_bits; /* a code never straddles two bytes */
      symbols[(first + i) / run][place >> 3] |= up(flag_of(flag_run, items, (first + i) >> shift), (place & 7) + top);
    }
}

static void to_symbols(const layout *l, const tmac_gguf_type *type, lanes items[ITEMS], symbol *symbols) {
  const grid g = *l->grid;
  const int each = g.run / g.symbol_run, runs = l->inputs / g.run, is_long = l->spelling.count > 256;
  if (!type->has_places) places_of_trits(l, items);
  for (int run = 0; run < runs; run++) {
    symbol *own = symbols + run * each;
    if (g.symbols_are_places) {
      own[0][0] = items[AT_PLACES + run], own[0][1] = g.count > 256 ? items[AT_HIGH_PLACES + run] : splat(0);
      continue;
    }
    volatile wide_lanes places;
    store_places(&g, items, run, &places);
    if (each == 1) {
      wide_lanes found;
#pragma clang loop unroll(full)
      for (int lane = 0; lane < LANES; lane++) found[lane] = g.symbols[place_in(&places, lane)];
      set_symbol(own, &found, is_long);
    }
    for (int i = 0; i + 1 < each; i += 2) { /* one load brings two symbols */
      uint32_t __attribute__((vector_size(4 * LANES))) two;
#pragma clang loop unroll(full)
      for (int lane = 0; lane < LANES; lane++) two[lane] = *(const loose_u32 *)(g.symbols + i + place_in(&places, lane) * (size_t)each);
      const wide_lanes both[2] = {__builtin_convertvector(two, wide_lanes), __builtin_convertvector(two >> 16, wide_lanes)};
      set_symbol(own + i, both, is_long), set_symbol(own + i + 1, both + 1, is_long);
    }
  }
  if (g.flags_in_symbols && g.symbol_run == 2 && g.level_bits == 4 && g.flag_run == 1) /* as in IQ3's wide layout */
    put_flags_in_symbols(l, items, symbols, 2, 4, 1);
  else if (g.flags_in_symbols)
    put_flags_in_symbols(l, items, symbols, g.symbol_run, g.level_bits, g.flag_run);
}

/* The types with weighted planes have a flag for each code, and runs of 4 or 8. Each run gets a byte for each of four
 * planes, in the codes' place. One square of bytes holds what two runs of each lane look up. */
static void to_planes(const layout *l, lanes items[ITEMS]) {
  const grid g = *l->grid;
  for (int first = 0, runs = l->inputs / g.run; first < runs; first += 2) {
    volatile wide_lanes places[2];
    for (int i = 0; i < 2; i++) store_places(&g, items, first + i, places + i);
    lanes square[LANES];
#pragma clang loop unroll(full)
    for (int lane = 0; lane < LANES; lane++)
      square[lane] = (lanes)(halves){g.planes[place_in(places, lane)], g.planes[place_in(places + 1, lane)]};
    transpose(square);
    for (int i = 0; i < 2; i++) {
      const int input = (first + i) * g.run;
      const lanes flags = bits_of(items[AT_FLAGS + input / 8], input % 8, splat(0xff));
      for (int plane = 0; plane < 4; plane++)
        items[AT_CODES + 4 * (first + i) + plane] = square[8 * i + plane] ^ (square[8 * i + 4 + plane] & flags);
    }
  }
}

static void set_place(lanes items[ITEMS], int run, int lane, int place) {
  *lane_of(items + AT_PLACES + run, lane) = (uint8_t)place, *lane_of(items + AT_HIGH_PLACES + run, lane) = (uint8_t)(place >> 8);
}

/* From the codes as they are stored, into flags that are 0. */
static int from_planes(const layout *l, lanes items[ITEMS]) {
  const grid *g = l->grid;
  const int flag_bit = l->bits - 1;
  for (int run = 0; run < l->inputs / g->run; run++)
    for (int lane = 0; lane < LANES; lane++) {
      uint64_t key = 0;
      for (int i = 0, input = run * g->run; i < g->run; i++, input++) {
        const int code = l->own_codes[items[AT_CODES + input][lane]];
        key |= (uint64_t)(code & ((1 << flag_bit) - 1)) << (60 - 4 * i);
        *lane_of(items + AT_FLAGS + input / 8, lane) |= (uint8_t)(code >> flag_bit << input % 8);
      }
      const int place = find_entry(g, key, g->run);
      if (place < 0) return TMAC_ERROR_VALUE;
      set_place(items, run, lane, place);
    }
  return TMAC_OK;
}

/* The place of the entry that a run's symbols spell in one lane, or -1. */
static int place_of(const grid *g, const spelling *table, const symbol *symbols, int lane) {
  uint64_t key = 0;
  for (int first = 0; first < g->run; first += g->symbol_run, symbols++) {
    const int index = symbols[0][0][lane] | symbols[0][1][lane] << 8;
    if (index >= table->count) return -1;
    if (g->symbols_are_places) return index < g->count ? index : -1;
    for (int i = 0; i < g->symbol_run; i++)
      key |= (uint64_t)(table->entries[index] >> i * g->level_bits & ((1u << g->level_bits) - 1)) << (60 - 4 * (first + i));
  }
  return find_entry(g, key, g->run);
}

/* The inverse of to_symbols, into items that are 0. It changes `symbols`. */
static int from_symbols(const layout *l, const tmac_gguf_type *type, symbol *symbols, lanes items[ITEMS]) {
  const grid copy = *l->grid, *g = &copy; /* copies, which the stores of bytes can't be taken to change */
  const spelling table = l->spelling;
  for (int input = 0; g->flags_in_symbols && input < l->inputs; input++) {
    const int bit = flag_bit(l, input % g->symbol_run);
    lanes *byte = &symbols[input / g->symbol_run][bit >> 3];
    add_flag(g, items, input / g->flag_run, bits_of(*byte, bit & 7, splat(1)));
    *byte &= splat(~(1 << (bit & 7)));
  }
  for (int run = 0; run < l->inputs / g->run; run++)
    for (int lane = 0; lane < LANES; lane++) {
      const int place = place_of(g, &table, symbols + run * (g->run / g->symbol_run), lane);
      if (place < 0) return TMAC_ERROR_VALUE;
      set_place(items, run, lane, place);
      for (int i = 0; !type->has_places && i < g->run; i++)
        *lane_of(items + AT_CODES + run * g->run + i, lane) = g->keys[place] >> (60 - 4 * i) & 15;
    }
  return TMAC_OK;
}
