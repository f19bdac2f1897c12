"""A GGUF file's table of tensors."""

import math
import struct
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUFReader, GGUFValueType, Keys, ReaderField
from numpy.typing import DTypeLike, NDArray

from ..runtime import TmacError
from .ggml_types import TYPES
from .tensors import NUMPY_TYPES, REALS, Tensor, blame

_Sizes = dict[int, tuple[str, int, int]]  # id -> name, inputs in a block, bytes in a block
_SIZES: _Sizes = (
    {int(kind): (kind.name, *sizes) for kind, sizes in GGML_QUANT_SIZES.items()}
    | {kind.id: (name, kind.inputs, kind.bytes) for name, kind in TYPES.items()}
    | {36: ("I2_S", 128, 32), 43: ("F8_E4M3", 1, 1)}
)
_Q2_0, _PQ2_0 = TYPES["Q2_0"], TYPES["PQ2_0"]
_I2_S_TAIL = 32  # the tensor's float32 scale, padded
_ROTATED_KEYS = "prism.hadamard.weight_names", "prism.hadamard.inverse_weight_names"
_MAX_NAME = 65535  # the specification's limit for a key
_MAX_ITEMS = 1 << 23  # far more than any vocabulary, and few enough to step through in seconds


_WHOLE = GGUFValueType.UINT32, GGUFValueType.INT32
_MAX_LAYERS = 4096


class _Header(GGUFReader):
    """The library's reader, changed in three ways.

    It believes every size, so a damaged one can keep it busy for hours: here sizes are checked. It spends seconds on
    a vocabulary: here strings and arrays are stepped over. It refuses a file with any type it doesn't know: here the
    table of tensors is left as it was read.
    """

    table: list[ReaderField]

    def _need(self, end: int) -> None:
        if end > len(self.data):
            raise TmacError(f"it is truncated or damaged: its header needs {end} bytes, but it has {len(self.data)}")

    def _get(
        self, offset: int, dtype: DTypeLike, count: int = 1, override_order: Literal["I", "S", "<"] | None = None
    ) -> NDArray[Any]:
        if self.byte_order == "S":
            raise TmacError("it is big-endian: convert it with gguf-convert-endian")
        self._need(offset + np.dtype(dtype).itemsize * int(count))
        return np.frombuffer(self.data, dtype, int(count), offset)

    def _get_str(self, offset: int) -> tuple[NDArray[np.uint64], NDArray[np.uint8]]:
        length, name = super()._get_str(offset)
        if not 0 < len(name) <= _MAX_NAME:
            raise TmacError(f"its header is damaged: it has a name of {len(name)} bytes")
        return length, name

    def _get_field_parts(
        self, orig_offs: int, raw_type: int
    ) -> tuple[int, list[NDArray[Any]], list[int], list[GGUFValueType]]:
        kind = GGUFValueType(raw_type)
        if kind in self.gguf_scalar_to_np:
            return super()._get_field_parts(orig_offs, raw_type)
        end = self._skip(orig_offs, kind, 1)
        self._need(end)
        return end - orig_offs, [], [], [kind]

    def _skip(self, offset: int, kind: GGUFValueType, count: int) -> int:
        if kind in self.gguf_scalar_to_np:
            return offset + count * np.dtype(self.gguf_scalar_to_np[kind]).itemsize
        if count > _MAX_ITEMS:
            raise TmacError(f"its header is damaged: it has an array of {count} items")
        data, is_string = self.data.data, kind == GGUFValueType.STRING
        for _ in range(count):
            if offset + 12 > len(data):
                self._need(offset + (8 if is_string else 12))
            if is_string:
                offset += 8 + struct.unpack_from("<Q", data, offset)[0]
            else:
                inner, length = struct.unpack_from("<IQ", data, offset)
                offset = self._skip(offset + 12, GGUFValueType(inner), length)
        return offset

    def _build_tensors(self, start_offs: int, fields: list[ReaderField]) -> None:
        self.table = fields

    def number(self, key: str, default: int) -> int:
        field = self.get_field(key)
        value = field.contents() if field and field.data else default
        return value if isinstance(value, int) else default

    def settings(self) -> dict[str, list[int]]:
        """Each is a number, or an array with one for each layer. Their keys start with the architecture's name."""
        found = {}
        for key, field in self.fields.items():
            offset = field.offset + sum(part.nbytes for part in field.parts)
            if field.types == [GGUFValueType.ARRAY] and self._get(offset, np.uint32)[0] in _WHOLE:
                values = self._get(offset + 12, np.int32, min(int(self._get(offset + 4, np.uint64)[0]), _MAX_LAYERS))
            else:
                values = np.array([field.contents()] if field.data and field.types[0] in _WHOLE else [])
            if values.size:
                found[key.partition(".")[2]] = values.tolist()
        return found

    def names(self, key: str) -> list[str]:
        """An array of strings, whose sizes were checked as it was stepped over."""
        field = self.get_field(key)
        if field is None:
            return []
        offset = field.offset + sum(part.nbytes for part in field.parts)
        if field.types != [GGUFValueType.ARRAY] or self._get(offset, np.uint32)[0] != GGUFValueType.STRING:
            raise TmacError(f"its {key} is not an array of strings")
        count, offset, names = int(self._get(offset + 4, np.uint64)[0]), offset + 12, []
        for _ in range(count):
            length, name = self._get_str(offset)
            names.append(bytes(name).decode(errors="replace"))
            offset += length.nbytes + name.nbytes
        return names


@dataclass(frozen=True)
class GgufFile:
    """A quantised tensor reads as its flat bytes."""

    tensors: list[Tensor]
    part: int  # from 0
    parts: int
    rotated: set[str]  # the tensors, in any part, whose inputs llama.cpp rotates
    settings: dict[str, list[int]]  # the architecture's whole numbers, such as `attention.head_count`


def open_gguf(file: Path) -> GgufFile:
    with blame(file):
        with file.open("rb") as stream:
            if stream.read(4) != b"GGUF":
                raise TmacError("this is not a GGUF file, and its name ends in neither .safetensors nor .onnx")
        try:
            header = _Header(file)
        except TmacError:
            raise
        except (ValueError, KeyError, RecursionError) as error:
            raise TmacError(f"its header is damaged: {error}") from None
        rotated = {name for key in _ROTATED_KEYS for name in header.names(key)}
    sizes = _SIZES | {_Q2_0.id: _SIZES[_PQ2_0.id]} if _is_early_bonsai(header) else _SIZES
    placed = []
    for field in header.table:
        with blame(file, field.name):
            placed.append(_place(file, header, field, sizes))
    for (start, tensor), (following, other) in pairwise(sorted(placed, key=lambda it: (it[0], it[1].nbytes))):
        if start + tensor.nbytes > following:
            raise TmacError(
                f"{file}: tensor {tensor.name!r}: as {tensor.dtype} {tensor.shape} it overlaps {other.name!r}"
            )
    part, parts = header.number(Keys.Split.LLM_KV_SPLIT_NO, 0), header.number(Keys.Split.LLM_KV_SPLIT_COUNT, 1)
    parts = max(parts, 1)  # merging parts leaves a count of 0
    return GgufFile([tensor for _, tensor in placed], part, parts, rotated, header.settings())


def _is_early_bonsai(header: _Header) -> bool:
    """Ternary Bonsai's first files give PQ2_0 the id that Q2_0 now has. Only the room that tensors take tells."""
    starts = sorted(int(field.parts[-1][0]) for field in header.table)
    ends = dict(pairwise([*starts, len(header.data) - int(header.data_offset)]))
    too_small_for_q2_0 = False
    for *_, axes, type_id, offset in (field.parts for field in header.table):
        if type_id[0] == _Q2_0.id:
            count, room = math.prod(axes.tolist()), ends[int(offset[0])] - int(offset[0])
            if not 0 <= room - count // _PQ2_0.inputs * _PQ2_0.bytes < int(header.alignment):
                return False
            too_small_for_q2_0 |= room < count // _Q2_0.inputs * _Q2_0.bytes
    return too_small_for_q2_0


def _place(file: Path, header: _Header, field: ReaderField, sizes: _Sizes) -> tuple[int, Tensor]:
    *_, axes, type_id, offset = field.parts
    if len(axes) > 4:
        raise TmacError(f"it claims {len(axes)} axes, and GGUF allows 4")
    if int(type_id[0]) not in sizes:
        raise TmacError(f"its type, {type_id[0]}, is unknown")
    dtype, block_inputs, block_bytes = sizes[int(type_id[0])]
    shape = tuple(axes.tolist()[::-1])
    count = math.prod(shape)
    if (count if dtype == "I2_S" or not shape else shape[-1]) % block_inputs:  # I2_S blocks run on across rows
        raise TmacError(f"its shape, {shape}, is not made of {dtype}'s blocks of {block_inputs}")
    nbytes = count // block_inputs * block_bytes + (_I2_S_TAIL if dtype == "I2_S" and count else 0)
    start = int(header.data_offset) + int(offset[0])
    if start + nbytes > len(header.data):
        raise TmacError(
            f"as {dtype} {shape} it ends at byte {start + nbytes}, but the file has {len(header.data)}: "
            "the file is truncated or damaged"
        )
    if int(offset[0]) % int(header.alignment):
        raise TmacError(f"its offset, {offset[0]}, is no multiple of the file's alignment, {header.alignment}")
    data = np.asarray(header.data[start : start + nbytes])
    if dtype in REALS and count:
        data = data.view(NUMPY_TYPES[dtype]).reshape(shape)
    return start, Tensor(field.name, file, dtype, shape, nbytes, data.__getitem__)
