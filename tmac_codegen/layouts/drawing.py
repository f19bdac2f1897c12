"""A layout as a picture, in text."""

import numpy as np

from ..runtime.layout import LEVELS, Layout, Piece

_BYTES = 6  # drawn of each piece


def draw(layout: Layout) -> str:
    counts = f"{layout.rows} outputs", f"{layout.inputs} inputs", f"{layout.span} inputs", f"{layout.step} inputs"
    lines = [f"{layout.name}: r is a row, i an input or other item, b a bit. Digits are most significant first.", ""]
    for level, count, inner in zip(LEVELS, counts, (*LEVELS[1:], None), strict=True):
        parts = [f"{piece.field} ({piece.nbytes} B)" for piece in layout.pieces if piece.per == level]
        lines.append(
            f"{level:7}{count:12}| {' | '.join([*parts, *([inner, inner, '...'] if inner else [''])])}".rstrip()
        )
    if table := layout.table:
        meaning = "is" if table.is_identity else f"picks one of {len(table.entries)} entries, each of which is"
        lines += ["", f"A symbol {meaning} {table.run} levels of {table.width} bits."]
        if layout.pieces_of("flags"):
            lines[-1] += f" There is a flag for every {layout.format.grid.flag_run} of them."
    if planes := layout.planes:
        terms = (f"{weight}·b{bit}" for bit, weight in enumerate(planes.weights))
        lines += ["", f"A code stands for {planes.least} + {' + '.join(terms)}."]
    for piece in layout.pieces:
        lines += ["", f"{piece.field} of a {piece.per}: {piece}", *_nibbles(piece)]
    return "\n".join(lines)


def _nibbles(piece: Piece) -> list[str]:
    place, stride = np.arange(8 * min(piece.nbytes, _BYTES)), 1
    index = {"row": 0 * place, "item": 0 * place, "bit": 0 * place + piece.first_bit}
    for axis, unit, extent in reversed(piece.digits):
        index[axis] += place // stride % extent * unit
        stride *= extent

    def label(nibble: int) -> str:
        ranges = {axis[0]: sorted(set(values[4 * nibble : 4 * nibble + 4])) for axis, values in index.items()}
        return " ".join(f"{letter}{low}{f'-{more[-1]}' if more else ''}" for letter, (low, *more) in ranges.items())

    labels = [label(nibble) for nibble in range(len(place) // 4)]
    rows = {"byte": list(map(str, range(len(labels) // 2))), "low nibble": labels[::2], "high nibble": labels[1::2]}
    width = max(map(len, labels))
    return [f"  {name:12}| {' | '.join(cell.ljust(width) for cell in cells)} | ..." for name, cells in rows.items()]
