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
from typing import ClassVar, NamedTuple, cast

from tmac_codegen import decoders
from tmac_codegen.compiler.prefetching import prefetch, prefetch_tokens
from tmac_codegen.compiler.scheduling import Loop, Scheduler
from tmac_codegen.compiler.steps import (
    largest_divisor,
    round_by_spans,
    sum_spans_in_registers,
    sum_with_instruction,
    unroll,
    vectorize,
)
from tmac_codegen.decoders.decoder import Decoder, Turns
from tmac_codegen.definitions import dot, quads
from tmac_codegen.definitions.accumulation import Accumulation
from tmac_codegen.definitions.definition import Definition
from tmac_codegen.knobs import Knobs, Problem
from tmac_codegen.machines import portable
from tmac_codegen.machines.machine import Machine
from tmac_codegen.machines.plans import plans
from tmac_codegen.runtime.errors import TmacError
from tmac_codegen.runtime.formats import Format
from tmac_codegen.runtime.layout import Layout
from tmac_codegen.schedule import PANEL_INPUTS, Schedule, serves
from tmac_codegen.schedule.attention import AttentionSchedule

from . import weighing
from .attention import FewRows, Prompt
from .expanding import expand, unpack_span

STACK_BYTES = 24 << 10  # for a tile's y, its sums and its expanded codes, by an estimate that spares compiling
MOST_UNROLLED = 64  # copies of a grid's step. More fill any CPU's first cache, and take up to 20 seconds to compile.


class Nest(NamedTuple):
    """The loops around the products."""

    span: Loop
    turn: Loop  # over the tokens that are held together
    slab: Loop | None  # where a span's groups are scaled apart, the loop that takes a slab of them in each turn


class DotSchedule(Schedule):
    machine: Machine
    accumulations: ClassVar[Sequence[str]] = ("plain",)  # it takes the first of these plans that a layout has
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

    def first_batch(self, layout: Layout) -> int | None:
        return self.first_batch_on_planes(layout.format) if layout in self._planes(layout.format) else 1

    def leaves_to_lookup(self, format: Format) -> bool:
        return format.bits < 4

    def first_batch_on_planes(self, format: Format) -> int | None:
        """The batch that repays putting the planes back together."""
        return None

    def _planes(self, format: Format) -> list[Layout]:
        kinds = [*([self.machine.lookup.layout] if self.machine.lookup else []), *self.other_planes]
        return [layout for kind in kinds if (layout := serves(kind, format))]

    def layout(self, format: Format) -> Layout:
        """Of a grid's layouts, the smallest."""
        return min(self.layouts(format), key=lambda layout: layout.record_bytes)

    def layouts(self, format: Format) -> list[Layout]:
        own = decoders.layouts_for(format, self.machine)
        if not self._plans(own[0]):
            raise TmacError(f"{format.label} has no kernel: its values are too far apart for {self.name}")
        return own

    def reads(self, layout: Layout) -> bool:
        """Also a lookup's planes, if they come in whole slabs."""
        if layout in self._planes(layout.format):
            return layout.span % decoders.decoder_for(layout).slab == 0 and bool(self._plans(layout))
        return super().reads(layout)

    def _plans(self, layout: Layout) -> list[Accumulation]:
        allowed = plans(decoders.decoder_for(layout), self.machine.dot)
        return [allowed[name] for name in self.accumulations if name in allowed]

    def plan(self, layout: Layout) -> Accumulation:
        return self._plans(layout)[0]

    def decoder(self, layout: Layout) -> Decoder:
        return cast(Decoder, self.plan(layout).decoder)

    def attention(self) -> list[AttentionSchedule]:
        return [FewRows(self), Prompt(self)]

    def define_precompute(self, layout: Layout) -> Definition:
        return quads.precompute(self.plan(layout))

    def define_accumulate(self, layout: Layout, knobs: Knobs) -> Definition:
        return dot.accumulate(self.plan(layout), knobs["streams"], knobs["tokens"])

    def span_bytes(self, layout: Layout) -> int:
        return quads.workspace(self.plan(layout)).span_bytes

    def allows(self, problem: Problem, knobs: Knobs) -> bool:
        streams, tokens, held, rows = knobs["streams"], knobs["tokens"], knobs["held"], self.machine.dot.rows
        if tokens != held and (held == 1 or tokens % held or streams * rows * (8 * tokens + 128) > STACK_BYTES):
            return False
        if problem.workload.format.grid and streams * held * knobs["unroll"] > MOST_UNROLLED:
            return False
        together = 1 if self.machine.dot.widen else streams  # with narrow sums, the streams take turns
        return self.machine.can_hold(together * held * rows, 32) and super().allows(problem, knobs)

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
        plan = self.plan(layout)
        round_by_spans(sch, plan.rounding, self.machine.lanes("float32"))
        ordered = quads.activations(plan)
        if plan.decoder.reach > 4:
            unroll(sch, sch.tile(ordered, portable.order_inputs(plan.decoder, sch.dtype(ordered))).quad)
            sch.use_instruction(ordered)
        else:
            vectorize(sch, ordered, 16)
        if plan.centre:
            sch.tile("corrections", portable.find_corrections(plan))
            sch.use_instruction("corrections")

    def accumulate(self, sch: Scheduler, layout: Layout, knobs: Knobs) -> None:
        plan, decoder, machine = self.plan(layout), self.decoder(layout), self.machine
        shared, turn = knobs["tokens"] > knobs["held"], decoder.slab or layout.step
        unrolled = turn // 4 * largest_divisor(layout.span // turn, knobs["unroll"])  # quads
        with self.scaling_by_tokens(sch, layout, knobs["held"], unrolled, shared) as nest:
            if plan.stint:
                products = self._narrow_sums(sch, layout, unrolled, nest.span if shared else None)
            else:
                products = self._wide_sums(sch, layout, unrolled)
            if shared:
                reads = unpack_span(sch, decoder, machine, nest.span, expand(sch, decoder, machine, nest.span))
            else:
                unroll(sch, expand(sch, decoder, machine, products.rows))
                turns = Turns(nest.span, nest.slab or products.slab, products.quad, products.quads_a_turn)
                reads = decoder.unpack(sch, machine, turns)
            products.finish()
        prefetch(sch, reads.loop, layout, knobs["prefetch"], reads.steps_a_turn)
        if shared and self.prefetches_tokens(layout, knobs):
            prefetch_tokens(sch, nest.turn, quads.activations(plan), knobs["held"], self.span_bytes(layout))

    def _wide_sums(self, sch: Scheduler, layout: Layout, unrolled: int) -> "Products":
        shorts = self.machine.dot.multiply_shorts if self.plan(layout).shorts else None
        instruction = shorts or self.machine.dot.instruction
        dot, depth = sch.tile("dot", instruction), instruction.extents.get("quad", 1)
        chunk, slab, quad = self._split_quads(sch, layout, dot.quad, depth, unrolled)
        # With shorts, the streams take turns by spans, in a loop, or LLVM would spill the activations that they share.
        order = (
            [dot.stream, chunk, slab, quad, dot.row, dot.pair] if shorts else [chunk, slab, quad, dot.stream, dot.row]
        )
        sch.reorder(*order, dot.token, dot.group)

        def finish() -> None:
            sum_with_instruction(sch, "dot", chunk, self.machine.lanes("int32"))
            unroll(sch, slab, quad, dot.pair if shorts else dot.stream, dot.row, dot.token)

        return Products(slab, quad, depth, dot.row, finish)

    def _narrow_sums(self, sch: Scheduler, layout: Layout, unrolled: int, once: Loop | None) -> "Products":
        """Each stint of quads is summed in 16 bits, and then widened. `once` is any loop that all tokens share."""
        unit, plan = self.machine.dot, self.plan(layout)
        widen = unit.fused_widen(bool(plan.centre), plan.weighs) if unit.fused_widen else unit.widen
        assert widen
        dot = sch.tile("dot", widen)
        chunk, slab, run = self._split_quads(sch, layout, dot.run, plan.stint, unrolled)
        # In a prompt, each 16 rows take the whole span, as LLVM would spill the activations that more rows share.
        order = [chunk, slab, dot.stream, run]
        order = [dot.row, *order] if plan.weighs and once else [*order, dot.row]
        sch.reorder(*order, dot.token, dot.group)
        if plan.weighs:
            weighing.unpack(sch, "dot", once or run, self.machine, fewest_lanes=1)
        sch.place("partial", order[-1])
        partial = sch.tile("partial", unit.instruction)
        sch.reorder(partial.quad, partial.token, partial.run, partial.row)

        def finish() -> None:
            sum_with_instruction(sch, "partial", partial.quad, self.machine.lanes("int16"))
            sum_with_instruction(sch, "dot", chunk, self.machine.lanes("int32"))
            unroll(sch, slab, dot.stream, run, dot.row, dot.token, partial.quad, partial.token)

        reads = (partial.quad, 1) if 4 * plan.stint >= layout.step else (run, plan.stint)
        return Products(slab, *reads, partial.quad, finish)

    def _split_quads(self, sch: Scheduler, layout: Layout, loop: Loop, quads_a_turn: int, unrolled: int) -> list[Loop]:
        """Into a loop that stays, and two to be unrolled: over the decoder's slabs, if any, and within one."""
        turns, slab = largest_divisor(sch.extent(loop), max(1, unrolled // quads_a_turn)), self.decoder(layout).slab
        inner = min(turns, max(1, slab // 4 // quads_a_turn)) if slab else turns
        return sch.split(loop, [None, turns // inner, inner])

    @contextmanager
    def scaling_by_tokens(
        self, sch: Scheduler, layout: Layout, held: int, unrolled: int, shared: bool, abreast: int = 1
    ) -> Iterator[Nest]:
        """Places the products of one group and `held` tokens beside their scaling, with so many quads unrolled."""
        machine = self.machine
        if sch.has("product"):
            sch.compute_inline("product")
        in_shorts = layout.format.real == "e8m0" and machine.dot.arithmetic.short_exponents and abreast == 1
        with sum_spans_in_registers(sch, machine.lanes("int16" if in_shorts else "float32"), abreast) as (
            span,
            stream,
            token,
        ):
            turn, token = sch.split(token, [None, held])
            sch.reorder(turn, stream, token)
            unroll(sch, stream)
            once = span if shared else None
            if sch.has("shifted"):  # two tokens' sums leave room to share each load of the sub-offsets
                in_pairs = machine.matrix and machine.matrix.abreast == held > 1
                weighing.weigh_totals(sch, "shifted", turn if in_pairs else token, machine, once)
            if not sch.has("scaled"):
                sch.place("dot", stream if abreast > 1 else turn)
                yield Nest(span, turn, None)
                return
            scaled = weighing.by_groups(sch, "scaled", turn)
            chunk, slab, group = self._split_quads(sch, layout, scaled.group, layout.format.group // 4, unrolled)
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
