"""Table lookup with AVX2's byte shuffle.

for tile of tokens, block, span:
    for held streams, in turn:
        for step:                            `unroll` at a time, prefetching
            for held stream, token:          sums += lookups, in registers
        y += scale · sums
"""

from typing import ClassVar

from tmac_codegen.compiler.lowering import prefetch
from tmac_codegen.definitions.definition import Expr
from tmac_codegen.instructions import avx2
from tmac_codegen.knobs import Knobs, Problem
from tmac_codegen.runtime.layout import Layout
from tmac_codegen.schedule import Schedule

LANES = 8  # floats in a vector


class Avx2Lookup(Schedule):
    name = "avx2-lookup"
    targets = ("avx2",)
    knobs: ClassVar = {
        "streams": (1, 2, 3, 4, 6, 8),
        "held": (1, 2, 3, 4),  # streams whose sums are in registers together
        "tokens": (1, 2, 3, 4, 5),
        "prefetch": (0, 256, 512, 1024, 2048),  # bytes ahead
        "unroll": (2, 1, 4, 8),  # steps
        "panel": (4, 8, 16, 48, 4096),
    }

    def allows(self, problem: Problem, knobs: Knobs) -> bool:
        # A block's sums take two of the sixteen registers for each token.
        fits = knobs["held"] * knobs["tokens"] <= 5 and knobs["streams"] % knobs["held"] == 0
        return fits and super().allows(problem, knobs)

    def heuristic(self, problem: Problem) -> Knobs:
        if problem.batch == 1:
            return Knobs(streams=4, held=1, tokens=1, prefetch=512, unroll=4, panel=16)
        if problem.batch < 4:
            return Knobs(streams=4, held=1, tokens=2, prefetch=512, unroll=2, panel=16)
        return Knobs(streams=1, held=1, tokens=4, prefetch=0, unroll=2, panel=4)

    def precompute(self, sch: Expr, layout: Layout) -> None:
        outputs = sch.get_output_blocks("root")
        span = sch.merge(*(sch.get_loops(stage)[0] for stage in outputs))
        for name in ("minus", "net", "parts", "q", "quantum", "peak", "mean"):
            sch.compute_at(name, span, preserve_unit_loops=True)
        sch.tensorize(sch.get_loops(sch.get_sblock("tables"))[-2], avx2.TWO_TABLES.registered)

    def accumulate(self, sch: Expr, layout: Layout, knobs: Knobs) -> None:
        y, found = sch.get_sblock("y"), sch.get_sblock("found")
        store = sch.cache_write(y, 0, "global")
        tile, token, stream, block, row, record, span = sch.get_loops(y)
        turn, held = sch.split(stream, [None, knobs["held"]])
        sch.reorder(tile, block, record, span, turn, held, token, row)
        sch.reverse_compute_at(store, block, preserve_unit_loops=True)
        _vectorize(sch, store, 1)

        if layout.format.super_group:
            _two_levels(sch, layout, turn)
        else:
            wide = sch.get_sblock("wide")
            for stage in (wide, found):
                sch.compute_at(stage, turn, preserve_unit_loops=True)
            _use(sch, wide, avx2.WIDEN, 1, 2)
        _look_up(sch, layout, knobs)

        _vectorize(sch, y, 3)
        sch.decompose_reduction(y, record)  # only after vectorize, which refuses a decomposed reduction
        if knobs["prefetch"] and not layout.head:
            codes = sum(piece.nbytes for piece in layout.pieces("codes"))
            distance = knobs["prefetch"] + codes - layout.offset(*layout.pieces("scales"))
            prefetch(sch, held, "scales", layout.record_bytes - codes, distance)


def _look_up(sch: Expr, layout: Layout, knobs: Knobs) -> None:
    found = sch.get_sblock("found")
    *outer, slot, step, half, entry = sch.get_loops(found)
    held, token, *groups = outer[-4:] if layout.format.super_group else outer[-2:]
    sch.reorder(*groups, step, held, token, slot, half, entry)
    _vectorize(sch, sch.decompose_reduction(found, step), 3, 2 * LANES)
    sch.tensorize(slot, avx2.lookup(layout.format.bits).registered)
    steps = int(sch.get(step).extent)
    _, unrolled = sch.split(step, [None, max(n for n in range(1, knobs["unroll"] + 1) if steps % n == 0)])
    for loop in (*groups, unrolled, held, token):
        sch.unroll(loop)
    if knobs["prefetch"]:
        for piece in layout.pieces("codes"):
            prefetch(sch, held, f"codes{piece.first_bit or ''}", layout.rows * piece.extent("bit"), knobs["prefetch"])


def _two_levels(sch: Expr, layout: Layout, turn: Expr) -> None:
    stages = [("scaled", "sub_scales", avx2.SCALE_PAIR), ("shifted", "sub_offsets", avx2.SHIFT_PAIR)]
    for name, field, instruction in stages[: 1 + layout.format.offsets]:
        stage, unpacked = sch.get_sblock(name), sch.get_sblock(f"{field}_unpacked")
        sch.compute_at(stage, turn, preserve_unit_loops=True)
        *_, held, token, row, pair, group = sch.get_loops(stage)
        sch.reorder(pair, held, token, row, group)
        sch.compute_at(unpacked, token, preserve_unit_loops=True)
        octets, lanes = sch.split(sch.fuse(*sch.get_loops(unpacked)[-2:]), [None, 2 * LANES])
        sch.unroll(octets)
        sch.vectorize(lanes)
        if name == "scaled":
            product = sch.get_sblock("product")
            sch.compute_at(product, token, preserve_unit_loops=True)
            _vectorize(sch, product, 2, 2 * LANES)
            sch.compute_at(sch.get_sblock("found"), pair, preserve_unit_loops=True)
        _vectorize(sch, sch.decompose_reduction(stage, pair), 3)
        sch.tensorize(row, instruction.registered)
        sch.unroll(held)
        sch.unroll(token)


def _use(sch: Expr, stage: Expr, instruction: Expr, depth: int, unrolled: int) -> None:
    loops = sch.get_loops(stage)
    sch.tensorize(loops[-depth], instruction.registered)
    for loop in loops[-depth - unrolled : -depth]:
        sch.unroll(loop)


def _vectorize(sch: Expr, stage: Expr, depth: int, lanes: int = LANES) -> None:
    """Turns a stage's innermost `depth` loops into straight vector code."""
    *outer, last = sch.get_loops(stage)[-depth:]
    vectors, lane = sch.split(last, [None, lanes])
    sch.vectorize(lane)
    for loop in (*outer, vectors):
        sch.unroll(loop)


schedule = Avx2Lookup()
