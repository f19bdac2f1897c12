"""A grid's symbols, turned back into codes. `layouts/grids16.py` draws what they are.

    levels  =  table[symbol]                a word for each row, of 16 levels of two bits or 8 of four
    codes   =  levels | flags

Codes are put together eight to a word, a nibble each. Its low nibbles are one quad, and its high nibbles the next.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from tvm import tirx

from ..compiler.overlapping import overlap
from ..compiler.prefetching import Reads
from ..compiler.scheduling import Scheduler
from ..compiler.steps import unroll, vectorize
from ..definitions.definition import further
from ..definitions.operands import At, Operands
from ..definitions.types import Expr, Index, Statement, Tensor
from ..layouts.grids16 import grids16, whole_grids16, wide_grids16
from ..machines.instruction import Code, Instruction, load, named, splat, store
from ..machines.machine import LongLookup, Machine
from ..runtime.formats import Format
from ..runtime.layout import Layout, Piece, Table
from .decoder import Turns
from .words import ONES, ByWords, word

CHUNK = 64  # symbols: four for each row


class Grids(ByWords):
    @staticmethod
    def reads(layout: Layout) -> bool:
        return bool(layout.table)

    @staticmethod
    def layouts(format: Format, machine: Machine) -> list[Layout]:
        """The wide one is the faster, unless each symbol is one byte, which two permutes can look up."""
        if not format.grid:
            return []
        own, wide = (grids16 if machine.dot.has_long_tables else whole_grids16)(format), wide_grids16(format)
        is_quick = machine.dot.has_long_tables and 128 < len(Grids(own).table.entries) <= 256
        return [own, wide] if is_quick else [wide, own]

    @property
    def table(self) -> Table:
        assert self.layout.table
        return self.layout.table

    @property
    def reach(self) -> int:
        return 32 // self.table.width

    def input_of(self, quad: Index, place: Index) -> Any:
        pairs = 4 // self.table.width  # of quads in a word of levels
        return quad // (2 * pairs) * 8 * pairs + place * 2 * pairs + quad % 2 * pairs + quad // 2 % pairs

    def words(self, given: Operands) -> Tensor:
        """Codes that index the grid's values may have other bits above them, since the table of values repeats."""
        layout, table = self.layout, self.table
        levels, pairs = self._levels(given), 4 // table.width
        own, is_index = 0x11111111 * ((1 << table.width) - 1), bool(layout.format.grid.values)

        def codes(at: At, quad: Expr, row: Expr) -> Expr:
            pair = quad // 2
            eight = levels(at, pair // pairs, row) >> (pair % pairs * table.width).astype("uint32") & word(own)
            for piece in layout.pieces_of("flags"):
                flags = self._flags(given, piece, at, pair, row)
                eight |= flags & word(~own if is_index and pairs > 1 else 0x11111111 << layout.format.bits - 1)
            shifted = eight >> (quad % 2 * 4).astype("uint32")
            return shifted if is_index else shifted & word(15 * ONES)

        return given.weights_stage("words", (layout.span // 4, layout.rows), codes)

    def _flags(self, given: Operands, piece: Piece, at: At, pair: Expr, row: Expr) -> Expr:
        """The flags of a pair of quads, each at the top bit of its code, among other bits."""
        layout, shared, top = given.layout, given.layout.format.grid.flag_run, given.layout.format.bits - 1
        first, bits = self.input_of(2 * pair, 0), piece.stride("row")
        step, item = (first // layout.step, first % layout.step) if piece.per == "step" else (0, first // shared)
        index, shift = piece.locate(bits, row, item)
        stored, shift = given.words(piece, f"uint{bits}", at, index, step).astype("uint32"), tirx.convert(shift)
        if shared == 1:
            return stored << tirx.max(top - shift, 0).astype("uint32") >> tirx.max(shift - top, 0).astype("uint32")
        distinct = max(1, 32 // self.table.width // shared)
        if distinct == 1:  # a signed shift spreads it over the word
            return ((stored << (31 - shift).astype("uint32")).astype("int32") >> 31).astype("uint32")
        lowest = sum(1 << bit for bit in range(0, 32, 32 // distinct))
        return (stored >> shift.astype("uint32") & word(lowest)) * word(0x11111111 // lowest << top)

    def _levels(self, given: Operands) -> Callable[[At, Expr, Expr], Expr]:
        layout, table = self.layout, self.table
        in_step, chunks = layout.step * table.width // 32, layout.span // (4 * table.run)
        if table.is_identity:
            (piece,) = layout.pieces_of("symbols")
            return lambda at, n, row: given.words(piece, "uint32", at, n % in_step * layout.rows + row, n // in_step)

        def bits_of(piece: Piece, at: At, chunk: Expr, place: Expr) -> Expr:
            """Where they belong in their byte of a symbol."""
            held, bits = piece.extent("item") // 4, piece.extent("bit")  # chunks in the piece
            byte = given.words(piece, "uint8", at, chunk % held * bits // 8 * CHUNK + place, chunk // held)
            if bits == 8:
                return tirx.convert(byte)
            part = byte >> (chunk * bits % 8).astype("uint8") & tirx.const((1 << bits) - 1, "uint8")
            return part << tirx.const(piece.first_bit % 8, "uint8")

        def symbol(at: At, chunk: Expr, place: Expr) -> Expr:
            low, *high = (
                functools.reduce(operator.or_, (bits_of(piece, at, chunk, place) for piece in pieces))
                for _, pieces in itertools.groupby(layout.pieces_of("symbols"), lambda piece: piece.first_bit // 8)
            )
            return low.astype("uint16") | high[0].astype("uint16") << tirx.const(8, "uint16") if high else low

        def looked_up(at: At, chunk: Expr, half: Expr, row: Expr) -> Expr:
            return self.levels_of(lambda place: symbols[*at.weights, chunk, place], entries, half, row)

        shifts = range(0, 32, 8 * table.entry_bytes)
        entries = [given.constant(f"entries{shift}", np.array(table.entries, np.uint32) << shift) for shift in shifts]
        symbols = given.weights_stage("whole_symbols", (chunks, CHUNK), symbol)
        levels = given.weights_stage("levels", (chunks, table.entry_bytes, layout.rows), looked_up)
        return lambda at, n, row: levels[*at.weights, n // table.entry_bytes, n % table.entry_bytes, row]

    def levels_of(self, symbol_at: Callable[[Index], Expr], entries: Sequence[Tensor], half: Index, row: Index) -> Expr:
        """One of a row's words in a chunk. There are two where an entry has two bytes.

        `entries` has a copy of the table for each place in a word, already shifted there.
        """
        places = self.places(half, row)
        found = (further(table[0], symbol_at(place)) for table, place in zip(entries, places, strict=True))
        return functools.reduce(operator.or_, found)

    def places(self, half: Index, row: Index) -> list[Any]:
        """Where in a chunk the symbols of that word lie."""
        piece, count = self.layout.pieces_of("symbols")[0], 4 // self.table.entry_bytes
        return [piece.locate(8, row, half * count + number)[0] for number in range(count)]

    def unpack(self, sch: Scheduler, machine: Machine, turns: Turns) -> Reads:
        lookup = machine.dot.long_lookup
        if self.table.is_identity:
            return Reads(turns.slab, self.slab / self.layout.step)
        if not lookup or len(self.table.entries) > lookup.most_entries:
            return self._unpack_by_loads(sch, machine, turns)
        levels = sch.place("levels", turns.slab)
        sch.place("whole_symbols", levels.chunk)
        vectorize(sch, "whole_symbols", machine.vector_bytes)
        sch.tile("levels", _look_up_entries(self.layout, lookup))
        sch.use_instruction("levels")
        unroll(sch, levels.stream, levels.chunk)
        return Reads(turns.slab, self.slab / self.layout.step)

    def _unpack_by_loads(self, sch: Scheduler, machine: Machine, turns: Turns) -> Reads:
        """Entries are loaded one by one, and reach the vectors through memory, a turn before they are needed."""
        using = sch.get_loops("words")[sch.depth("words", turns.slab) - 1]
        levels = sch.place("levels", turns.span)
        making, chunk = sch.split(levels.chunk, [sch.extent(using), None])
        sch.reorder(making, levels.stream, chunk)
        if len(self.layout.pieces_of("symbols")) == 1:
            sch.compute_inline("whole_symbols")
            reading = chunk
        else:
            reading = sch.place("whole_symbols", turns.span).chunk
            vectorize(sch, "whole_symbols", machine.vector_bytes)
        sch.tile("levels", _load_entries(self.layout, machine.dot.has_bit_fields))
        sch.use_instruction("levels")
        unroll(sch, reading, levels.stream, chunk)
        overlap(sch, making, using)
        return Reads(reading, CHUNK // self.layout.rows * self.table.run / self.layout.step)


def _levels_instruction(name: str, layout: Layout, code: Code) -> Instruction:
    """`code(levels, symbols, *entries)` turns a chunk of symbols into levels."""
    table = Grids(layout).table

    def meaning(symbols: Tensor, *rest: Any) -> Expr:
        *entries, half, row = rest
        return Grids(layout).levels_of(lambda place: symbols[place], entries, half, row)

    operands = {
        "levels": ((table.entry_bytes, layout.rows), "uint32"),
        "symbols": ((CHUNK,), "uint8" if len(table.entries) <= 256 else "uint16"),
        **{f"entries{place}": ((1,), "uint32") for place in range(4 // table.entry_bytes)},
    }
    return Instruction(f"{name}_{layout.id}", operands, meaning, code, axes=("half", "row"))


@functools.cache
def _look_up_entries(layout: Layout, lookup: LongLookup) -> Instruction:
    """In registers, with a table for each byte of an entry."""
    table, lanes = Grids(layout).table, lookup.lanes
    tables = [[entry >> 8 * byte & 255 for entry in table.entries] for byte in range(table.entry_bytes)]

    def code(levels: Tensor, symbols: Tensor, *_: Tensor) -> Iterator[Expr | Statement]:
        found: list[list[Expr]] = []
        for start in range(0, CHUNK, lanes):
            whole = load(symbols, start, lanes).astype(f"uint16x{lanes}")
            low = yield from named(whole.astype(f"uint8x{lanes}"))
            high = yield from named((whole >> splat(8, "uint16", lanes)).astype(f"uint8x{lanes}"))
            found.append([])
            for each in tables:
                found[-1].append((yield from named(lookup.code(each, low, high))))
        for half in range(table.entry_bytes):  # each 16 bytes interleave their low halves, and then their high halves
            order = [at // 16 * 16 + 8 * half + at % 16 // 2 + at % 2 * lanes for at in range(lanes)]
            for parts in found:
                yield tirx.reinterpret(f"uint32x{lanes // 4}", tirx.Shuffle(parts, order) if parts[1:] else parts[0])

    return _levels_instruction(lookup.name, layout, code)


@functools.cache
def _load_entries(layout: Layout, in_fours: bool) -> Instruction:
    """With scalar loads. Those set its pace, so it may read symbols of one byte `in_fours`."""
    grids = Grids(layout)
    count = 4 if in_fours and len(grids.table.entries) <= 256 else 1

    def code(levels: Tensor, symbols: Tensor, *entries: Tensor) -> Iterator[Expr | Statement]:
        loaded: dict[int, Expr] = {}

        def symbol(place: Any) -> Expr:
            some = loaded[place // count]
            return tirx.reinterpret("uint32", some) >> word(place % 4 * 8) & word(255) if count > 1 else some

        for row, half in itertools.product(range(layout.rows), range(grids.table.entry_bytes)):
            for number in sorted({place // count for place in grids.places(half, row)} - loaded.keys()):
                loaded[number] = yield from named(load(symbols, number * count, count))
            yield store(levels, half * layout.rows + row, grids.levels_of(symbol, entries, half, row))

    return _levels_instruction(f"load_entries{count}", layout, code)
