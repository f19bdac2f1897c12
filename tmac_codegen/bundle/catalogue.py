"""Writes the tables that `c/catalogue.h` declares. They hold numbers and generated names, and no user's text."""

from collections.abc import Iterable, Sequence
from typing import get_args

from ..compiler.kernels import Kernel
from ..home import digest
from ..runtime.formats import GGUF_TYPES, Format
from ..runtime.layout import Axis, Digit, Field, Layout, Piece
from .contents import Entry


class Catalogue:
    def __init__(self, entries: Sequence[Entry], prefix: str) -> None:
        self.kernels: dict[str, Kernel] = {}
        self._prefix, self._names, self._lines = prefix, dict[str, str](), ['#include "catalogue.h"']
        rows = ", ".join(self._entry(entry) for entry in entries)
        self._lines += [
            f"const entry {prefix}_entries[] = {{{rows}}};",
            f"const int {prefix}_entry_count = {len(entries)};",
        ]

    @property
    def source(self) -> bytes:
        return "\n".join([*self._lines, ""]).encode()

    def _array(self, kind: str, values: Iterable[object]) -> str:
        """Defines an array, once, and returns its name."""
        text = f"[] = {_braces(*values)};"
        if kind + text not in self._names:
            self._names[kind + text] = name = f"table{len(self._names)}"
            self._lines.append(f"static {kind} const {name}{text}")
        return self._names[kind + text]

    def _entry(self, entry: Entry) -> str:
        format = entry.layout.format
        names = [str(format), *(name for name in GGUF_TYPES if Format.parse(name) == format)]
        plans = []
        for plan in entry.plans:
            choices = [_braces(c.batch, c.knobs["panel"], self._kernel(entry.kernel(c))) for c in plan.choices]
            plans.append(_braces(plan.outputs, plan.inputs, plan.threads, len(choices), self._array("choice", choices)))
        return _braces(
            self._array("const char *", [*(f'"{name}"' for name in names), 0]),
            " | ".join(f"HAS_{feature.upper()}" for feature in sorted(entry.target.features)) or 0,
            self._layout(entry.layout),
            len(plans),
            self._array("plan", plans),
        )

    def _kernel(self, kernel: Kernel) -> str:
        assert kernel.knobs is not None
        name = f"kernel_{kernel.key}"
        if kernel.key not in self.kernels:
            run = self._declare(kernel, "kernel")
            plainest = self._kernel(kernel.plainest)
            precompute = kernel.precompute
            tables = _braces(
                f"0x{digest(precompute.key)[:16]}ull",
                self._declare(precompute, "tables"),
                kernel.schedule.span_bytes(kernel.layout),
            )
            fields = run, kernel.knobs["streams"], kernel.knobs["tokens"], self._array("tables", [tables]), plainest
            self._lines.append(f"static const kernel {name} = {_braces(*fields)};")
        return f"&{name}"

    def _declare(self, kernel: Kernel, owner: str) -> str:
        symbol = kernel.symbol(self._prefix)
        if kernel.key not in self.kernels:
            self.kernels[kernel.key] = kernel
            self._lines.append(f"extern __typeof__(*(({owner} *)0)->run) {symbol};")
        return symbol

    def _layout(self, layout: Layout) -> str:
        format, pieces = layout.format, [self._piece(layout, piece) for piece in layout.pieces]
        fields = [f"{layout.id:#x}ull", format.bits, format.group, format.zeros.upper(), int(format.offsets)]
        fields += [format.real.upper(), format.super_group, format.sub_bits]
        fields += [format.sub_range[0] if format.super_group else 0, format.fixed_zero or 0]
        fields += [
            layout.rows,
            layout.inputs,
            layout.span,
            layout.spans,
            layout.own_bytes("block"),
            layout.record_bytes,
        ]
        return self._array("layout", [_braces(*fields, len(pieces), self._array("piece", pieces))])

    def _piece(self, layout: Layout, piece: Piece) -> str:
        run, bits = 4 if piece.digits[-1] == Digit("item", 1, 4) else 1, piece.extent("bit")
        if run == 1 and piece.digits[-1] != Digit("bit", 1, bits):
            raise ValueError(f"the piece {piece} can't be packed: it must end in item/1:4 or in bit/1:{bits}")

        def places(axis: Axis, step: int = 1) -> str:
            return self._array("int32_t", layout.places(piece, axis)[::step])

        fields = get_args(Field).index(piece.field), int(piece.per == "block"), layout.offset(piece), piece.first_bit
        return _braces(*fields, bits, run, places("row"), places("item", run), places("bit"))


def _braces(*values: object) -> str:
    return f"{{{', '.join(map(str, values))}}}"
