"""The dot schedule, for any machine.

A tile of tokens that fits in registers:         More than `held` tokens:

for tile, block, span:                           for tile, block, span:
    for quad, stream:                                expand the span's codes, once
        expand the quad's codes                      for `held` tokens at a time:
        for token: sums += codes · q                     for quad, stream, token: sums += codes · q
    y += scale · sums                                    y += scale · sums
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import ClassVar, NamedTuple

from tmac_codegen.compiler.prefetching import Reads, prefetch, prefetch_tokens
from tmac_codegen.compiler.scheduling import Loop, Scheduler
from tmac_codegen.compiler.steps import (
    largest_divisor,
    round_by_spans,
    sum_spans_in_registers,
    sum_with_instruction,
    unroll,
    vectorize,
)
from tmac_codegen.definitions import dot, planes, quads
from tmac_codegen.definitions.definition import Definition
from tmac_codegen.knobs import Knobs, Problem
from tmac_codegen.layouts.grids16 import grids16, whole_grids16, wide_grids16
from tmac_codegen.machines import portable
from tmac_codegen.machines.machine import Machine
from tmac_codegen.runtime.errors import TmacError
from tmac_codegen.runtime.formats import Format
from tmac_codegen.runtime.layout import Layout
from tmac_codegen.schedule import PANEL_INPUTS, Schedule, makes

from . import weighing
from .expanding import SLAB_QUADS, expand, expand_span, goes_by_slabs, unpack_slabs

ROWS = 16  # of every layout that it reads
STACK_BYTES = 24 << 10  # for a tile's y, its sums and its expanded codes, by an estimate that spares compiling


class Nest(NamedTuple):
    """The loops around the products."""

    span: Loop
    turn: Loop  # over the tokens that are held together
    slab: Loop | None  # where a span's groups are scaled apart, the loop that takes a slab of them in each turn


class DotSchedule(Schedule):
    machine: Machine
    other_planes: ClassVar[Sequence[Callable[[Format], Layout]]] = ()  # that its targets use, beside its machine's
    knobs: ClassVar[Mapping[str, Sequence[int]]] = {
        "streams": (1, 2, 3, 4),
        "tokens": (1, 2, 4, 8, 16),
        "held": (1, 2, 4),  # tokens whose sums are in registers together
        "prefetch": (0, 256, 512, 1024, 2048, 4096),  # bytes ahead
        "unroll": (1, 2, 4, 8),  # steps, or slabs
        "panel": (8, 16, 32, 96, 8192),
        "panel_inputs": PANEL_INPUTS,
    }
    most_stack = 30 << 10  # tmac.h promises 32 KB, and the driver needs the rest

    def preference(self, format: Format, batch: int) -> int:
        return 60 if format.bits >= 4 else 20

    def layout(self, format: Format) -> Layout:
        for_grids = grids16 if self.machine.dot.has_long_tables else whole_grids16
        layout = (for_grids if format.grid else self.machine.dot.layout)(format)
        if not self.machine.dot.arithmetic.can_multiply(layout):
            raise TmacError(f"{format.label} has no kernel: its values are too far apart for {self.name}")
        return layout

    def layouts(self, format: Format) -> list[Layout]:
        own = self.layout(format)
        if not own.table:
            return [own]
        wide = wide_grids16(format)
        is_quick = self.machine.dot.has_long_tables and len(own.table.entries) <= 256
        return [own, wide] if is_quick else [wide, own]

    def reads(self, layout: Layout) -> bool:
        """Also a lookup's planes, if they come in whole slabs."""
        if not planes.has_planes(layout):
            return super().reads(layout)
        is_known = any(makes(each, layout) for each in (self.machine.lookup.layout, *self.other_planes))
        return is_known and layout.span % planes.SLAB == 0 and self.machine.dot.arithmetic.can_multiply(layout)

    def define_precompute(self, layout: Layout) -> Definition:
        return quads.precompute(layout, self.machine.dot.arithmetic)

    def define_accumulate(self, layout: Layout, knobs: Knobs) -> Definition:
        return dot.accumulate(layout, knobs["streams"], knobs["tokens"], self.machine.dot.arithmetic)

    def span_bytes(self, layout: Layout) -> int:
        return quads.workspace(layout, self.machine.dot.arithmetic).span_bytes

    def allows(self, problem: Problem, knobs: Knobs) -> bool:
        streams, tokens, held = knobs["streams"], knobs["tokens"], knobs["held"]
        if tokens != held and (held == 1 or tokens % held or streams * ROWS * (8 * tokens + 128) > STACK_BYTES):
            return False
        together = 1 if self.machine.dot.widen else streams  # with narrow sums, the streams take turns
        return self.machine.can_hold(together * held * ROWS, 32) and super().allows(problem, knobs)

    def is_elastic(self, knobs: Knobs) -> bool:
        return knobs["tokens"] > knobs["held"] == 2

    def prefetches_tokens(self, layout: Layout, knobs: Knobs) -> bool:
        return False

    def heuristic(self, problem: Problem) -> Knobs:
        format, tokens = problem.workload.format, max(count for count in self.knobs["tokens"] if count <= problem.batch)
        held = min(tokens, 2 if tokens <= 4 or format.super_group else 4)
        unroll = 2 if tokens == 1 and not format.grid else 1
        return Knobs(streams=1, tokens=tokens, held=held, prefetch=1024, unroll=unroll, panel=32)

    def precompute(self, sch: Scheduler, layout: Layout) -> None:
        rounding = self.machine.dot.arithmetic.rounding(layout)
        round_by_spans(sch, rounding.run, self.machine.lanes("float32"), share=rounding.share)
        if layout.table or planes.has_planes(layout):
            unroll(sch, sch.tile("bytes", portable.order_inputs(layout)).quad)
            sch.use_instruction("bytes")
        else:
            vectorize(sch, "bytes", 16)
        if sch.has("corrections"):
            sch.tile("corrections", portable.find_corrections(layout, self.machine.dot.arithmetic))
            sch.use_instruction("corrections")

    def accumulate(self, sch: Scheduler, layout: Layout, knobs: Knobs) -> None:
        shared, by_slabs = knobs["tokens"] > knobs["held"], goes_by_slabs(sch)
        turn = planes.SLAB if by_slabs else layout.step
        unrolled = turn // 4 * largest_divisor(layout.span // turn, knobs["unroll"])  # quads
        with self.scaling_by_tokens(sch, layout, knobs["held"], unrolled, shared) as nest:
            if sch.has("partial"):
                products = self._narrow_sums(sch, layout, unrolled, nest.span if shared else None)
            else:
                products = self._wide_sums(sch, unrolled)
            if shared:
                reads = expand_span(sch, layout, self.machine, nest.span)
            else:
                unroll(sch, expand(sch, layout, self.machine, products.rows))
                reads = Reads(products.quad, 4 * products.quads_a_turn / layout.step)
            if by_slabs and not shared:
                reads = unpack_slabs(sch, layout, self.machine, nest.slab or products.slab, nest.span)
            products.finish()
        prefetch(sch, reads.loop, layout, knobs["prefetch"], reads.steps_a_turn)
        if shared and self.prefetches_tokens(layout, knobs):
            prefetch_tokens(sch, nest.turn, knobs["held"], self.span_bytes(layout))

    def _wide_sums(self, sch: Scheduler, unrolled: int) -> "Products":
        instruction = self.machine.dot.instruction
        dot, depth = sch.tile("dot", instruction), instruction.extents["quad"]
        chunk, slab, quad = _split_quads(sch, dot.quad, depth, unrolled)
        sch.reorder(chunk, slab, quad, dot.stream, dot.row, dot.token, dot.group)

        def finish() -> None:
            sum_with_instruction(sch, "dot", chunk, self.machine.lanes("int32"))
            unroll(sch, slab, quad, dot.stream, dot.row, dot.token)

        return Products(slab, quad, depth, dot.row, finish)

    def _narrow_sums(self, sch: Scheduler, layout: Layout, unrolled: int, once: Loop | None) -> "Products":
        """Each run of quads is summed in 16 bits, and then widened. `once` is any loop that all tokens share."""
        unit = self.machine.dot
        corrects, weighs = bool(unit.arithmetic.centre(layout)), unit.arithmetic.weighs(layout)
        widen = unit.fused_widen(corrects, weighs) if unit.fused_widen else unit.widen
        assert widen
        dot, length = sch.tile("dot", widen), unit.arithmetic.quads_in_run(layout)
        chunk, slab, run = _split_quads(sch, dot.run, length, unrolled)
        # In a prompt, each 16 rows take the whole span, as LLVM would spill the activations that more rows share.
        order = [chunk, slab, dot.stream, run]
        order = [dot.row, *order] if weighs and once else [*order, dot.row]
        sch.reorder(*order, dot.token, dot.group)
        if weighs:
            weighing.unpack(sch, "dot", once or run, self.machine, fewest_lanes=1)
        sch.place("partial", order[-1])
        partial = sch.tile("partial", unit.instruction)
        sch.reorder(partial.quad, partial.token, partial.run, partial.row)

        def finish() -> None:
            sum_with_instruction(sch, "partial", partial.quad, self.machine.lanes("int16"))
            sum_with_instruction(sch, "dot", chunk, self.machine.lanes("int32"))
            unroll(sch, slab, dot.stream, run, dot.row, dot.token, partial.quad, partial.token)

        reads = (partial.quad, 1) if 4 * length >= layout.step else (run, length)
        return Products(slab, *reads, partial.quad, finish)

    @contextmanager
    def scaling_by_tokens(
        self, sch: Scheduler, layout: Layout, held: int, unrolled: int, shared: bool, abreast: int = 1
    ) -> Iterator[Nest]:
        """Places the products of one group and `held` tokens beside their scaling, with so many quads unrolled."""
        machine = self.machine
        if sch.has("product"):
            sch.compute_inline("product")
        with sum_spans_in_registers(sch, machine.lanes("float32"), abreast) as (span, stream, token):
            turn, token = sch.split(token, [None, held])
            sch.reorder(turn, stream, token)
            unroll(sch, stream)
            once = span if shared else None
            if sch.has("shifted"):  # two tokens' sums leave room to share each load of the sub-offsets
                in_pairs = machine.matrix and machine.matrix.abreast == held > 1
                weighing.weigh_totals(sch, "shifted", turn if in_pairs else token, machine, once)
            if not sch.has("scaled"):
                sch.place("dot", turn)
                yield Nest(span, turn, None)
                return
            scaled = weighing.by_groups(sch, "scaled", turn)
            chunk, slab, group = _split_quads(sch, scaled.group, layout.format.group // 4, unrolled)
            sch.reorder(chunk, slab, group, scaled.stream, scaled.token, scaled.row)
            sch.place("dot", group)
            yield Nest(span, turn, slab)
            weighing.weigh(sch, "scaled", scaled, chunk, machine, once)
            unroll(sch, slab, group, scaled.stream)


class Products(NamedTuple):
    """The loops of the products, once they are in order."""

    slab: Loop
    quad: Loop
    quads_a_turn: int
    rows: Loop  # the innermost that all tokens share
    finish: Callable[[], None]  # to be called once the codes' expansion is placed


def _split_quads(sch: Scheduler, loop: Loop, quads_a_turn: int, unrolled: int) -> list[Loop]:
    """Into a loop that stays, and two to be unrolled: over slabs, if the codes go by them, and within one."""
    turns = largest_divisor(sch.extent(loop), max(1, unrolled // quads_a_turn))
    inner = min(turns, max(1, SLAB_QUADS // quads_a_turn)) if goes_by_slabs(sch) else turns
    return sch.split(loop, [None, turns // inner, inner])
