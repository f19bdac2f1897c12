"""The outer-product schedule, for a matrix unit that several cores share.

for tile of tokens, block, span:
    expand the span's codes, once
    for as many tokens at a time as the unit holds:
        turn their activations, so that a vector has one quad of every token
        for quad: sums += activations ⊗ codes           in the unit
        for token, stream: y += scale · sums            read from the unit, one or four tokens at a time

Only `matrix_threads` of the threads run that kernel. The others take the same tasks with the `narrow` schedule's, which
sums the same integers and scales them alike, and so gives the same bits. Untuned, all do: only a measurement shows
whether the unit gains.
"""

from collections.abc import Mapping, Sequence
from typing import ClassVar

from tvm import s_tir, tirx

from tmac_codegen.compiler.prefetching import prefetch
from tmac_codegen.compiler.scheduling import Loop, Scheduler
from tmac_codegen.compiler.steps import (
    largest_divisor,
    sum_spans_in_registers,
    sum_with_instruction,
    unroll,
    vectorize,
)
from tmac_codegen.definitions import quads
from tmac_codegen.definitions.accumulation import Accumulation
from tmac_codegen.definitions.rewriting import find_all, substitute
from tmac_codegen.definitions.types import Expr
from tmac_codegen.knobs import Knobs, Problem
from tmac_codegen.machines.machine import Outer
from tmac_codegen.runtime.formats import Format
from tmac_codegen.runtime.layout import Layout
from tmac_codegen.schedule import Schedule
from tmac_codegen.schedule.attention import AttentionSchedule

from . import weighing
from .dot import DotSchedule
from .expanding import expand, unpack_span
from .matrix import SHORT_SPAN, MatrixSchedule


class OuterSchedule(DotSchedule):
    narrow: MatrixSchedule
    knobs: ClassVar[Mapping[str, Sequence[int]]] = {
        **MatrixSchedule.knobs,
        "streams": (1, 2, 4),
        "tokens": (32, 64),
        "matrix_threads": (0, 1, 2, 3, 4, 8),
    }

    @property
    def outer(self) -> Outer:
        assert self.machine.outer
        return self.machine.outer

    def first_batch(self, layout: Layout) -> int | None:
        return self.narrow.first_batch(layout) and max(self.knobs["tokens"])

    def layouts(self, format: Format) -> list[Layout]:
        return self.narrow.layouts(format)

    def reads(self, layout: Layout) -> bool:
        return self.narrow.reads(layout)

    def plan(self, layout: Layout) -> Accumulation:
        return self.narrow.plan(layout)

    def attention(self) -> list[AttentionSchedule]:
        return self.narrow.attention()

    def allows(self, problem: Problem, knobs: Knobs) -> bool:
        return knobs["matrix_threads"] <= problem.threads and Schedule.allows(self, problem, knobs)

    def is_elastic(self, knobs: Knobs) -> bool:
        return False

    def heuristic(self, problem: Problem) -> Knobs:
        """Streams share the work of turning the tokens, but long spans and grids leave stack for fewer."""
        format, knobs = problem.workload.format, self.narrow.heuristic(problem)
        if problem.batch < min(self.knobs["tokens"]):
            return knobs
        is_short = 0 < format.group <= SHORT_SPAN and not format.super_group
        return knobs.but(streams=1 if format.grid else 4 if is_short else 2, matrix_threads=1)

    def untuned(self, problem: Problem) -> Knobs:
        if problem.batch < min(self.knobs["tokens"]):
            return self.narrow.untuned(problem)
        knobs = super().untuned(problem)
        return knobs if "matrix_threads" in dict(self.pins) else knobs.but(matrix_threads=0)

    def openings(self, problem: Problem) -> list[Knobs]:
        """With one thread on the unit too, since it is used only once it has been timed."""
        on_the_unit = self.untuned(problem).but(matrix_threads=1)
        return super().openings(problem) + [on_the_unit] * self.accepts(problem, on_the_unit)

    def plainest(self) -> Knobs:
        return self.narrow.plainest()

    def without_matrix_unit(self, layout: Layout, knobs: Knobs) -> Knobs:
        own = Knobs(**{name: value for name, value in knobs.items() if name != "matrix_threads"})
        return own.but(streams=min(knobs["streams"], self.narrow.untuned_streams(layout.format, knobs["tokens"])))

    def precompute(self, sch: Scheduler, layout: Layout) -> None:
        self.narrow.precompute(sch, layout)

    def accumulate(self, sch: Scheduler, layout: Layout, knobs: Knobs) -> None:
        if "matrix_threads" not in knobs:
            self.narrow.accumulate(sch, layout, knobs)
            return
        machine, outer, plan, decoder = self.machine, self.outer, self.plan(layout), self.decoder(layout)
        held = min(knobs["tokens"], outer.side * outer.tiles // knobs["streams"])
        if sch.has("product"):
            sch.compute_inline("product")
        turned = sch.copy_for("dot", quads.activations(plan), ("tile", "record", "span", "token", "quad", "input"))
        sch.rearrange(turned, lambda token, quad, input: {"quad": quad, "token": token, "input": input})
        sums = sch.copy_for("scaled" if sch.has("scaled") else "y", "dot")
        with sum_spans_in_registers(sch, outer.side) as (span, stream, token):
            turn, token = sch.split(token, [None, held])
            sch.reorder(turn, token, stream)
            if sch.has("shifted"):
                shifted = sch.place("shifted", token)
                sch.reorder(shifted.group, shifted.stream, shifted.token, shifted.row)
                weighing.weigh(sch, "shifted", shifted, shifted.group, machine, span)
                unroll(sch, shifted.group, shifted.stream)
            if sch.has("scaled"):
                turning, together = self._sum_by_groups(sch, sums, span, turn, plan.quads_alike)
            else:
                turning, together = turn, self._place_sums(sch, sums, token, stream, turn)
            count = largest_divisor(sch.extent(sch.place(turned, turning).quad), outer.side)
            unroll(sch, sch.tile(turned, outer.transpose(count)).quad)
            sch.use_instruction(turned)
            reads = unpack_span(sch, decoder, machine, span, expand(sch, decoder, machine, span))
            dot = sch.tile("dot", outer.multiply(knobs["streams"], held, plan.quads_alike))
            sum_with_instruction(sch, "dot", dot.stream, outer.side)
            sch.use_instruction(sums)
        if sch.extent(together) > 1:
            sch.transform_layout("y_update", ("write", 0), tirx.IndexMap.from_func(_tokens_last, index_dtype="int64"))
            _move_together(sch, together, outer)
        prefetch(sch, reads.loop, layout, knobs["prefetch"], reads.steps_a_turn)

    def _place_sums(self, sch: Scheduler, sums: str, token: Loop, stream: Loop, multiplying: Loop) -> Loop:
        """Returns the loop over the tokens that are read together."""
        # Where offsets are weighed between the reads, several tokens' totals would overflow the registers.
        several = None if sch.has("shifted_by") and not sch.has("scaled") else self.outer.read_several
        read = several or self.outer.read
        count = read.extents.get("token", 1)
        tiles, reads, together = sch.split(token, [None, self.outer.side // count, count])
        unroll(sch, reads, stream)
        if count > 1:
            sch.reorder(stream, together)
            unroll(sch, tiles, together)  # such a read names its tile
        sch.place(sums, stream)
        sch.tile(sums, read)
        sch.place("dot", multiplying)
        return together

    def _sum_by_groups(self, sch: Scheduler, sums: str, span: Loop, turn: Loop, quads: int) -> tuple[Loop, Loop]:
        """Returns the loop that takes, in a turn, as many groups as the unit can turn at once, and a read's tokens."""
        scaled = sch.place("scaled", turn)
        count = largest_divisor(sch.extent(scaled.group), max(1, self.outer.side // quads))
        groups, group = sch.split(scaled.group, [None, count])
        sch.reorder(groups, group, scaled.token, scaled.stream, scaled.row)
        together = self._place_sums(sch, sums, scaled.token, scaled.stream, group)
        weighing.unpack(sch, "scaled", span, self.machine)
        vectorize(sch, "scaled", self.outer.side)
        clear = sch.decompose_reduction("scaled", groups)
        *outside, row = sch.get_loops(clear)[sch.depth(clear, turn) + 1 :]
        unroll(sch, *outside)
        sch.tensorize(sch.split(row, [None, self.outer.side])[1], self.outer.clear)
        return groups, together


def _move_together(sch: Scheduler, tokens: Loop, outer: Outer) -> None:
    """Makes a loop that adds to several tokens' sums load them with one instruction, and store them with another."""
    assert outer.move_several
    update = sch.blockize(tokens)
    block = sch.get(update)
    place = [read.source.name for read in block.reads].index(block.writes[0].source.name)
    (placed,) = (each for each in find_all(s_tir.SBlockRealize, sch.mod["main"].body) if each.block.same_as(block))
    values = {axis.var: value for axis, value in zip(block.iter_vars, placed.iter_values, strict=True)}
    copies = sch.cache_inplace(update, place, "global")
    for stage, instruction in zip(copies, outer.move_several(sch.dtype(update)), strict=True):
        *_, token, row = sch.get_loops(stage)
        # TVM indexes the copies by the update's own axes, which mean nothing outside it.
        sch.state.replace(sch.get_sref(row), substitute(sch.get(row), values))
        sch.tensorize(token, instruction)


def _tokens_last(tile: Expr, token: Expr, stream: Expr, block: Expr, row: Expr) -> list[Expr]:
    return [tile, block, stream, token, row]
