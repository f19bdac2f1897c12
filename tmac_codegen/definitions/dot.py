"""Expand-and-dot: codes are expanded to bytes, and multiplied by activations that are rounded to bytes.

    dot[group, row]  =  Σ quad, input   value(code) · q
    y                =  scaled(dot)

A *quad* is the four inputs that one lane of a dot product takes. A decoder gives the values, and `quads.py` makes q.
The sums are exact, by the plan that `accumulation.py` derives.
"""

from tvm import te, tirx

from . import quads, scaling
from .accumulation import Accumulation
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


def accumulate(plan: Accumulation, streams: int, tokens: int) -> Definition:
    layout, products = plan.layout, plan.arithmetic.products
    given = Operands(layout, quads.workspace(plan), streams, tokens, plan.arithmetic.short_exponents)
    expanded = plan.decoder.expanded(given)
    start = ROUNDER_BITS if plan.as_floats else 0
    summed = te.comm_reducer(lambda a, b: a + b, lambda dtype: tirx.const(start, dtype))
    count = layout.span // plan.sums_in_span // 4  # quads in a 32-bit sum

    def term(at: At, quad: Index, row: Expr, input: Index) -> Expr:
        value, q = expanded[*at.weights, quad, row, input], given.workspace("bytes", at, quad, input)
        return times(value, q, plan.arithmetic.signed, "int16" if plan.stint else "int32")

    def whole(at: At, group: Expr, row: Expr) -> Expr:
        quad, input = axis(count, "quad"), axis(4, "input")
        product = term(at, group * count + quad, row, input)
        if plan.weighs:
            by = scaling.sub_scales(given, "dot", "sub_scales", "int32")
            product *= by[*at.weights, quad // plan.quads_alike, row]
        return summed(product, [quad, input])

    def part(at: At, run: Expr, row: Expr, pair: Expr) -> Expr:
        quad, input = axis(plan.stint, "quad"), axis(products, "input")
        return te.sum(term(at, run * plan.stint + quad, row, products * pair + input), [quad, input])

    def from_parts(at: At, group: Expr, row: Expr) -> Expr:
        run, pair = axis(count // plan.stint, "run"), axis(4 // products, "pair")
        partial = given.stage("partial", (layout.span // 4 // plan.stint, layout.rows, 4 // products), part)
        in_span, by = group * (count // plan.stint) + run, None
        if plan.weighs:
            by = _paired_sub_scales(given, plan)[*at.weights, run // (plan.quads_alike // plan.stint), row]
        correction = given.workspace("corrections", at, in_span, pair) if plan.centre else None
        return summed(widened(partial[*at, in_span, row, pair], correction, by, pair), [run, pair])

    def as_short(at: At, quad: Expr, pair: Expr, row: Expr, input: Expr) -> Expr:
        return expanded[*at.weights, quad, row, 2 * pair + input].astype("int16")

    def from_shorts(at: At, group: Expr, row: Expr) -> Expr:
        shorts = given.weights_stage("code_shorts", (layout.span // 4, 2, layout.rows, 2), as_short)
        quad, pair, input = axis(count, "quad"), axis(2, "pair"), axis(2, "input")
        value = shorts[*at.weights, group * count + quad, pair, row, input]
        q = given.workspace("shorts", at, group * count + quad, 2 * pair + input)
        return summed(times(value, q, signed=False), [quad, pair, input])

    sums = from_shorts if plan.shorts else from_parts if plan.stint else whole
    dot = given.stage("dot", (plan.sums_in_span, layout.rows), sums)
    weighed = plan.sums_in_span < layout.groups
    return scaling.scaled(given, dot, plan.decoder.bias - plan.centre, plan.as_floats, weighed, plan.total_shift)


def _paired_sub_scales(given: Operands, plan: Accumulation) -> Tensor:
    """The stage `dot_by`. Each word has two sub-scales: those for a row's first and second 16-bit sums."""
    layout = given.layout
    sets = layout.span // 4 // plan.quads_alike

    def word(at: At, group: Expr, row: Expr) -> Expr:
        low, high = (
            scaling.sub_scale(given, "sub_scales", "int32", at, row, group * (layout.groups // sets) + within)
            for within in (plan.decoder.input_of(0, place) // layout.format.group for place in (0, 2))
        )
        return (high << 16 | low & 0xFFFF).astype("uint32")

    return given.weights_stage("dot_by", (sets, layout.rows), word)
