"""Expand-and-dot: codes are expanded to bytes, and multiplied by activations that are rounded to bytes.

    dot[group, row]  =  Σ quad, input   value(code) · q
    y                =  scaled(dot)

A *quad* is the four inputs that one lane of a dot product takes. `codes.py` gives the values, and `quads.py` makes q.
The sums are exact. Where a CPU multiplies into 16 bits, they are built from partial sums that fit.
"""

from tvm import te, tirx

from ..runtime.layout import Layout
from . import codes, quads, scaling
from .arithmetic import Arithmetic
from .definition import Definition, axis
from .operands import At, Operands
from .rounding import ROUNDER_BITS
from .types import Expr, Index, Tensor


def times(value: Expr, q: Expr, signed: bool, dtype: str = "int32") -> Expr:
    return (value.astype("int8") if signed else value).astype(dtype) * q.astype(dtype)


def widened(partial: Expr, correction: Expr | None, sub_scales: Expr | None, pair: Expr) -> Expr:
    """One of a quad's 16-bit sums, as it is added to a 32-bit one. `sub_scales` has a half for each of the two."""
    value = (partial if correction is None else partial + correction).astype("int32")
    if sub_scales is None:
        return value
    return value * (sub_scales >> (16 * pair).astype("uint32")).astype("int16").astype("int32")


def accumulate(layout: Layout, streams: int, tokens: int, arithmetic: Arithmetic) -> Definition:
    given = Operands(layout, quads.workspace(layout, arithmetic), streams, tokens)
    expanded, as_floats = codes.expanded(given, arithmetic), arithmetic.sums_as_floats(layout)
    summed = te.comm_reducer(lambda a, b: a + b, lambda dtype: tirx.const(ROUNDER_BITS if as_floats else 0, dtype))
    groups, centre = arithmetic.sums_in_span(layout), arithmetic.centre(layout)
    count = layout.span // groups // 4  # quads in a group
    length = arithmetic.quads_in_run(layout)  # quads in a partial sum

    def term(at: At, quad: Index, row: Expr, input: Index) -> Expr:
        value, q = expanded[*at.weights, quad, row, input], given.workspace("bytes", at, quad, input)
        return times(value, q, arithmetic.signed, f"int{arithmetic.sum_bits}")

    def whole(at: At, group: Expr, row: Expr) -> Expr:
        quad, input = axis(count, "quad"), axis(4, "input")
        return summed(term(at, group * count + quad, row, input), [quad, input])

    def part(at: At, run: Expr, row: Expr, pair: Expr) -> Expr:
        quad, input = axis(length, "quad"), axis(arithmetic.products, "input")
        return te.sum(term(at, run * length + quad, row, arithmetic.products * pair + input), [quad, input])

    def from_parts(at: At, group: Expr, row: Expr) -> Expr:
        run, pair = axis(count // length, "run"), axis(4 // arithmetic.products, "pair")
        partial = given.stage("partial", (layout.span // 4 // length, layout.rows, 4 // arithmetic.products), part)
        in_span, by = group * (count // length) + run, None
        if arithmetic.weighs(layout):
            alike = arithmetic.quads_alike(layout)
            by = _paired_sub_scales(given, alike)[*at.weights, run // (alike // length), row]
        correction = given.workspace("corrections", at, in_span, pair) if centre else None
        return summed(widened(partial[*at, in_span, row, pair], correction, by, pair), [run, pair])

    dot = given.stage("dot", (groups, layout.rows), whole if arithmetic.sum_bits == 32 else from_parts)
    return scaling.scaled(given, dot, arithmetic.bias(layout) - centre, as_floats, weighed=groups < layout.groups)


def _paired_sub_scales(given: Operands, alike: int) -> Tensor:
    """The stage `dot_by`. For each `alike` quads, it has the sub-scales of their first and last pairs, in one word."""
    layout = given.layout
    sets = layout.span // 4 // alike

    def word(at: At, group: Expr, row: Expr) -> Expr:
        low, high = (
            scaling.sub_scale(given, "sub_scales", "int32", at, row, group * (layout.groups // sets) + within)
            for within in (codes.input_of(layout, 0, place) // layout.format.group for place in (0, 2))
        )
        return (high << 16 | low & 0xFFFF).astype("uint32")

    return given.weights_stage("dot_by", (sets, layout.rows), word)
