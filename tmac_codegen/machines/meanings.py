"""The kinds of instruction that the schedules use. Each has its scalar meaning here, and a CPU's file gives the code.

The code is handed the operands in the order listed. See `Instruction` for what it yields.
"""

from collections.abc import Callable
from typing import Any

from ..definitions import lookup as lookups
from ..definitions.definition import looked_up, nibble
from ..definitions.dot import times
from ..definitions.tables import count, table_entry
from ..definitions.types import Expr, Index, Tensor
from ..runtime.layout import USUAL_TABLE_SIZE, Layout, Piece
from .instruction import Code, Instruction


def build_tables(name: str, inputs: int, code: Code, size: int = USUAL_TABLE_SIZE) -> Instruction:
    """`code(tables, q)` builds the tables of so many inputs. At other sizes than the usual one, those are a step."""

    def meaning(q: Tensor, table: Expr, entry: Expr) -> Expr:
        return table_entry(lambda input: q[input], size, inputs, table, entry)

    operands = {"tables": ((count(size, inputs), 1 << size), "uint8"), "q": ((inputs,), "int32")}
    return Instruction(name, operands, meaning, code, axes=("table", "entry"))


def lookup(
    name: str,
    layout: Layout,
    code: Code,
    sum_bits: int,
    steps: int = 1,
    tokens: int = 1,
    row_in: Callable[[Expr], Expr] = lambda slot: slot,
    weighs: bool = False,
) -> Instruction:
    """`code(sums, tables, *pieces)` looks up every plane of all rows. If it `weighs`, the step's sub-scales follow."""
    pieces, dtype = [piece for piece in layout.pieces if piece.per == "step"], lookups.sum_type(layout, sum_bits)
    (_, *shape), entries = lookups.workspace(layout).parts["tables"]
    summed = steps, *shape

    def meaning(tables: Tensor, *rest: Any) -> Expr:
        def byte_of(piece: Piece, byte: Index) -> Expr:
            return rest[pieces.index(piece)][step, byte]

        *inputs, token, _, slot, step, table, entry = rest
        value = tables[token, step, table, entry].astype(dtype)
        term = lookups.over_planes(layout, byte_of, row_in(slot), table, entry, value)
        if weighs:
            term *= inputs[-1][slot, table * layout.table_size // layout.format.group].astype(dtype)
        return term

    operands = {"sums": ((tokens, 1, layout.rows), dtype), "tables": ((tokens, *summed), entries)}
    operands |= {f"codes{number}": ((steps, piece.nbytes), "uint8") for number, piece in enumerate(pieces)}
    if weighs:
        operands["sub_scales"] = (layout.rows, layout.step // layout.format.group), "int16"
    name = f"{name}_{layout.id}x{steps}x{tokens}{'_weighed' * weighs}"
    axes = "token", "group", "row", "step", "table", "entry"
    return Instruction(name, operands, meaning, code, summed, axes=axes)


def look_up_codebook(name: str, rows: int, code: Code) -> Instruction:
    """`code(values, indices, codebook)` expands a quad of some rows."""

    def meaning(indices: Tensor, codebook: Tensor, row: Expr, input: Expr, entry: Expr) -> Expr:
        return looked_up(codebook[entry].astype("uint8"), entry, nibble(indices[row, input], 0))

    operands = {"values": ((rows, 4), "uint8"), "indices": ((rows, 4), "uint8"), "codebook": ((16,), "uint8")}
    return Instruction(name, operands, meaning, code, (16,), axes=("row", "input", "entry"))


def dot(name: str, rows: int, quads: int, signed: bool, code: Code) -> Instruction:
    """`code(sums, codes, q)` multiplies some quads of some rows by one token."""

    def meaning(codes: Tensor, q: Tensor, row: Expr, quad: Expr, input: Expr) -> Expr:
        return times(codes[quad, row, input], q[quad, input], signed)

    operands = {"sums": ((rows,), "int32"), "codes": ((quads, rows, 4), "uint8"), "q": ((quads, 4), "int8")}
    return Instruction(name, operands, meaning, code, (quads, 4), axes=("row", "quad", "input"))


def multiply_shorts(name: str, rows: int, code: Code) -> Instruction:
    """`code(sums, codes, q)` multiplies two inputs of some rows by one token, all as 16-bit numbers."""

    def meaning(codes: Tensor, q: Tensor, row: Expr, input: Expr) -> Expr:
        return times(codes[row, input], q[input], signed=False)

    operands = {"sums": ((rows,), "int32"), "codes": ((rows, 2), "int16"), "q": ((2,), "int16")}
    return Instruction(name, operands, meaning, code, (2,), axes=("row", "input"))


def weigh_totals(name: str, rows: int, groups: int, code: Code) -> Instruction:
    """`code(sums, totals, sub_scales)` adds up some groups' totals, each times a sub-scale for each row."""

    def meaning(totals: Tensor, sub_scales: Tensor, row: Expr, group: Expr) -> Expr:
        return totals[group].astype("int32") * sub_scales[row, group].astype("int32")

    operands = {"sums": ((rows,), "int32"), "totals": ((groups,), "int16"), "sub_scales": ((rows, groups), "int16")}
    return Instruction(name, operands, meaning, code, (groups,), axes=("row", "group"))
