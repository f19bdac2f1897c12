"""Packed weights, and the way back from them to codes and scales."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import reals
from .abi import HEADER, HEADER_BYTES
from .layout import CODEBOOK_BIAS, Field, Layout, Table
from .weights import QuantizedWeights


@dataclass(frozen=True)
class Packed:
    """`data` is what `tmac_pack` wrote: a header, then the blocks."""

    layout: Layout
    outputs: int
    inputs: int
    data: NDArray[np.uint8]
    bias: NDArray[np.float32] | None = None
    order: NDArray[np.int32] | None = None

    def header_for(self, outputs: int) -> NDArray[np.uint8]:
        """Its header, for a layer like it with another number of outputs."""
        header = self.data[:HEADER_BYTES].copy()
        header[: HEADER.itemsize].view(HEADER)["outputs"] = outputs
        return header

    @property
    def zero(self) -> Any:
        """The zero point, if the whole matrix has one."""
        return self.data[: HEADER.itemsize].view(HEADER)["zero"][0]

    def unpack(self) -> QuantizedWeights:
        """The weights that were packed, exactly. It follows the layout's description, so any layout unpacks."""
        format = self.layout.format

        def real(field: Field) -> NDArray[np.float32]:
            return reals.from_bits(self._field(field), format.real)

        def sub(field: Field) -> NDArray[Any] | None:
            if not self.layout.pieces_of(field):
                return None
            values = self._field(field)[:, : format.groups(self.inputs)].astype(np.int16)
            return ((values << format.sub_odd) + format.sub_range[0]).astype(np.int8 if format.sub_signed else np.uint8)

        zeros = self.zero
        if format.zeros != "constant":
            zeros = real("zeros") if format.zeros == "real" else self._field("zeros")
        weights = QuantizedWeights(
            self._codes()[:, : self.inputs],
            real("scales"),
            format.bits,
            format.group,
            zeros,
            real("offsets") if format.offsets else None,
            self._field("codebook")[0, : 1 << format.bits] - np.float32(CODEBOOK_BIAS) if format.codebook else None,
            self.order,
            sub_scales=sub("sub_scales"),
            sub_offsets=sub("sub_offsets"),
            sub_bits=format.sub_bits,
            super_group=format.super_group,
            sub_odd=format.sub_odd,
            grid=format.grid,
            factors=reals.from_bits(self._field("factors")[:, 0], "float32") if format.factors else None,
        )
        weights.format = format
        return weights

    def _codes(self) -> NDArray[Any]:
        layout, bits = self.layout, self.layout.format.bits
        if layout.table:
            return self._codes_by_table(layout.table)
        if layout.planes:
            return np.array(layout.planes.codes, np.uint8).take(self._field("codes"))
        if not layout.symbols:
            return self._field("codes")
        runs = np.zeros(max(layout.symbols) + 2, np.uint32)  # the last entry takes every -1
        runs[list(layout.symbols)] = np.arange(len(layout.symbols))
        codes = runs[self._field("symbols")][..., None] >> bits * np.arange(layout.run) & (1 << bits) - 1
        by_record = codes.reshape(self.outputs, -(-self.inputs // layout.inputs), -1)
        return np.asarray(by_record[..., : layout.inputs].reshape(self.outputs, -1))

    def _codes_by_table(self, table: Table) -> NDArray[np.uint8]:
        format = self.layout.format
        levels = np.array(table.entries)[:, None] >> table.width * np.arange(table.run) & (1 << table.width) - 1
        codes = levels.astype(np.uint8).take(self._field("symbols"), 0).reshape(self.outputs, -1)
        if self.layout.pieces_of("flags"):
            codes |= np.repeat(self._field("flags") << format.bits - 1, format.grid.flag_run, 1)
        return np.asarray(codes)

    def _field(self, field: Field) -> NDArray[Any]:
        """(outputs, items) unsigned integers."""
        layout = self.layout
        blocks = self.data[HEADER_BYTES:].reshape(-1, layout.block_bytes(self.inputs))
        total: Any = 0
        for piece in layout.pieces_of(field):
            records = 1 if piece.per == "block" else -(-self.inputs // layout.inputs)
            starts = layout.offset(piece) + np.arange(records)[:, None] * layout.record_bytes
            items = layout.places(piece, "item")[: layout.inputs if field == "codes" else None]
            places = np.resize(layout.places(piece, "row"), layout.rows)[:, None, None] + items
            for bit, place in enumerate(layout.places(piece, "bit"), piece.first_bit):
                byte, shift = np.divmod(places + place, 8)
                bits: Any = blocks.take(starts + byte, 1) >> shift.astype(np.uint8) & 1  # block, row, record, item
                total = total | bits.astype(np.uint8 if field in ("codes", "flags") else np.uint32) << bit
        return np.asarray(total.reshape(len(blocks) * layout.rows, -1)[: self.outputs])
