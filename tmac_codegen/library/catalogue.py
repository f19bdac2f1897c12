"""Writes the tables that `c/catalogue.h` declares. They hold numbers and generated names, and no user's text."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import get_args

import numpy as np
from numpy.typing import NDArray

from ..models.ggml_types import TYPES, WIDENED
from ..planning.attention import AttentionEntry
from ..planning.contents import Choice, Entry
from ..planning.kernels import Kernel
from ..planning.programs import Program
from ..planning.stretches import driver_choices
from ..runtime.errors import TmacError
from ..runtime.formats import GGUF_TYPES, Format
from ..runtime.grids import Grid
from ..runtime.layout import Axis, Field, Layout, Piece, Planes, Table
from ..storage.home import digest
from .initialisers import braces, struct

_MOST_ROWS, _LONGEST_SPAN = 64, 512  # the driver's buffers
_FROM_FORMAT = "bits", "group", "offsets", "super_group", "sub_bits", "sub_odd"  # fields of C's `layout`
_FROM_LAYOUT = "rows", "inputs", "span", "spans", "record_bytes", "run"


class Catalogue:
    def __init__(self, entries: Sequence[Entry], prefix: str, attention: Sequence[AttentionEntry] = ()) -> None:
        self.kernels: dict[str, Program] = {}
        self._prefix, self._names, self._lines = prefix, dict[str, str](), ['#include "attention.h"']
        formats = {entry.layout.format for entry in entries}
        self._list("entry", [self._entry(entry, _names(entry.layout.format, formats)) for entry in entries], "")
        self._list("attention_entry", list(map(self._attention, attention)), "attention_")

    def _list(self, kind: str, rows: Sequence[str], stem: str) -> None:
        """C has no empty arrays."""
        self._lines += [
            f"const {kind} {self._prefix}_{stem}entries[] = {braces(*rows or [braces(0)])};",
            f"const int {self._prefix}_{stem}entry_count = {len(rows)};",
        ]

    @property
    def source(self) -> bytes:
        return "\n".join([*self._lines, ""]).encode()

    def _array(self, kind: str, values: Iterable[object]) -> str:
        """Defines an array, once, and returns its name."""
        text = f"[] = {braces(*values)};"
        if kind + text not in self._names:
            self._names[kind + text] = name = f"table{len(self._names)}"
            self._lines.append(f"static {kind} const {name}{text}")
        return self._names[kind + text]

    def _entry(self, entry: Entry, names: list[str]) -> str:
        plans = []
        for plan in entry.plans:
            choices = [self._choice(entry, *each) for each in driver_choices(entry, plan.choices)]
            plans.append(braces(plan.outputs, plan.inputs, plan.threads, len(choices), self._array("choice", choices)))
        return braces(
            self._array("const char *", [*(f'"{name}"' for name in names), 0]),
            f'"{entry.target.name}"',
            entry.target.features_in_c,
            self._layout(entry.layout),
            len(plans),
            self._array("plan", plans),
        )

    def _attention(self, entry: AttentionEntry) -> str:
        choices, keys, values = [], entry.cache.keys, entry.cache.values
        for choice in entry.choices:
            kernels = entry.kernels(choice)
            symbols = {part: self._declare(kernel, "attention_kernels", part) for part, kernel in kernels.items()}
            sizes = {name: choice.knobs[name] for name in ("rows", "keys", "panel")}
            choices.append(struct(first_rows=choice.rows, rows_last=choice.schedule.rows_last, **sizes, **symbols))
        return struct(
            key_type=f'"{keys.type}"',
            value_type=f'"{values.type}"',
            key_size=keys.size,
            value_size=values.size,
            key_bytes=keys.nbytes,
            value_bytes=values.nbytes,
            target=f'"{entry.target.name}"',
            features=entry.target.features_in_c,
            choice_count=len(choices),
            choices=self._array("attention_kernels", choices),
        )

    def _choice(self, entry: Entry, choice: Choice, left_over: Sequence[int]) -> str:
        panel, kernel = (choice.knobs["panel"], choice.knobs.get("panel_inputs", 0)), self._kernel(entry.kernel(choice))
        matrix_threads = choice.knobs.get("matrix_threads", 0)
        return braces(choice.batch, *panel, kernel, self._array("int32_t", left_over), matrix_threads)

    def _kernel(self, kernel: Kernel) -> str:
        assert kernel.knobs is not None
        name = f"kernel_{kernel.key}"
        if kernel.key not in self.kernels:
            run = self._declare(kernel, "kernel", "run")
            plainest = self._kernel(kernel.plainest)
            on_cores = self._kernel(kernel.on_cores) if kernel.on_cores else 0
            precompute = kernel.precompute
            tables = braces(
                f"0x{digest(precompute.key)[:16]}ull",
                self._declare(precompute, "tables", "run"),
                kernel.span_bytes,
            )
            constants = self._array("uint32_t", np.frombuffer(kernel.constants, "<u4")) if kernel.constants else 0
            counts = kernel.knobs["streams"], kernel.knobs["tokens"], int(kernel.elastic)
            fields = run, *counts, constants, self._array("tables", [tables]), plainest, on_cores
            self._lines.append(f"static const kernel {name} = {braces(*fields)};")
        return f"&{name}"

    def _declare(self, kernel: Program, owner: str, field: str) -> str:
        symbol = kernel.symbol(self._prefix)
        if kernel.key not in self.kernels:
            self.kernels[kernel.key] = kernel
            self._lines.append(f"extern __typeof__(*(({owner} *)0)->{field}) {symbol};")
        return symbol

    def _layout(self, layout: Layout) -> str:
        if layout.rows > _MOST_ROWS or layout.span > _LONGEST_SPAN:
            raise TmacError(
                f"the layout {layout.name} must have at most {_MOST_ROWS} rows and spans of {_LONGEST_SPAN}"
            )
        format, own_codes = layout.format, np.resize(layout.planes.codes, 16) if layout.planes else ()
        fields = struct(
            id=f"{layout.id:#x}ull",
            **{name: getattr(format, name) for name in _FROM_FORMAT},
            **{name: getattr(layout, name) for name in _FROM_LAYOUT},
            zeros=format.zeros.upper(),
            real=format.real.upper(),
            sub_lowest=format.sub_range[0] if format.super_group else 0,
            zero_is_fixed=format.fixed_zero is not None,
            fixed_zero=format.fixed_zero or 0,
            least_entry=format.codebook_range[0],
            greatest_entry=format.codebook_range[1],
            head_bytes=layout.own_bytes("block"),
            piece_count=len(layout.pieces),
            pieces=self._array("piece", [self._piece(layout, piece) for piece in layout.pieces]),
            symbols=self._array("int32_t", layout.symbols or [0]),
            grid=self._grid(layout) if format.grid else 0,
            spelling=self._spelling(layout),
            stored_codes=self._array("uint8_t", _stored_codes(layout.planes)) if layout.planes else 0,
            own_codes=self._array("uint8_t", own_codes) if layout.planes else 0,
        )
        return self._array("layout", [fields])

    def _spelling(self, layout: Layout) -> str:
        table = layout.table
        if layout.symbols:
            runs = {symbol: run for run, symbol in enumerate(layout.symbols)}
            entries = tuple(runs.get(symbol, 0) for symbol in range(max(runs) + 1))
            table = Table(layout.run, layout.format.bits, entries)
        if not table:
            return braces(0, 0, 0, 0)
        return braces(table.run, table.width, len(table.entries), self._array("uint32_t", table.entries))

    def _grid(self, layout: Layout) -> str:
        grid, table = layout.format.grid, layout.table or Table(layout.format.grid.run, 0, ())
        keys = [_key(entry) for entry in grid.entries]
        flags_in_symbols = bool(layout.table and grid.flag_run and not layout.pieces_of("flags"))
        symbols = _symbols(layout, table, flags_in_symbols) if layout.table else []
        fields = struct(
            run=grid.run,
            count=len(keys),
            flag_run=grid.flag_run,
            keys=self._array("uint64_t", (f"{key:#x}ull" for key in keys)),
            sorted=self._array("uint16_t", sorted(range(len(keys)), key=keys.__getitem__)),
            symbol_run=table.run,
            level_bits=table.width,
            flags_in_symbols=flags_in_symbols,
            symbols_are_places=symbols == list(range(len(keys))),
            symbols=self._array("uint16_t", symbols) if symbols else 0,
            values=self._array("int8_t", grid.values) if grid.values else 0,
            divisor=grid.divisor,
            planes=self._array("uint64_t", _entries_on_planes(layout.planes, grid)) if layout.planes else 0,
        )
        return self._array("grid", [fields])

    def _piece(self, layout: Layout, piece: Piece) -> str:
        rows, items, bits = (layout.places(piece, axis) for axis in get_args(Axis))
        apart = set((items.reshape(-1, 4) - items[::4, None]).ravel().tolist()) if piece.field == "codes" else None
        planes = apart == {0, 1, 2, 3}
        if not planes and (apart not in (None, {0, 8, 16, 24}) or list(bits) != list(range(len(bits)))):
            raise TmacError(
                f"the packer can't write the piece {piece}: each four codes must share a nibble for each bit, "
                "or lie at one place in four neighbouring bytes"
            )
        places = np.resize(rows, layout.rows), items[::4] if apart else items, bits
        fields = get_args(Field).index(piece.field), int(piece.per == "block"), layout.offset(piece), piece.first_bit
        arrays = (self._array("int32_t", values) for values in places)
        return braces(*fields, len(bits), int(planes), *arrays, _together(piece, rows, items))


def _together(piece: Piece, rows: NDArray[np.int64], items: NDArray[np.int64]) -> int:
    bits = piece.extent("bit")
    if piece.first_bit % 8 + bits > 8 or piece.first_bit >= 16:
        return 0
    for count in (4, 2, 1):
        starts, is_even = items[::count], len(items) % count == 0
        is_side_by_side = is_even and (items.reshape(-1, count) == starts[:, None] + bits * np.arange(count)).all()
        if is_side_by_side and ((rows[:, None] + starts) % 8 + count * bits <= 8).all():
            return count
    return 0


def _names(format: Format, in_bundle: set[Format]) -> list[str]:
    """What `tmac_find` accepts for a format: its name, its GGUF types, and absent narrower types that it can hold.

    Formats that differ only in their codebook's range answer for each other, as the packer checks the entries.
    """
    wider = [name for name, kind in WIDENED if kind.format == format and TYPES[name].format not in in_bundle]
    twins = {replace(format, small_codebook=not format.small_codebook)} - in_bundle if format.codebook else ()
    return [
        str(format),
        *map(str, twins),
        *(name for name in GGUF_TYPES if TYPES[name].format == format or name in wider),
    ]


def _stored_codes(planes: Planes) -> NDArray[np.intp]:
    return np.resize(np.argsort(planes.codes), 16)


def _entries_on_planes(planes: Planes, grid: Grid) -> list[str]:
    stored, levels = _stored_codes(planes), grid.levels[:, None, :8]
    plain, flagged = (stored[codes] >> np.arange(4)[:, None] & 1 for codes in (levels, levels | len(planes.codes) // 2))
    eight_bytes = np.packbits(np.concatenate([plain, plain ^ flagged], 1), 2, "little")
    return [f"{int.from_bytes(each.tobytes(), 'little'):#x}ull" for each in eight_bytes]


def _key(levels: Sequence[int]) -> int:
    return sum(level << 60 - 4 * place for place, level in enumerate(levels))


def _symbols(layout: Layout, table: Table, flags_in_symbols: bool) -> list[int]:
    """The symbols that store each of the grid's entries, one entry after another."""
    grid, places = layout.format.grid, {entry: place for place, entry in enumerate(table.entries)}
    if (
        grid.run % table.run
        or table.run < 2
        or layout.inputs > _LONGEST_SPAN
        or (flags_in_symbols and not table.is_identity)
    ):
        raise TmacError(
            f"the packer can't write the layout {layout.name}: its symbols must divide the runs of {grid.name} "
            "into two or more codes each, its "
            f"records have at most {_LONGEST_SPAN} inputs, and symbols that hold flags be their own entries"
        )
    entries = grid.levels.reshape(-1, table.run).astype(np.int64) << table.width * np.arange(table.run)
    return [places[entry] for entry in entries.sum(1).tolist()]
