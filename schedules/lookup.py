"""The lookup schedule, for any machine.

for tile of tokens, block, span:
    for `unroll` steps at a time:
        for `held` streams at a time:        many streams keep many cache lines in flight
            for step, stream, token:         sums += lookups, in registers
    y += scale · sums

Where each group's sum is multiplied by a sub-scale, the streams take turns by groups.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar

from tmac_codegen.compiler.prefetching import Reads, prefetch
from tmac_codegen.compiler.scheduling import Loop, Scheduler
from tmac_codegen.compiler.steps import (
    largest_divisor,
    reduce_with,
    round_by_spans,
    sum_spans_in_registers,
    sum_with_instruction,
    unroll,
    vectorize,
)
from tmac_codegen.definitions import lookup, tables
from tmac_codegen.definitions.definition import Definition
from tmac_codegen.knobs import Knobs, Problem
from tmac_codegen.machines import portable
from tmac_codegen.machines.machine import Lookup, Machine
from tmac_codegen.runtime.formats import Format
from tmac_codegen.runtime.layout import USUAL_TABLE_SIZE, Layout
from tmac_codegen.schedule import PANEL_INPUTS, Schedule

from . import weighing


@functools.cache  # a search asks for each of the thousands of knobs that it draws
def _rows(layout_of: Callable[[Format], Layout]) -> int:
    return layout_of(Format.parse("TQ1_0")).rows


class LookupSchedule(Schedule):
    machine: Machine
    knobs: ClassVar[Mapping[str, Sequence[int]]] = {
        "streams": (1, 2, 3, 4),
        "tokens": (1, 2, 3, 4),
        "prefetch": (0, 256, 512, 1024, 2048, 4096),  # bytes ahead
        "unroll": (1, 2, 4, 8),  # steps
        "panel": (8, 16, 32, 96, 8192),
        "panel_inputs": PANEL_INPUTS,
    }

    @property
    def lookup(self) -> Lookup:
        assert self.machine.lookup
        return self.machine.lookup

    def first_batch(self, layout: Layout) -> int | None:
        return 0

    def table_size(self, format: Format) -> int:
        """The inputs whose sums a table holds, from 2 to 6."""
        return USUAL_TABLE_SIZE

    def layout(self, format: Format) -> Layout:
        return self.lookup.of_size(self.table_size(format)).layout(format)

    def unit(self, layout: Layout) -> Lookup:
        """The machine's lookup for a layout's tables."""
        return self.lookup.of_size(layout.table_size)

    def define_accumulate(self, layout: Layout, knobs: Knobs) -> Definition:
        unit = self.unit(layout)
        return lookup.accumulate(layout, knobs["streams"], knobs["tokens"], unit.sum_bits, unit.weighs)

    def held(self, knobs: Knobs) -> int:
        """The streams whose sums are in registers together."""
        return knobs.get("held", knobs["streams"])

    def reads_ahead(self, format: Format) -> bool:
        """Whether a span starts by unpacking all its sub-scales, and a group by loading its base."""
        return False

    def allows(self, problem: Problem, knobs: Knobs) -> bool:
        sums = self.held(knobs) * knobs["tokens"] * _rows(self.lookup.layout)
        fits = self.machine.can_hold(sums, self.lookup.sum_bits)
        return fits and knobs["streams"] % self.held(knobs) == 0 and super().allows(problem, knobs)

    def heuristic(self, problem: Problem) -> Knobs:
        return Knobs(streams=1, tokens=min(problem.batch, 2), prefetch=1024, unroll=2, panel=32)

    def precompute(self, sch: Scheduler, layout: Layout) -> None:
        build_tables = self.unit(layout).build_tables
        assert build_tables
        round_by_spans(sch, tables.rounding(layout), self.machine.lanes("float32"), "low")
        reduce_with(sch, "low", portable.negative_total)
        loops = sch.tile("tables", build_tables)
        sch.use_instruction("tables")
        unroll(sch, loops.step, loops.table)

    def accumulate(self, sch: Scheduler, layout: Layout, knobs: Knobs) -> None:
        machine, unit = self.machine, self.unit(layout)
        self.order_rows(sch, layout, "found")
        with sum_spans_in_registers(sch, machine.lanes("float32")) as (span, stream, token):
            unroll(sch, stream)
            if layout.groups == 1:
                sch.place("product", token)
                reads = self._whole_span(sch, layout, knobs, span)
                self.widen(sch, layout)
            elif unit.weighs:
                weighing.weigh_totals(sch, "scaled", token, machine)
                weighing.side_by_side(sch, "found", layout.step // layout.format.group)
                reads = self._whole_span(sch, layout, knobs, span)
            else:
                reads = self._by_groups(sch, layout, knobs, span)
            if sch.has("shifted"):
                weighing.weigh_totals(sch, "shifted", token, machine)
        prefetch(sch, reads.loop, layout, knobs["prefetch"], reads.steps_a_turn)

    def order_rows(self, sch: Scheduler, layout: Layout, stage: str) -> None:
        """Keeps a stage's rows in the order in which the instruction leaves them."""
        if slot_of := self.unit(layout).slot_of:
            sch.rearrange(stage, lambda row: {"row": slot_of(row)})

    def widen(self, sch: Scheduler, layout: Layout) -> None:
        """Finishes the stage that makes a span's sums 32 bits wide."""
        if instruction := self.unit(layout).widen:
            sch.tile("product", instruction)
            sch.use_instruction("product")
        else:
            vectorize(sch, "product", self.machine.vector_bytes * 8 // self.lookup.sum_bits)

    def _whole_span(self, sch: Scheduler, layout: Layout, knobs: Knobs, span: Loop) -> Reads:
        steps = largest_divisor(layout.steps, knobs["unroll"])
        instruction = self.unit(layout).instruction(layout, steps, knobs["tokens"])
        sch.place("found", span)
        found = sch.tile("found", instruction)
        chunk, step = sch.split(found.step, [None, steps // instruction.extents["step"]])
        turn, stream = sch.split(found.stream, [None, self.held(knobs)])
        sch.reorder(chunk, turn, step, stream, found.token, found.group, found.row)
        if sch.has("found_by"):
            weighing.unpack(sch, "found", found.token, self.machine)
        sum_with_instruction(sch, "found", chunk, self.machine.lanes(sch.dtype("found")))
        unroll(sch, turn, step, stream, found.token)  # with loads of its own, each stream is plain to the prefetcher
        return Reads(step, instruction.extents["step"])

    def _by_groups(self, sch: Scheduler, layout: Layout, knobs: Knobs, span: Loop) -> Reads:
        machine, weigh, parts = self.machine, self.lookup.weigh_sums, tables.parts_of_group(layout)
        ahead = self.reads_ahead(layout.format)
        self.order_rows(sch, layout, "product")
        if parts > 1:  # the same parts of neighbouring groups are weighed together
            sch.rearrange("product", lambda group, row: {"part": group % parts, "group": group // parts, "row": row})
        scaled = weighing.by_groups(sch, "scaled", span, weigh)
        turn, stream = sch.split(scaled.stream, [None, self.held(knobs)])
        part = [scaled.part] if parts > 1 else []
        # Groups that share the bytes of their sub-scales can be unrolled together, which makes the shifts constant.
        unrolled = 1 if weigh else largest_divisor(layout.groups, knobs["unroll"])
        chunk, group = sch.split(scaled.group, [None, unrolled])
        sch.reorder(chunk, group, turn, stream, scaled.token, *part, scaled.row)
        sch.place("product", scaled.token)
        vectorize(sch, "product", machine.lanes("int16"), depth=2 + len(part))

        instruction = self.lookup.instruction(layout, layout.steps // layout.groups // parts, knobs["tokens"])
        if ahead and layout.planes:  # the planes' multiply-adds then start from the base
            base = sch.copy_for("product", "base", ("tile", "record", "span", "token", "group"))
            early = sch.place(base, turn)
            unroll(sch, early.token, early.group)
        sch.place("found", turn)
        found = sch.tile("found", instruction)
        sch.reorder(found.group, found.step, found.stream, found.token, found.row)
        together = sch.extent(found.group)
        weighing.weigh(sch, "scaled", scaled, chunk, machine, span if ahead else None)
        sum_with_instruction(sch, "found", found.step, machine.lanes("int16"))
        unroll(sch, group, turn, stream, *part, found.step, found.stream, found.token)
        if knobs["unroll"] > 1:
            unroll(sch, found.group)
        if weigh and knobs["unroll"] > together:
            unroll(sch, chunk)
        return Reads(found.step, instruction.extents["step"])
