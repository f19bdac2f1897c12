/* Turns a file's description of a layout (`Layout.to_json`) into tables like those that catalogue.py writes.
 * It trusts nothing: every place in the tables lies inside its piece, and every piece inside its block or record. */
#pragma once
#include "stored.h"

enum { PER_BLOCK, PER_RECORD, PER_SPAN, PER_STEP, LEVELS };
enum { ROW, ITEM, BIT, AXES };
enum { MOST_PIECES = 32, MOST_DIGITS = 16, MOST_BITS = 32, LONGEST_RECORD = 1 << 16, MOST_SYMBOLS = 1 << 20, MOST_BYTES = 1 << 24 };

static const char *const FIELD_NAMES[] = {"codes",    "scales",  "zeros", "offsets", "sub_scales", "sub_offsets",
                                          "codebook", "symbols", "flags", "factors", 0};
static const char *const LEVEL_NAMES[] = {"block", "record", "span", "step", 0};
static const char *const AXIS_NAMES[] = {"row", "item", "bit", 0};

typedef struct {
  int field, per, first_bit, bytes, extents[AXES], digit_count;
  struct {
    int axis, unit, extent;
  } digits[MOST_DIGITS];
} written_piece;

/* `layout` has its sizes, and as yet no pieces or spelling. */
typedef struct {
  layout layout;
  int steps, own_bytes[LEVELS], span_bytes;
  text pieces, spelling; /* where their lists start */
  int spelling_is_inverted;
  uint8_t own_codes[GRID_CODES];
} description;

static int take_name(text *t, const char *words, const char *const *names) {
  expect(t, words);
  for (int i = 0; names[i]; i++)
    if (accept(t, names[i])) return i;
  return fail(t);
}

static void take_piece(text *t, written_piece *p) {
  p->field = take_name(t, "{\"field\": \"", FIELD_NAMES), p->per = take_name(t, "\", \"per\": \"", LEVEL_NAMES);
  p->first_bit = (int)take_number(t, "\", \"first_bit\": ", 0, MOST_BITS - 1);
  p->extents[ROW] = p->extents[ITEM] = p->extents[BIT] = 1, p->digit_count = 0;
  int bits = 1;
  expect(t, ", \"digits\": \"");
  do {
    const int axis = take_name(t, "", AXIS_NAMES), unit = (int)take_number(t, "/", 1, MOST_BYTES);
    const int extent = (int)take_number(t, ":", 1, MOST_BYTES / bits);
    p->digits[p->digit_count].axis = axis, p->digits[p->digit_count].unit = unit;
    p->digits[p->digit_count++].extent = extent, p->extents[axis] *= extent, bits *= extent;
  } while (p->digit_count < MOST_DIGITS && accept(t, " "));
  expect(t, "\"}"), p->bytes = bits / 8;
  if (bits % 8 || p->first_bit + p->extents[BIT] > (p->field == CODES ? 8 : MOST_BITS)) fail(t);
}

/* A symbol, or -1. */
static int take_symbol(text *t) { return accept(t, "-1") ? -1 : (int)take_number(t, "", 0, MOST_SYMBOLS - 1); }

static void measure_spelling(text *t, description *d) {
  spelling *s = &d->layout.spelling;
  s->run = s->width = s->count = d->spelling_is_inverted = 0;
  if (accept(t, ", \"symbols\": [")) {
    int runs = 0;
    d->spelling = *t, d->spelling_is_inverted = 1, s->count = 1;
    do {
      const int symbol = take_symbol(t);
      if (symbol >= s->count) s->count = symbol + 1;
    } while (++runs < MOST_SYMBOLS && accept(t, ", "));
    s->width = d->layout.bits, s->run = (31 - __builtin_clz(runs)) / s->width;
    if (!expect(t, "]") || !s->run || runs != 1 << s->run * s->width) fail(t);
  }
  if (accept(t, ", \"grid\": ")) skip_value(t); /* the format's name says which, and the bundle has it too */
  if (accept(t, ", \"table\": {")) {
    s->run = (int)take_number(t, "\"run\": ", 1, MOST_BITS);
    s->width = (int)take_number(t, ", \"width\": ", 1, least(8, MOST_BITS / s->run));
    expect(t, ", \"entries\": \""), d->spelling = *t, d->spelling_is_inverted = 0, s->count = 0;
    do take_digits(t, 16, 8);
    while (++s->count < MOST_SYMBOLS && accept(t, " "));
    expect(t, "\"}");
  }
}

/* Weighted planes. Their weights are for the kernels, and only the codes that they stand for matter here. */
static void take_planes(text *t, description *d) {
  d->layout.own_codes = 0;
  if (!accept(t, ", \"planes\": {\"weights\": ")) return;
  skip_value(t), expect(t, ", \"least\": "), accept(t, "-"), take_number(t, "", 0, 127), expect(t, ", \"codes\": [");
  const int count = 1 << d->layout.bits;
  for (int i = 0; i < GRID_CODES; i++) d->own_codes[i] = i < count ? (uint8_t)take_number(t, i ? ", " : "", 0, count - 1) : 0;
  expect(t, "]}"), d->layout.own_codes = d->own_codes;
}

/* `like` is a layout of the same format. Returns whether the description makes sense. */
static int measure(const tmac_stored *stored, const layout *like, description *d) {
  layout *l = &d->layout;
  for (size_t i = 0; i < sizeof *l; i++) ((uint8_t *)l)[i] = ((const uint8_t *)like)[i];
  text t = {location_of(stored)->layout, location_of(stored)->index_end, 1, 0};
  skip_to_format(&t), expect(&t, stored->format);
  l->rows = (int)take_number(&t, "\", \"rows\": ", 1, MAX_ROWS);
  l->inputs = (int)take_number(&t, ", \"inputs\": ", 1, LONGEST_RECORD);
  l->span = (int)take_number(&t, ", \"span\": ", 1, MAX_SPAN), l->spans = (int)ceil_div(l->inputs, l->span);
  d->steps = l->span / (int)take_number(&t, ", \"step\": ", 1, l->span);
  for (int level = 0; level < LEVELS; level++) d->own_bytes[level] = 0;
  expect(&t, ", \"pieces\": ["), d->pieces = t, l->piece_count = 0;
  do {
    written_piece p;
    take_piece(&t, &p), d->own_bytes[p.per] += p.bytes;
  } while (++l->piece_count < MOST_PIECES && accept(&t, ", "));
  expect(&t, "]"), measure_spelling(&t, d);
  if (accept(&t, ", \"table_size\": ")) take_number(&t, "", 1, 8); /* it moves no bit, and only kernels need it */
  take_planes(&t, d), expect(&t, "}");
  const int64_t span_bytes = d->own_bytes[PER_SPAN] + (int64_t)d->steps * d->own_bytes[PER_STEP];
  const int64_t record_bytes = d->own_bytes[PER_RECORD] + l->spans * span_bytes;
  d->span_bytes = (int)span_bytes, l->record_bytes = (int)record_bytes, l->head_bytes = d->own_bytes[PER_BLOCK];
  /* A record is what shares a scale, in every layout of a format that has groups. */
  return !t.failed && record_bytes > 0 && record_bytes <= MOST_BYTES && (!l->group || l->inputs == like->inputs);
}

static int64_t places_of_piece(const layout *l) { return l->rows + MOST_BITS + (l->inputs < 256 ? 256 : l->inputs); }

static int64_t tables_size(const description *d) {
  const layout *l = &d->layout;
  return aligned_size(l->piece_count * ((int64_t)sizeof(piece) + 4 * places_of_piece(l)) + 4 * l->spelling.count);
}

/* In bits from the piece's start, as `Piece.locate` has it. */
static __attribute__((noinline)) int32_t place_of(const written_piece *p, int axis, int index) {
  int32_t place = 0;
  for (int i = 0; i < p->digit_count; i++)
    place = place * p->digits[i].extent + (p->digits[i].axis == axis ? index / p->digits[i].unit % p->digits[i].extent : 0);
  return place;
}

/* Items count through a whole record. -1 for one that the record has no room for. */
static __attribute__((noinline)) int32_t place_of_item(const description *d, const written_piece *p, int item) {
  const int turn = item / p->extents[ITEM], steps = p->per == PER_STEP ? d->steps : 1;
  if (turn / steps >= (p->per >= PER_SPAN ? d->layout.spans : 1)) return -1;
  return 8 * (turn / steps * d->span_bytes + turn % steps * d->own_bytes[PER_STEP]) + place_of(p, ITEM, item % p->extents[ITEM]);
}

/* Each four codes must share a nibble for each bit, or lie at one place in four neighbouring bytes. */
static int place_codes(const description *d, const written_piece *from, piece *p, int32_t *item_at) {
  p->planes = place_of_item(d, from, 1) == 1;
  for (int item = 0; item < ceil_div(d->layout.inputs, 4) * 4; item++) {
    const int32_t place = place_of_item(d, from, item);
    if (item % 4 == 0) item_at[item / 4] = place;
    if (place < 0 || place != item_at[item / 4] + item % 4 * (p->planes ? 1 : 8)) return 0;
  }
  return 1;
}

static int place_piece(const description *d, const written_piece *from, piece *p, int32_t *places) {
  const layout *l = &d->layout;
  int32_t *row_at = places, *bit_at = row_at + l->rows, *item_at = bit_at + MOST_BITS;
  p->field = from->field, p->per_block = from->per == PER_BLOCK, p->first_bit = from->first_bit;
  p->bits = from->extents[BIT], p->planes = 0, p->row_at = row_at, p->bit_at = bit_at, p->item_at = item_at;
  if ((p->field == SYMBOLS && !l->spelling.run) || (p->field == FLAGS && !(l->grid && l->grid->flag_run)) ||
      ((p->field == SUB_SCALES || p->field == SUB_OFFSETS) && !l->super_group))
    return 0;
  if (p->field == CODES && !place_codes(d, from, p, item_at)) return 0;
  for (int item = 0; p->field != CODES && item < items_for(l, p->field, l->inputs); item++)
    if ((item_at[item] = place_of_item(d, from, item)) < 0) return 0;
  for (int row = 0; row < l->rows; row++) row_at[row] = place_of(from, ROW, row % from->extents[ROW]);
  for (int bit = 0; bit < p->bits; bit++)
    if ((bit_at[bit] = place_of(from, BIT, bit)) != bit && !p->planes) return 0;
  return 1;
}

static void fill_spelling(description *d, uint32_t *entries) {
  spelling *s = &d->layout.spelling;
  text t = d->spelling;
  for (int i = 0; i < s->count; i++) entries[i] = d->spelling_is_inverted ? 0 : (uint32_t)take_digits(&t, 16, 8), accept(&t, " ");
  for (uint32_t run = 0; d->spelling_is_inverted && run < 1u << s->run * s->width; run++, accept(&t, ", ")) {
    const int symbol = take_symbol(&t);
    if (symbol >= 0) entries[symbol] = run;
  }
  s->entries = entries;
}

/* Completes `d->layout`, in `tables_size` bytes. Returns whether unpack.h can read such a layout. */
static int fill_tables(description *d, void *room) {
  layout *l = &d->layout;
  piece *pieces = room;
  int32_t *places = (int32_t *)(pieces + l->piece_count);
  int offsets[LEVELS] = {0};
  for (int level = 1; level < LEVELS; level++) offsets[level] = offsets[level - 1] + d->own_bytes[level - 1];
  text t = d->pieces;
  for (int i = 0; i < l->piece_count; i++, places += places_of_piece(l), accept(&t, ", ")) {
    written_piece from;
    take_piece(&t, &from);
    if (!place_piece(d, &from, &pieces[i], places)) return 0;
    pieces[i].offset = offsets[from.per], offsets[from.per] += from.bytes;
  }
  if (l->spelling.run) fill_spelling(d, (uint32_t *)places);
  return l->pieces = pieces, 1;
}
