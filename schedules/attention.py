"""The two schedules for attention, on any machine.

A few rows: a vector holds channels.             A prompt: a vector holds rows.

for `held` keys:                                 prepare the tile of keys and values, once for all rows
    for a vector of channels:                    for `held` keys:
        widen those of the keys                      for channel: scores += q · key
        for row, key: parts += q · keys          softmax, with no step across lanes
add up each part's lanes; softmax                for `held` channels:
for `width` vectors of channels:                     for key: mixed += weights · value
    for key: mixed += weights · values
"""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import ClassVar, Protocol

from tmac_codegen.compiler.prefetching import prefetch_rows
from tmac_codegen.compiler.scheduling import Loop, Scheduler
from tmac_codegen.compiler.steps import clear_sums, largest_divisor, sum_with_instruction, unroll, vectorize
from tmac_codegen.compiler.unswitching import unswitch
from tmac_codegen.definitions.attention import floats, shorts
from tmac_codegen.definitions.attention.operands import Tile
from tmac_codegen.definitions.attention.softmax import attend
from tmac_codegen.knobs import AttentionProblem, Knobs
from tmac_codegen.machines import across_lanes
from tmac_codegen.machines.machine import Machine
from tmac_codegen.runtime.caches import Rows
from tmac_codegen.schedule.attention import AttentionSchedule, Part


class _Owner(Protocol):
    machine: Machine
    estimated: ClassVar[bool]


class _OnMachine(AttentionSchedule):
    def __init__(self, owner: _Owner) -> None:
        """The tuner pickles schedules, and a machine can be pickled only as part of its owner's class."""
        self._owner, self.lanes = owner, owner.machine.lanes("float32")
        vars(self)["estimated"] = owner.estimated

    @property
    def machine(self) -> Machine:
        return self._owner.machine

    def lanes_in(self, rows: Rows) -> int:
        """A head's size need not be whole vectors of the widest kind."""
        return math.gcd(rows.size, self.lanes)

    def finish_rows(self, sch: Scheduler, rows: int) -> None:
        for stage in ("highest", "shrink", "total", "top"):
            vectorize(sch, stage, min(rows, self.lanes))


class FewRows(_OnMachine):
    name, rows_last = "attention-few", False
    knobs: ClassVar[Mapping[str, Sequence[int]]] = {
        "rows": (1, 2, 3, 4, 5, 6, 7, 8),
        "keys": (16, 32, 64),
        "held": (1, 2, 4, 8),  # keys whose scores are in registers together
        "width": (1, 2, 4, 8),  # vectors of each row's output that are
        "unroll": (2, 4, 8),  # keys
        "panel": (256,),
    }

    def first_rows(self) -> int:
        return 1

    def allows(self, problem: AttentionProblem, knobs: Knobs) -> bool:
        sums = knobs["rows"] * max(knobs["held"], knobs["width"]) * self.lanes
        return knobs["rows"] <= problem.rows and self.machine.can_hold(sums, 32)

    def heuristic(self, problem: AttentionProblem) -> Knobs:
        most = self.machine.registers // 4
        blocks = -(-problem.rows // most)
        rows = -(-problem.rows // blocks)
        across = max(count for count in (1, 2, 4, 8) if self.machine.can_hold(rows * count * self.lanes, 32))
        # So few rows wait for memory, and then gain if two tiles of every head fit well in the second cache.
        waits = problem.rows <= 4 and problem.workload.cache.keys.nbytes >= 256
        return Knobs(rows=rows, keys=32 if waits else 64, held=min(across, 4), width=across, unroll=4)

    def parts(self) -> dict[str, Part]:
        return {"attend": Part(functools.partial(attend, kind=floats.FromCache), self._attend)}

    def _attend(self, sch: Scheduler, tile: Tile, knobs: Knobs) -> None:
        scoring = self._scores(sch, tile, knobs)
        for stage in ("logits", "weights"):
            sch.vectorize(sch.split(sch.loops(stage).key, [None, self.lanes])[1])
        for stage in ("peak", "added"):
            loops = sch.loops(stage)
            sch.decompose_reduction(stage, loops.key)
            sch.tensorize(loops.key, across_lanes.fold(tile.keys, self.lanes, greatest=stage == "peak"))
            unroll(sch, loops.row)
        self.finish_rows(sch, tile.rows)
        mixing = self._mixed(sch, tile, knobs)
        unswitch(sch, sch.loops("logits").row)
        prefetch_rows(sch, scoring, "keys", tile.keys, tile.cache.keys.nbytes)
        prefetch_rows(sch, mixing, "values", tile.keys, tile.cache.values.nbytes)

    def _scores(self, sch: Scheduler, tile: Tile, knobs: Knobs) -> Loop:
        """Each lane sums its own channels, and then the lanes of several keys are added up together."""
        lanes = self.lanes_in(tile.cache.keys)
        parts = sch.sum_by_lanes("scores", "channel", lanes)
        scores = sch.loops("scores")
        several, key = sch.split(scores.key, [None, lanes])
        sch.reorder(several, scores.row, key, scores.lane)
        part = sch.place(parts, several)
        turn, held = sch.split(part.key, [None, min(knobs["held"], lanes)])
        block, vector = sch.split(part.channel, [None, largest_divisor(tile.cache.keys.size // lanes, 32 // lanes)])
        sch.reorder(turn, block, vector, part.row, held, part.lane)
        self._widen(sch, "keys", vector, lanes)
        vectorize(sch, parts, lanes, depth=3)
        clear_sums(sch, parts, block, lanes)
        unroll(sch, vector, scores.row)
        if sch.extent(block) <= 4:
            unroll(sch, block)
        clear_sums(sch, "scores", key, lanes)
        sch.tensorize(key, across_lanes.add_lanes(lanes))
        return turn

    def _mixed(self, sch: Scheduler, tile: Tile, knobs: Knobs) -> Loop:
        lanes, out = self.lanes_in(tile.cache.values), sch.loops("out")
        width = lanes * math.gcd(tile.cache.values.size // lanes, knobs["width"])
        strip, channel = sch.split(out.channel, [None, width])
        sch.reorder(strip, out.row, channel)
        mixed = sch.place("mixed", strip)
        turn, key = sch.split(mixed.key, [None, knobs["unroll"]])
        sch.reorder(turn, key, mixed.row, mixed.channel)
        self._widen(sch, "values", key, lanes)
        vectorize(sch, "mixed", lanes, depth=2)
        clear_sums(sch, "mixed", turn, lanes)
        vectorize(sch, "out", lanes, depth=2)
        unroll(sch, key)
        return turn

    def _widen(self, sch: Scheduler, stage: str, under: Loop, lanes: int) -> None:
        sch.place(stage, under)
        vectorize(sch, stage, lanes, depth=2)
        if sch.has(f"{stage}_scales"):  # they are widened beforehand, so that one load repeats each across a vector
            vectorize(sch, f"{stage}_scales", sch.extent(sch.loops(f"{stage}_scales").block))


class Prompt(_OnMachine):
    name, rows_last = "attention-prompt", True
    knobs: ClassVar[Mapping[str, Sequence[int]]] = {
        "rows": (16, 32),
        "keys": (32, 64),
        "held": (2, 4, 8),  # keys, and then channels, whose sums are in registers together
        "unroll": (1, 2, 4, 8),
        "panel": (64, 128, 256, 512, 1024),
    }

    def first_rows(self) -> int:
        return 13

    def allows(self, problem: AttentionProblem, knobs: Knobs) -> bool:
        return self.machine.can_hold(knobs["rows"] * knobs["held"], 32)

    def heuristic(self, problem: AttentionProblem) -> Knobs:
        rows = 32 if self.lanes >= 16 and self.machine.registers >= 32 and problem.rows >= 32 else 16
        held = max(count for count in self.knobs["held"] if self.machine.can_hold(rows * count, 32))
        return Knobs(rows=rows, keys=64, held=held, unroll=4, panel=256)

    def parts(self) -> dict[str, Part]:
        in_floats = {
            "prepare": Part(floats.widen, self._widen),
            "attend": Part(functools.partial(attend, kind=floats.FromFloats), self._attend),
        }
        in_shorts = {
            "round_queries": Part(shorts.round_queries, self._round_queries),
            "round_tile": Part(shorts.round_tile, self._round_tile),
            "attend_rounded": Part(functools.partial(attend, kind=shorts.FromShorts), self._attend),
        }
        return in_floats | in_shorts if self.machine.dot.multiply_shorts else in_floats

    def _widen(self, sch: Scheduler, tile: Tile, knobs: Knobs) -> None:
        for stage, rows in (("keys", tile.cache.keys), ("values", tile.cache.values)):
            if sch.has(f"{stage}_scales"):
                sch.compute_inline(f"{stage}_scales")
            vectorize(sch, stage, self.lanes_in(rows))

    def _round_queries(self, sch: Scheduler, tile: Tile, knobs: Knobs) -> None:
        self._reduce(sch, "q_squares")
        vectorize(sch, "q_lengths", self.lanes)
        vectorize(sch, "q_factors", self.lanes)
        self._pair_up(sch, "q_shorts", self.lanes)

    def _round_tile(self, sch: Scheduler, tile: Tile, knobs: Knobs) -> None:
        """Each row is widened twice, which is quicker than storing it."""
        for stage, rows in (("keys", tile.cache.keys), ("values", tile.cache.values)):
            lanes, squares = self.lanes_in(rows), f"{stage}_squares"
            sch.compute_inline(stage)
            if sch.has(f"{stage}_scales"):
                sch.compute_inline(f"{stage}_scales")
            parts = sch.sum_by_lanes(squares, "channel", lanes)
            total = sch.loops(squares)
            part = sch.place(parts, total.at)
            sch.reorder(part.channel, part.lane)
            sch.vectorize(part.lane)
            clear_sums(sch, parts, part.channel, lanes)
            unroll(sch, part.channel)
            sch.decompose_reduction(squares, total.lane)
            sch.tensorize(total.lane, across_lanes.fold(lanes, lanes))
            vectorize(sch, f"{stage}_lengths", self.lanes)
            vectorize(sch, f"{stage}_factors", self.lanes)
        vectorize(sch, "keys_shorts", 16 if tile.cache.keys.size % 16 == 0 else 8)
        self._pair_up(sch, "values_shorts", self.lanes_in(tile.cache.values))

    def _attend(self, sch: Scheduler, tile: Tile, knobs: Knobs) -> None:
        scoring = self._product(sch, "scores", "logits", "key", knobs)
        weighing = sch.loops("weights").key
        sums = {"peak": scoring, "added": weighing} | ({"mass": weighing} if sch.has("mass") else {})
        for stage, loop in sums.items():
            self._reduce_beside(sch, stage, loop)
        vectorize(sch, "logits", self.lanes, depth=2)
        vectorize(sch, "weights", self.lanes)
        for stage, loop in sums.items():
            clear_sums(sch, stage, loop, self.lanes)
        self.finish_rows(sch, tile.rows)
        if sch.has("mass"):
            vectorize(sch, "factors", self.lanes)
            self._pair_up(sch, "weights_shorts", self.lanes)
        mixing = self._product(sch, "mixed", "out", "channel", knobs)
        vectorize(sch, "out", self.lanes, depth=2)
        unswitch(sch, scoring)
        prefetch_rows(sch, scoring, "keys", tile.keys, tile.cache.keys.nbytes)
        prefetch_rows(sch, mixing, "values", tile.keys, tile.cache.values.nbytes)

    def _product(self, sch: Scheduler, stage: str, reader: str, axis: str, knobs: Knobs) -> Loop:
        """Keeps the sums of all rows and `held` of an axis in registers, until `reader` takes them."""
        strip, _ = sch.split(getattr(sch.loops(reader), axis), [None, knobs["held"]])
        loops = sch.place(stage, strip)
        multiply = self.machine.dot.multiply_shorts if sch.dtype(stage) == "int32" else None
        if multiply:
            loops = sch.tile(stage, multiply)
        summed = loops.pair if multiply else getattr(loops, "channel" if axis == "key" else "key")
        turn, step = sch.split(summed, [None, largest_divisor(sch.extent(summed), knobs["unroll"])])
        sch.reorder(turn, step, getattr(loops, axis), loops.row)
        if multiply:
            sum_with_instruction(sch, stage, turn, self.lanes)
            unroll(sch, getattr(loops, axis), loops.row)
        else:
            vectorize(sch, stage, self.lanes, depth=2)
            clear_sums(sch, stage, turn, self.lanes)
        unroll(sch, step)
        return strip

    def _reduce(self, sch: Scheduler, stage: str) -> None:
        """A stage that has one sum for each row."""
        row, summed = sch.get_loops(stage)
        sch.reorder(summed, row)
        vectorize(sch, stage, self.lanes)
        clear_sums(sch, stage, summed, self.lanes)

    def _reduce_beside(self, sch: Scheduler, stage: str, loop: Loop) -> None:
        """Likewise, but each term is added in the turn of a loop that makes it."""
        sch.reverse_compute_at(stage, loop, preserve_unit_loops=True)
        *_, row, summed = sch.get_loops(stage)
        sch.reorder(summed, row)
        vectorize(sch, stage, self.lanes, depth=2)

    def _pair_up(self, sch: Scheduler, stage: str, lanes: int) -> None:
        loops = sch.tile(stage, across_lanes.pair_up(lanes))
        sch.place(f"{stage}_whole", loops.lane)
        vectorize(sch, f"{stage}_whole", lanes, depth=2)
        sch.use_instruction(stage)
        unroll(sch, loops.lane)
