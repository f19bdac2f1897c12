"""The matrix schedule, for any machine that multiplies byte matrices.

for tile of tokens, block, span:
    expand the span's codes, once
    for as many tokens at a time as the instruction holds:
        sums = activations · codes
        y += scale · sums

Smaller batches, and the tokens and blocks that are left over, take the same machine's dot schedule.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import ClassVar

from tmac_codegen.compiler.prefetching import Reads, prefetch
from tmac_codegen.compiler.scheduling import Loop, Scheduler
from tmac_codegen.compiler.steps import sum_with_instruction, unroll
from tmac_codegen.definitions.definition import Definition
from tmac_codegen.definitions.dot import accumulate
from tmac_codegen.definitions.types import Expr, Index
from tmac_codegen.knobs import Knobs, Problem
from tmac_codegen.layouts.fields import LONGEST_SPAN
from tmac_codegen.machines.instruction import Instruction
from tmac_codegen.machines.machine import Matrix
from tmac_codegen.runtime.formats import Format
from tmac_codegen.runtime.layout import Layout
from tmac_codegen.schedule import PANEL_INPUTS, Schedule

from . import weighing
from .dot import DotSchedule
from .expanding import expand, unpack_span

SHORT_SPAN = 64  # inputs. Up to this, sums are scaled as the instruction leaves them, without parting their tokens.


class MatrixSchedule(DotSchedule):
    narrow: DotSchedule  # for what is too small
    knobs: ClassVar[Mapping[str, Sequence[int]]] = {
        "streams": (1, 2),
        "tokens": (8, 16, 32, 64),
        "prefetch": (0, 256, 512, 1024, 2048, 4096),  # bytes ahead
        "panel": (4, 8, 16, 32, 96),
        "panel_inputs": PANEL_INPUTS,
    }
    untuned_prefetch: ClassVar[int] = 1024

    @property
    def matrix(self) -> Matrix:
        assert self.machine.matrix
        return self.machine.matrix

    def first_batch(self, layout: Layout) -> int | None:
        """Once its tile is full, wherever the dot product would be used."""
        first = self.narrow.first_batch(layout)
        return None if first is None else max(first, self.matrix.fewest_tokens)

    def layouts(self, format: Format) -> list[Layout]:
        return self.narrow.layouts(format)

    def reads(self, layout: Layout) -> bool:
        return self.narrow.reads(layout)

    def allows(self, problem: Problem, knobs: Knobs) -> bool:
        return Schedule.allows(self, problem, knobs)

    def is_elastic(self, knobs: Knobs) -> bool:
        return knobs["tokens"] >= self.matrix.fewest_tokens and self.matrix.most_tokens == 2

    def heuristic(self, problem: Problem) -> Knobs:
        if problem.batch < self.matrix.fewest_tokens:
            return self.narrow.heuristic(problem)
        tokens = max(count for count in self.knobs["tokens"] if count <= problem.batch)
        streams = self.untuned_streams(problem.workload.format, tokens)
        return Knobs(streams=streams, tokens=tokens, prefetch=self.untuned_prefetch, panel=16)

    def untuned_streams(self, format: Format, tokens: int) -> int:
        return self.knobs["streams"][0]

    def plainest(self) -> Knobs:
        return self.narrow.plainest()

    def _weighs(self, layout: Layout) -> bool:
        """Whether the instruction applies sub-scales. With no base, that changes neither the workspace nor the sums."""
        plan = self.plan(layout)
        return bool(self.matrix.weighed) and _is_straight(layout) and plan.sums_in_span > 1 and not plan.excess

    def define_accumulate(self, layout: Layout, knobs: Knobs) -> Definition:
        weighs = knobs["tokens"] >= self.matrix.fewest_tokens and self._weighs(layout)
        return accumulate(replace(self.plan(layout), weighs=weighs), knobs["streams"], knobs["tokens"])

    def accumulate(self, sch: Scheduler, layout: Layout, knobs: Knobs) -> None:
        if knobs["tokens"] < self.matrix.fewest_tokens:
            self.narrow.accumulate(sch, layout, knobs)
            return
        machine, held = self.machine, min(knobs["tokens"], self.matrix.most_tokens)
        quads, weave = self.plan(layout).quads_alike, self.matrix.weave
        woven = _woven(sch, weave) if weave else ""
        abreast = self.matrix.abreast if layout.groups == 1 and layout.span <= SHORT_SPAN else 1
        with self.scaling_by_tokens(sch, layout, held, unrolled=1, shared=True, abreast=abreast) as (span, _, _):
            reads = self._expand_span(sch, layout, woven, span)
            instruction = self.matrix.instruction(knobs["streams"], held, quads)
            if self.matrix.weighed and self._weighs(layout):
                instruction = self.matrix.weighed(knobs["streams"], held, layout.span // 4, layout.groups)
                weighing.unpack(sch, "dot", span, machine)
            dot = sch.tile("dot", instruction)
            unroll(sch, dot.row)
            if "stream" not in instruction.axes:
                unroll(sch, dot.stream)
            sum_with_instruction(sch, "dot", dot.stream, machine.lanes("int32"))
        prefetch(sch, reads.loop, layout, knobs["prefetch"], reads.steps_a_turn)

    def _expand_span(self, sch: Scheduler, layout: Layout, woven: str, span: Loop) -> Reads:
        """If the instruction wants them `woven`, each set of quads is woven as it comes."""
        decoder, machine, weave = self.decoder(layout), self.machine, self.matrix.weave
        if not weave:
            return unpack_span(sch, decoder, machine, span, expand(sch, decoder, machine, span))
        sch.place(woven, span)
        loops = sch.tile(woven, weave)
        if _is_straight(layout):
            unroll(sch, loops.stream)
        unroll(sch, expand(sch, decoder, machine, loops.set))
        sch.use_instruction(woven)
        return unpack_span(sch, decoder, machine, span, loops.set, weave.extents["quad"], _is_straight(layout))


def _is_straight(layout: Layout) -> bool:
    """Whether a span is short enough to be woven in straight code. After a loop, LLVM would copy the codes again."""
    return layout.span <= LONGEST_SPAN


def _woven(sch: Scheduler, weave: Instruction) -> str:
    """A copy of the expanded codes, with a set of each row's quads side by side."""
    count, woven = weave.extents["quad"], sch.copy_for("dot", "expanded")

    def order(quad: Expr, row: Expr, input: Expr) -> dict[str, Index]:
        return {"set": quad // count, "row": row, "quad": quad % count, "input": input}

    sch.rearrange(woven, order)
    return woven
