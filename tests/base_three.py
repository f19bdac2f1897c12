"""A schedule that brings a layout with `symbols`, and a definition and an instruction of its own, as users' may.

Three ternary weights are a number from -13 to 13. Its magnitude, a nibble, indexes a table of 14 sums of three
activations, and its sign is a bit. Weights with a code of 3 can't be packed.
"""

import itertools
import runpy
from pathlib import Path
from types import SimpleNamespace
from typing import ClassVar

from tvm import te, tirx

from tmac_codegen import Format, TmacError
from tmac_codegen.compiler.prefetching import prefetch
from tmac_codegen.compiler.steps import by_spans, sum_spans_in_registers, unroll, vectorize
from tmac_codegen.definitions.definition import axis, looked_up, nibble
from tmac_codegen.definitions.operands import Operands
from tmac_codegen.knobs import Knobs
from tmac_codegen.layouts.fields import scales_and_zeros
from tmac_codegen.machines.instruction import Instruction, load, named, settled, splat
from tmac_codegen.machines.x86 import avx2
from tmac_codegen.runtime.layout import Layout, Piece, digits
from tmac_codegen.schedule import Schedule
from tmac_codegen.targets import with_feature

signed_tables = SimpleNamespace(**runpy.run_path(Path(__file__).parents[1] / "examples/schedules/signed_tables.py"))
FORMAT = Format.parse("TQ2_0")
ROWS = "row/8:2 row/16:2 row/1:8"  # interleaving two vectors' halves leaves the rows in order


def symbol(third, second, first):
    number = first + 3 * second + 9 * third - 13
    return -1 if 3 in (first, second, third) else abs(number) + 16 * (number < 0)


def weight(entry, j):
    return ((entry % 14 + 13) // 3**j % 3 - 1).astype("float32")


def found(magnitudes, signs, tables, row, table, entry):
    place = row // 8 % 2 * 16 + row // 16 * 8 + row % 8
    index = nibble(magnitudes(table // 2 * 32 + place), table % 2 * 4)
    sign = 1 - 2 * (signs(place).astype("int64") >> table & 1)
    return looked_up(tables(table, entry).astype("int16"), entry, index) * sign.astype("int16")


def step(sums, magnitudes, tables, signs):
    totals, bits = [load(sums, 0, 16), load(sums, 16, 16)], load(signs, 0, 32)
    for pair in (3, 2, 1, 0):  # each table's sign is shifted up to the top bit in turn
        both, entries = load(magnitudes, 32 * pair, 32), []
        for half, index in ((1, both >> splat(4, "uint8", 32)), (0, both & splat(15, "uint8", 32))):
            entry = avx2.vpshufb(tirx.reinterpret("uint8x16", load(tables, 32 * pair + 16 * half, 16)), index)
            never_zero = bits | splat(1, "uint8", 32) if pair == 3 else bits
            entries.append(tirx.call_llvm_pure_intrin("uint8x32", "llvm.x86.avx2.psign.b", entry, never_zero))
            bits = yield from named(settled((bits if (pair, half) == (3, 1) else never_zero) * splat(2, "uint8", 32)))
        for high in (0, 1):
            wide = avx2.vpmaddubsw(splat(1, "uint8", 32), avx2.vpunpck(*entries, high))
            totals[high] = yield from named(settled(totals[high] + wide))
    yield from totals


STEP = Instruction(
    "base_three_step",
    {"sums": ((32,), "int16"), "magnitudes": ((128,), "uint8"), "tables": ((8, 16), "int8"), "signs": ((32,), "uint8")},
    sums=(8, 16),
    meaning=lambda m, t, s, *index: found(lambda i: m[i], lambda i: s[i], lambda *i: t[i], *index),
    code=step,
)


class BaseThree(Schedule):
    name, targets = "base-three", with_feature("avx2")
    lossy = 3e-4  # its tables are rounded entry by entry, with one unit for 256 inputs
    knobs: ClassVar = {
        "streams": (1, 2, 3, 4, 6),
        "tokens": (1,),
        "panel": (16, 4096),
        "prefetch": (0, 512, 1024, 2048, 4096, 8192),
    }

    def layout(self, format):
        if format != FORMAT:
            raise TmacError(f"{self.name} has a kernel only for ternary weights in {FORMAT}, not {format}")
        magnitudes = Piece("symbols", "step", digits(f"item/2:4 {ROWS} item/1:2 bit/1:4"))
        signs = Piece("symbols", "step", digits(f"{ROWS} item/1:8 bit/1:1"), first_bit=4)
        symbols = tuple(itertools.starmap(symbol, itertools.product(range(4), repeat=3)))
        return Layout(self.name, format, 32, 256, 264, 24, (*scales_and_zeros(format, 32), magnitudes, signs), symbols)

    def heuristic(self, problem):
        return Knobs(streams=2, tokens=1, panel=16, prefetch=2048)

    def span_bytes(self, layout):
        return signed_tables.workspace(layout, 3, 16).span_bytes

    def define_precompute(self, layout):
        return signed_tables.precompute(layout, 3, 16, weight)

    def precompute(self, sch, layout):
        by_spans(sch, "scaled", "quantum", "peak", "mean")
        vectorize(sch, "scaled", 8)
        vectorize(sch, "tables", 16)

    def define_accumulate(self, layout, knobs):
        given = Operands(layout, signed_tables.workspace(layout, 3, 16), knobs["streams"], 1)
        step, table, entry = axis(layout.steps, "step"), axis(8, "table"), axis(16, "entry")

        def value(at, row):  # at most 88 · 127
            pieces = (lambda byte, p=p: given.words(p, "uint8", at, byte, step) for p in layout.pieces_of("symbols"))
            return te.sum(
                found(*pieces, lambda *i: given.workspace("tables", at, step, *i), row, table, entry),
                [step, table, entry],
            )

        def term(at, row):
            shift = (1 - given.real("zeros", at, row)) * given.workspace("total", at)
            return given.real("scales", at, row) * (sums[*at, row].astype("float32") + shift)

        sums = given.stage("found", (32,), value)
        return given.sum_over_spans(term)

    def accumulate(self, sch, layout, knobs):
        with sum_spans_in_registers(sch, 8) as (span, scaling_stream, _):
            sch.compute_at("found", span, preserve_unit_loops=True)
            *_, stream, token, row, step, _, _ = sch.get_loops("found")
            step, once = sch.split(step, [None, 1])
            sch.reorder(step, once, stream, token, row)
            vectorize(sch, sch.decompose_reduction("found", step), 16, depth=3)
            sch.tensorize(row, STEP)
            unroll(sch, scaling_stream, once, stream)
        prefetch(sch, once, layout, knobs["prefetch"])


schedule = BaseThree()
