/* Between a GGUF block's items and a grid's layouts: the symbols of a table, or the codes of weighted planes. Internal: pack_gguf.c uses it. */
#pragma once
#include "catalogue.h"
#include "gguf.h"

enum { MOST_SYMBOLS = 128 }; /* in a block of 256 inputs */
typedef lanes symbol[2];     /* its low byte, and its high byte */
typedef uint16_t wide_lanes __attribute__((vector_size(2 * LANES)));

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

static void to_symbols(const layout *l, const tmac_gguf_type *type, lanes items[ITEMS], symbol *symbols) {
  const grid *g = l->grid;
  const int each = g->run / g->symbol_run, runs = l->inputs / g->run;
  const uint16_t *spelling = g->symbols;
  if (!type->has_places) places_of_trits(l, items);
  for (int run = 0; run < runs; run++) {
    symbol place = {items[AT_PLACES + run], g->count > 256 ? items[AT_HIGH_PLACES + run] : splat(0)};
    symbol *own = symbols + run * each;
    if (g->symbols_are_places) {
      own[0][0] = place[0], own[0][1] = place[1];
      continue;
    }
    const wide_lanes low = __builtin_convertvector(place[0], wide_lanes), high = __builtin_convertvector(place[1], wide_lanes);
    const wide_lanes first = (low | high << 8) * (uint16_t)each;
    for (int i = 0; i < each; i++) {
      wide_lanes found;
#pragma clang loop unroll(full)
      for (int lane = 0; lane < LANES; lane++) found[lane] = (spelling + i)[first[lane]];
      own[i][0] = __builtin_convertvector(found, lanes), own[i][1] = __builtin_convertvector(found >> 8, lanes);
    }
  }
  const int symbol_run = g->symbol_run, flag_shift = g->flags_in_symbols ? __builtin_ctz(g->flag_run) : 0;
  for (int item = 0; g->flags_in_symbols && item < runs * each; item++)
    for (int i = 0; i < symbol_run; i++)
      symbols[item][flag_bit(l, i) >> 3] |= up(flag_of(g->flag_run, items, (item * symbol_run + i) >> flag_shift), flag_bit(l, i) & 7);
}

/* Each code is looked up as it would be stored with either flag. That takes 16 codes of each lane at a time. */
SPECIALISED void spell_codes(const layout *l, lanes items[ITEMS], int run) {
  const grid *g = l->grid;
  for (int first = 0; first < l->inputs; first += LANES) {
    lanes square[LANES];
    for (int part = 0; part < LANES / run; part++) {
      const int at = first / run + part;
      const lanes low = items[AT_PLACES + at], high = g->count > 256 ? items[AT_HIGH_PLACES + at] : splat(0);
      const wide_lanes places = __builtin_convertvector(low, wide_lanes) | __builtin_convertvector(high, wide_lanes) << 8;
#pragma clang loop unroll(full)
      for (int lane = 0; lane < LANES; lane++)
        __builtin_memcpy(lane_of(square + lane, part * run), g->stored_pairs + places[lane] * run, run);
    }
    transpose(square);
#pragma clang loop unroll(full)
    for (int i = 0; i < LANES; i++) {
      const lanes flags = items[AT_FLAGS + (first + i) / 8], is_clear = (lanes)((flags & splat(1 << i % 8)) == 0);
      items[AT_CODES + first + i] = (square[i] & is_clear) | (bits_of(square[i], 4, splat(15)) & ~is_clear);
    }
  }
}

/* The types with weighted planes have a flag for each code, and runs of 4 or 8. Codes keep bits above their own. */
static void to_planes(const layout *l, lanes items[ITEMS]) {
  if (l->grid->run == 8)
    spell_codes(l, items, 8);
  else
    spell_codes(l, items, 4);
}

static void set_place(lanes items[ITEMS], int run, int lane, int place) {
  *lane_of(items + AT_PLACES + run, lane) = (uint8_t)place, *lane_of(items + AT_HIGH_PLACES + run, lane) = (uint8_t)(place >> 8);
}

/* The inverse of to_planes, into flags that are 0. */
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
