"""The `grids16` layouts: a *symbol* for each run of codes of 16 outputs, which a table turns back into their levels.

The table's entries are one or two bytes, and hold a run's levels side by side. A row's 32 bits of levels are a *word*,
and a shift and a mask turn a word into a quad:

    symbols     | s0 | s1 |  ->  word  | 0 1 2 3 | 4 5 6 7 | 8 9 10 11 | 12 13 14 15 |     levels of two bits
                                 quad 1    ^         ^         ^            ^

A *chunk* is 64 symbols, four for each row. With entries of two bytes, it is in the order that leaves two vectors of
words once the entries' low and high bytes are interleaved. Symbols are cut into pieces of 8, 4, 2 and 1 bits, and
further chunks fill the bytes of a narrow piece. A flag lies in the byte of a word that its code does.

    record      | scales | span |                          a record is one span of 256 inputs
    span        | sub-scales | shared flags | symbols' narrow pieces | step | step | ...
    step        | symbols | flags |                        a step is 32 inputs

`grids16` stores a long grid by halves of its runs, and `whole-grids16` doesn't. In `wide-grids16` each symbol is its
own entry, so nothing is looked up.
"""

import functools

from ..runtime.errors import TmacError
from ..runtime.formats import Format
from ..runtime.layout import Layout, Piece, Table, digits
from .fields import powers_of_two, scales_and_zeros
from .weighted import weighted_planes

ROWS = 16
STEP = 32
SPAN = 256
MOST_ENTRIES = 1024  # a longer grid is stored by halves of its runs, which are quicker to look up in registers
MOST_WHOLE_ENTRIES = 2048  # whose table stays in the first cache


def grids16(format: Format) -> Layout:
    runs, width = format.grid.entries, _level_bits(format)
    if format.grid.run == 1:
        weighted_planes(format)  # which may have a better reason
    if len(runs) > MOST_ENTRIES or format.grid.run * width > 16:
        half = format.grid.run // 2
        runs = tuple(sorted({run[start : start + half] for run in runs for start in (0, half)}))
    if len(runs[0]) * width not in (8, 16) or len(runs) > MOST_ENTRIES:
        raise TmacError(
            f"{format.label} has no kernel: a grid's runs, or their halves, must be at most {MOST_ENTRIES} "
            "runs of 4 or 8 levels under 4, or of 2 or 4 levels under 16"
        )
    return _layout("grids16", format, _table(runs, width), format.grid.flag_run)


def whole_grids16(format: Format) -> Layout:
    """For CPUs that load entries one by one. It is `grids16` unless that would halve runs that could stay whole."""
    runs, width = format.grid.entries, _level_bits(format)
    if not (MOST_ENTRIES < len(runs) <= MOST_WHOLE_ENTRIES and format.grid.run * width == 16):
        return grids16(format)
    return _layout("whole-grids16", format, _table(runs, width), format.grid.flag_run)


def wide_grids16(format: Format) -> Layout:
    """Where a whole code fits a level's bits, it keeps its flag."""
    width = _level_bits(format)
    flag_run = format.grid.flag_run if format.bits > width else 0
    return _layout("wide-grids16", format, Table(8 // width, width, tuple(range(256))), flag_run)


@functools.cache
def _table(runs: tuple[tuple[int, ...], ...], width: int) -> Table:
    entries = tuple(sum(level << width * place for place, level in enumerate(run)) for run in runs)
    return Table(len(runs[0]), width, entries)


def _level_bits(format: Format) -> int:
    return 2 if format.bits - bool(format.grid.flag_run) <= 2 else 4


def _layout(name: str, format: Format, table: Table, flag_run: int) -> Layout:
    two_levels = format.super_group == SPAN and format.group in (16, 32)
    if not (two_levels or format.group == SPAN) or format.offsets or format.zeros != "constant" or format.bits > 4:
        raise TmacError(
            f"{format.label} has no kernel: a grid needs at most 4 bits, no zero points or offsets, "
            f"and a scale for {SPAN} inputs, with sub-scales for 16 or 32 if any"
        )
    pieces = scales_and_zeros(format, ROWS) + _sub_scales(format, table) + _symbols(table)
    if flag_run:
        pieces.append(_flags(format, 8 // table.width, flag_run))
    return Layout(name, format, ROWS, SPAN, SPAN, STEP, tuple(pieces), table=table)


def _sub_scales(format: Format, table: Table) -> list[Piece]:
    """A word for each row, which the groups fill. The wide layout pads three bits to four, for quicker unpacking."""
    stored = 4 if table.is_identity and format.sub_bits == 3 else format.sub_bits
    pieces, groups = [], SPAN // format.group
    for first, bits in powers_of_two(stored):
        together = min(groups, 32 // bits)
        order = f"item/{together}:{groups // together} row/1:{ROWS} item/1:{together} bit/1:{bits}"
        pieces.append(Piece("sub_scales", "span", digits(order), first))
    return pieces


def _symbols(table: Table) -> list[Piece]:
    chunk = "row/1:16 item/1:4" if table.entry_bytes == 1 else "row/4:4 item/2:2 row/1:4 item/1:2"
    pieces = []
    for first, bits in powers_of_two(max(1, len(table.entries) - 1).bit_length()):
        together = 8 // bits  # chunks that share bytes
        in_step = together <= STEP // (4 * table.run)
        chunks = (STEP if in_step else SPAN) // (4 * table.run)
        order = f"item/{4 * together}:{chunks // together} {chunk} item/4:{together} bit/1:{bits}"
        pieces.append(Piece("symbols", "step" if in_step else "span", digits(order), first))
    return pieces


def _flags(format: Format, apart: int, flag_run: int) -> Piece:
    """A quad's inputs are `apart` apart."""
    if flag_run == 1:
        in_byte = f"item/{apart // 2}:2 item/{4 * apart}:{8 // apart} item/1:{apart // 2}"
        return Piece("flags", "step", digits(f"row/1:{ROWS} item/{apart}:4 {in_byte} bit/1:1"))
    if flag_run not in (8, 16, 32):
        raise TmacError(f"{format.label} has no kernel: 1, 8, 16 or 32 codes may share a flag, and not {flag_run}")
    in_word = max(1, 4 * apart // flag_run)
    order = f"row/1:{ROWS} item/1:{in_word} item/{in_word}:{SPAN // flag_run // in_word} bit/1:1"
    return Piece("flags", "span", digits(order))
