"""Scaling turns either family's integer sums into outputs.

For each group, sums + base = Σ code·q and total = Σ q. So, in float32,

    y  =  Σ span   unit · (scale · (sums + base - zero · total) + offset · total).

A format with two levels multiplies the scale and the offset by small integers for each group. Where a span has
several groups, the precompute puts the zero point's term in the base, and the groups are first added up in integers:

    y  =  Σ span   unit · (scale · Σ group sub_scale · (sums + base)  +  offset · Σ group sub_offset · total).
"""

from collections.abc import Callable

from tvm import te, tirx

from ..runtime.layout import Field
from .definition import Definition, axis
from .operands import At, Operands
from .rounding import ROUNDER
from .types import Expr, Index, Tensor


def scaled(
    given: Operands, sums: Tensor, bias: int = 0, as_floats: bool = False, weighed: bool = False, total_shift: int = 0
) -> Definition:
    """The whole kernel, from `sums[group, row]`.

    bias       The sums are of code + bias.
    as_floats  They started from ROUNDER's bits, and so can be read as floats with no conversion.
    weighed    They are already multiplied by their sub-scales, and added up over the span.

    The totals of several groups may have lost `total_shift` bits.
    """
    if given.layout.groups == 1:
        return given.sum_over_spans(_one_group(given, sums, bias, as_floats))
    return given.sum_over_spans(_several_groups(given, sums, weighed, total_shift))


def _one_group(given: Operands, sums: Tensor, bias: int, as_floats: bool) -> Callable[[At, Expr], Expr]:
    format = given.layout.format
    product = given.stage("product", (1, given.layout.rows), lambda at, group, row: sums[*at, 0, row].astype("int32"))

    def factor(field: Field, sub_field: Field, at: At, row: Expr) -> Expr:
        if not format.super_group:
            return given.real(field, at, row)
        sub_scale = given.integer(sub_field, "uint32", at, row) + format.sub_range[0]
        return given.real(field, at, row) * sub_scale.astype("float32")

    def excess(at: At, row: Expr) -> list[Expr]:
        """What the sums hold beyond Σ (code - zero) · q."""
        zero, total = given.real("zeros", at, row), given.workspace("total", at, 0)
        terms = [] if format.fixed_zero == -bias else [(zero + bias if bias else zero) * total]
        if as_floats:
            terms.append(tirx.const(ROUNDER, "float32"))
        if given.items("base"):
            terms.append(-given.workspace("base", at, 0))
        return terms

    def term(at: At, row: Expr) -> Expr:
        value = product[*at, 0, row]
        value = tirx.reinterpret("float32", value) if as_floats else value.astype("float32")
        if terms := excess(at, row):
            value -= sum(terms[1:], terms[0])
        value *= factor("scales", "sub_scales", at, row)
        if format.offsets:
            value += factor("offsets", "sub_offsets", at, row) * given.workspace("total", at, 0)
        return value

    return term


def _several_groups(given: Operands, sums: Tensor, weighed: bool, total_shift: int) -> Callable[[At, Expr], Expr]:
    def base(at: At, group: Index, row: Index) -> Expr:
        return given.workspace("base", at, group)

    def with_base(at: At, group: Index, row: Expr) -> Expr:
        value = sums[*at, group, row].astype("int32" if sums.dtype == "int32" else "int16")
        return value + base(at, group, row) if given.items("base") else value

    if not weighed:
        count = int(sums.shape[-2])
        product = given.stage("product", (count, given.layout.rows), with_base)
        parts = count // given.layout.groups
        scaled = _weigh(given, "scaled", "sub_scales", lambda at, group, row: product[*at, group, row], parts)
    elif given.items("base") > 1:
        scaled = _weigh(given, "scaled", "sub_scales", base)
    if given.layout.format.offsets:
        shifted = _weigh(given, "shifted", "sub_offsets", lambda at, group, row: given.workspace("total", at, group))

    def term(at: At, row: Expr) -> Expr:
        if not weighed:
            whole = scaled[*at, row]
        else:
            whole = sums[*at, 0, row] + scaled[*at, row] if given.items("base") > 1 else with_base(at, 0, row)
        value = given.real("scales", at, row) * whole.astype("float32")
        if given.layout.format.offsets:
            value += given.real("offsets", at, row) * (shifted[*at, row] * (1 << total_shift)).astype("float32")
        return value

    return term


def _weigh(
    given: Operands, name: str, field: Field, value: Callable[[At, Index, Index], Expr], parts: int = 1
) -> Tensor:
    """Σ group  sub-scale · value. It is at most 255 · 128 · 128 · 127, which is within 32 bits.

    There is a value for each of a group's `parts`.
    """
    dtype = str(tirx.convert(value(At(0, 0, 0, 0, 0, 0), 0, 0)).ty)
    factors, group = sub_scales(given, name, field, dtype), axis(given.layout.groups, "group")
    part = [axis(parts, "part")] * (parts > 1)

    def weighed(at: At, row: Expr) -> Expr:
        term = value(at, sum(part, group * parts), row).astype("int32")
        return te.sum(term * factors[*at.weights, group, row].astype("int32"), [group, *part])

    return given.stage(name, (given.layout.rows,), weighed)


def sub_scales(given: Operands, user: str, field: Field, dtype: str) -> Tensor:
    """The stage `{user}_by`, which unpacks a span's integer scales for the stage `user`."""

    def unpacked(at: At, group: Expr, row: Expr) -> Expr:
        return sub_scale(given, field, dtype, at, row, group)

    return given.weights_stage(f"{user}_by", (given.layout.groups, given.layout.rows), unpacked)


def sub_scale(given: Operands, field: Field, dtype: str, at: At, row: Expr, group: Expr) -> Expr:
    format, widest = given.layout.format, max(piece.stride("row") for piece in given.layout.pieces_of(field))
    word = "uint8" if widest <= 8 else f"u{dtype}"
    stored = given.integer(field, word, at, row, group).astype(word)
    return stored.astype(dtype) * tirx.const(1 + format.sub_odd, dtype) + tirx.const(format.sub_range[0], dtype)
