"""What the layouts share: the length of a span, and the pieces that hold a value for each row."""

from ..runtime.errors import TmacError
from ..runtime.formats import WHOLE_ROW, Format
from ..runtime.layout import Field, Level, Piece, digits

# Activations share a scale across a span. Past 128 inputs, that would be less accurate than llama.cpp's int8.
LONGEST_SPAN = 128
SLAB = 32  # the inputs for which a row has one 32-bit word of each plane


def require_plain_values(format: Format) -> None:
    if format.grid.values or format.sub_odd:
        raise TmacError(f"{format.label} has no kernel: a grid's values, and odd sub-scales, need a layout for grids")


def best_span(inputs: int, step: int, longest: int) -> int:
    """The span that covers a record at least cost, where scaling a span costs about as much as a step."""
    return min(range(step, longest + 1, step), key=lambda span: -(-inputs // span) * (span + step))


def powers_of_two(bits: int) -> list[tuple[int, int]]:
    """Cuts a value into (first bit, width) parts that never straddle a word."""
    return [(bits & -2 * width, width) for width in (32, 16, 8, 4, 2, 1) if bits & width]


def per_row(field: Field, level: Level, rows: int, bits: int) -> list[Piece]:
    """One value for each row, in pieces of whole 32-bit words."""
    bits += bits % max(1, 32 // rows)
    return [Piece(field, level, digits(f"row/1:{rows} bit/1:{width}"), first) for first, width in powers_of_two(bits)]


def scales_and_zeros(format: Format, rows: int) -> list[Piece]:
    level: Level = "block" if format.group == WHOLE_ROW else "record"
    zero_bits = {"constant": 0, "integer": format.bits, "real": format.real_bits}[format.zeros]
    return [
        *per_row("factors", "block", rows, 32 * format.factors),
        *per_row("scales", level, rows, format.real_bits),
        *per_row("zeros", level, rows, zero_bits),
        *per_row("offsets", level, rows, format.real_bits * format.offsets),
    ]


def stored_sub_bits(format: Format) -> int:
    """Whole bytes unpack faster, and are used where they make the weights at most 3% larger."""
    spare = (8 - format.sub_bits) * (1 + format.offsets) * format.super_group // format.group
    return 8 if spare <= 0.03 * 8 * format.nbytes(1, format.super_group) else format.sub_bits + format.sub_bits % 2


def sub_scales_in_bytes(format: Format, groups: int, rows: int = 16) -> list[Piece]:
    """A span's integer scales, in a byte for each row. Groups fill it, and then the next vector."""
    fields: tuple[Field, ...] = ("sub_scales", "sub_offsets") if format.offsets else ("sub_scales",)
    pieces = []
    for field in fields:
        for first, bits in powers_of_two(stored_sub_bits(format)):
            order = f"item/{8 // bits}:{groups * bits // 8} row/1:{rows} item/1:{8 // bits} bit/1:{bits}"
            pieces.append(Piece(field, "span", digits(order), first))
    return pieces
