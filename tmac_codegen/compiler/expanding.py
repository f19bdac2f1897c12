"""Steps that every expand-and-dot schedule takes."""

from ..definitions import dot
from ..definitions.definition import Expr
from ..instructions.instruction import Instruction
from ..runtime.layout import Layout
from .steps import round_by_spans, unroll, vectorize


def round_to_bytes(sch: Expr, layout: Layout, lanes: int, paired: bool = False) -> None:
    """The whole precompute, on vectors of `lanes` floats."""
    round_by_spans(sch, dot.activation_run(layout.format, paired)[0], lanes)
    sch.fuse(*sch.get_loops("bytes")[-2:])
    vectorize(sch, "bytes", 16)


def expand(sch: Expr, layout: Layout, under: Expr, lanes: int, look_up_codebook: Instruction) -> Expr:
    """Expands the codes that one turn of a loop needs, `lanes` at a time. Returns the loop over their quads."""
    sch.compute_at("expanded", under, preserve_unit_loops=True)
    stage = "expanded"
    if layout.format.codebook:
        *_, quad, row, _, _ = sch.get_loops(stage)
        stage = "indices"
        sch.compute_at(stage, quad, preserve_unit_loops=True)
        _by_bytes(sch, sch.decompose_reduction("expanded", row), lanes)
        (rows, _), _ = look_up_codebook.operands["values"]
        vectors, row = sch.split(row, [None, rows])
        sch.tensorize(row, look_up_codebook)
        unroll(sch, vectors)
    else:
        *_, quad, _, _ = sch.get_loops(stage)
    if dot.is_folded(layout.pieces_of("codes")[-1]):
        sch.compute_at("unfolded", quad, preserve_unit_loops=True)  # LLVM shares it among a step's quads
        _by_bytes(sch, "unfolded", min(lanes, 32))
    _by_bytes(sch, stage, lanes)
    unroll(sch, quad)
    return quad


def _by_bytes(sch: Expr, stage: Expr, lanes: int) -> None:
    sch.fuse(*sch.get_loops(stage)[-2:])
    vectorize(sch, stage, lanes)
