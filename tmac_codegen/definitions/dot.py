"""Expand-and-dot: y = W x, from codes expanded to bytes and activations rounded to bytes.

    dot  =  Σ input   expanded · q                                           exact, in 32 bits
    y    =  Σ span    unit · (scale · (dot - zero · total) + offset · total)  in float32, with total = Σ q

The dot product first sums neighbouring pairs in 16 bits, for as long a *run* of quads as can't overflow.
"""

import math

from tvm import te, tirx

from ..runtime.formats import Format
from ..runtime.layout import CODEBOOK_BIAS, Field, Layout
from .definition import Definition, Expr, View, axis, looked_up, nibble, size
from .operands import At, Operands
from .rounding import rounded
from .workspace import Workspace


def activation_run(format: Format) -> tuple[int, int]:
    """For `rounded`. Full bytes times a pair of activations fit in 16 bits only if the pair adds up to under 128."""
    return (2, 63) if format.codebook or format.bits == 8 else (1, 127)


def quads_in_run(layout: Layout) -> int:
    """A power of two. Each quad adds a pair of products to a 16-bit sum."""
    top = 255 if layout.format.codebook else (1 << layout.format.bits) - 1
    most = max(1, 32767 // (2 * 127 * top))
    return math.gcd(1 << most.bit_length() - 1, layout.span // 4, 8)


def workspace(layout: Layout) -> Workspace:
    return Workspace({"bytes": ((layout.span // 4, 4), "int8"), "unit": ((), "float32"), "total": ((), "float32")})


def pair_sum(code: Expr, q: Expr, pair: Expr) -> Expr:
    """Two products of a quad. The instruction saturates, and so the definition says so, though it never happens."""
    first, second = (code(2 * pair + j).astype("int32") * q(2 * pair + j).astype("int32") for j in (0, 1))
    return tirx.min(tirx.max(first + second, -32768), 32767).astype("int16")


def precompute(layout: Layout) -> Definition:
    """void precompute(const float *x, void *workspace, int64_t spans)"""
    spans, i = size("spans"), axis(layout.span, "i")
    x = te.placeholder((spans, layout.span), "float32", "x")
    q, unit = rounded(x, *activation_run(layout.format))
    narrow = te.compute((spans, layout.span // 4, 4), lambda s, quad, j: q[s, 4 * quad + j].astype("int8"), "bytes")
    net = te.compute((spans,), lambda s: te.sum(q[s, i], i), "net")
    total = te.compute((spans,), lambda s: net[s].astype("float32"), "total")
    views = [workspace(layout).view(tensor, 1) for tensor in (unit, narrow, total)]
    return Definition(("x", "workspace"), [spans], [View(x, "x"), *views])


def accumulate(layout: Layout, streams: int = 1, tokens: int = 1) -> Definition:
    given, format, rows = Operands(layout, workspace(layout), streams, tokens), layout.format, layout.rows
    quads, length = layout.span // 4, quads_in_run(layout)
    expanded = _expanded(given)
    quad, run, pair = axis(length, "quad"), axis(quads // length, "run"), axis(2, "pair")

    def pair_sums(at: At, run: Expr, row: Expr, pair: Expr) -> Expr:
        index = run * length + quad
        products = pair_sum(
            lambda j: expanded[*at.weights, index, row, j], lambda j: given.workspace("bytes", at, index, j), pair
        )
        return te.sum(products, quad)

    pairs = given.stage("pairs", (quads // length, rows, 2), pair_sums)
    dot = given.stage("dot", (rows,), lambda at, row: te.sum(pairs[*at, run, row, pair].astype("int32"), [run, pair]))

    def factor(field: Field, sub_field: Field, at: At, row: Expr) -> Expr:
        if not format.super_group:
            return given.real(field, at, row)
        sub = given.integer(sub_field, "uint32", at, row) + format.sub_range[0]
        return given.real(field, at, row) * sub.astype("float32")

    def term(at: At, row: Expr) -> Expr:
        total, zero = given.workspace("total", at), given.real("zeros", at, row)
        product = dot[*at, row].astype("float32")
        if format.codebook:
            product -= total * CODEBOOK_BIAS
        if format.fixed_zero != 0:
            product -= zero * total
        scaled = factor("scales", "sub_scales", at, row) * product
        return scaled + factor("offsets", "sub_offsets", at, row) * total if format.offsets else scaled

    return given.sum_over_spans(term)


def _expanded(given: Operands) -> Expr:
    """(quads, rows, 4) unsigned bytes for each span of weights: the codes, or their entries in the codebook."""
    layout, shape = given.layout, (given.layout.span // 4, given.layout.rows, 4)

    def code(at: At, quad: Expr, row: Expr, j: Expr) -> Expr:
        return given.integer("codes", "uint8", at, row, quad % 4 * 4 + j, quad // 4).astype("uint8")

    if not layout.format.codebook:
        return given.weights_stage("expanded", shape, code)
    indices, entry = given.weights_stage("indices", shape, code), axis(16, "entry")

    def value(at: At, quad: Expr, row: Expr, j: Expr) -> Expr:
        stored = given.words(layout.pieces_of("codebook")[0], "uint8", at, entry).astype("uint8")
        return te.sum(looked_up(stored, entry, nibble(indices[*at.weights, quad, row, j], 0)), entry)

    return given.weights_stage("expanded", shape, value)
