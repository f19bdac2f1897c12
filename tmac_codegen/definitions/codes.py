"""Expansion: each code becomes a byte, which is its value plus a bias that makes every value fit."""

import functools
import operator

import numpy as np
from tvm import te, tirx

from ..runtime.layout import CODEBOOK_BIAS, Layout, Piece
from . import grids, planes
from .arithmetic import Arithmetic
from .definition import axis, looked_up, nibble
from .operands import At, Operands
from .types import Expr, Index, Tensor


def input_of(layout: Layout, quad: Index, place: Index) -> Index:
    """Which of a span's inputs is at a place in a quad."""
    if layout.table:
        return grids.input_of(layout, quad, place)
    return planes.input_of(layout, quad, place) if planes.has_planes(layout) else 4 * quad + place


def byte(value: int) -> Expr:
    return tirx.const(value % 256, "uint8")


def byte_of(word: Expr, input: Expr, addend: int) -> Expr:
    return (word >> (8 * input).astype("uint32")).astype("uint8") + byte(addend)


def addend(layout: Layout, arithmetic: Arithmetic) -> int:
    """What is added to a code's bits. Where they index a codebook, its entries have the bias instead."""
    if layout.format.codebook or layout.format.grid.values:
        return 0
    return arithmetic.value_range(layout)[0] + arithmetic.bias(layout)


def expanded(given: Operands, arithmetic: Arithmetic) -> Tensor:
    """The stage `expanded[quad, row, input]` for each span of weights."""
    layout, format, bias = given.layout, given.layout.format, arithmetic.bias(given.layout)
    if not (format.codebook or format.grid.values):
        return _codes(given, "expanded", arithmetic)
    indices, entry = _codes(given, "indices", arithmetic), axis(16, "entry")
    if format.codebook:
        (piece,) = layout.pieces_of("codebook")
        codebook = given.weights_stage(
            "biased", (16,), lambda at, entry: given.words(piece, "uint8", at, entry) + byte(bias - CODEBOOK_BIAS)
        )
    else:
        values = given.constant("values", (np.resize(format.grid.values, 16) + bias).astype(np.uint8))
        codebook = given.weights_stage("biased", (16,), lambda at, entry: values[entry])

    def value(at: At, quad: Expr, row: Expr, input: Expr) -> Expr:
        index = nibble(indices[*at.weights, quad, row, input], 0)
        return te.sum(looked_up(codebook[*at.weights, entry].astype("uint8"), entry, index), entry)

    return given.weights_stage("expanded", (layout.span // 4, layout.rows, 4), value)


def _codes(given: Operands, name: str, arithmetic: Arithmetic) -> Tensor:
    layout, added = given.layout, addend(given.layout, arithmetic)
    if not (layout.table or planes.has_planes(layout)):
        return _plain_codes(given, name, added)
    lowest, _ = arithmetic.value_range(layout)
    words = grids.words(given) if layout.table else planes.words(given, lowest, arithmetic.folds(layout))

    def code(at: At, quad: Expr, row: Expr, input: Expr) -> Expr:
        return byte_of(words[*at.weights, quad, row], input, added)

    return given.weights_stage(name, (layout.span // 4, layout.rows, 4), code)


def _plain_codes(given: Operands, name: str, addend: int) -> Tensor:
    """Each piece gives some of a code's bits, with a shift and a mask."""
    layout, quads, pieces = given.layout, given.layout.step // 4, given.layout.pieces_of("codes")

    def shifted(piece: Piece, at: At, step: Index, row: Expr, item: Index) -> Expr:
        place, shift = piece.locate(8, row, item)
        return given.words(piece, "uint8", at, place, step) >> tirx.convert(shift).astype("uint8")

    def apart(at: At, step: Expr, row: Expr, input: Expr) -> Expr:
        return shifted(pieces[-1], at, step, row, input)

    # In a piece of one bit, two rows share each byte.
    is_shared = pieces[-1].nbytes < 4 * layout.rows
    unshared = given.weights_stage("unshared", (layout.steps, layout.rows, 4), apart) if is_shared else None

    def code(at: At, quad: Expr, row: Expr, input: Expr) -> Expr:
        parts = []
        for piece in pieces:
            if unshared is not None and piece is pieces[-1]:
                bits = unshared[*at.weights, quad // quads, row, input] >> (quad % quads).astype("uint8")
            else:
                bits = shifted(piece, at, quad // quads, row, quad % quads * 4 + input)
            parts.append((bits & byte((1 << piece.extent("bit")) - 1)) << byte(piece.first_bit))
        return functools.reduce(operator.or_, parts) + byte(addend)

    return given.weights_stage(name, (layout.span // 4, layout.rows, 4), code)
