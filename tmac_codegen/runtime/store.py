"""Packed weights on disk: a safetensors file whose tensors can be mapped into memory and used in place.

Layer N has the tensors `N/packed` and perhaps `N/bias` and `N/order`, each padded to 64 bytes. The metadata's
"tmac" entry is JSON: the format version, the layouts, and each layer's shape, layout and checksum.
It is read and written here, not by the safetensors package, which would copy and can't stream.
library/c/file.c reads it too, and takes the keys only in the order and spelling that they have here.
"""

import io
import json
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from .abi import ALIGNMENT, HEADER_BYTES
from .errors import TmacError
from .files import PathLike, replacing
from .layout import Layout
from .manifest import seal
from .packed import Packed

VERSION = 4  # the latest. A file has the least that its layouts need.
LONGEST_INDEX = 100_000_000  # safetensors' own limit
_LEAST_FOR_A_LAYER = 140  # bytes of the index, besides its name, which is there twice
_TYPES = {"packed": ("U8", "u1"), "bias": ("F32", "<f4"), "order": ("I32", "<i4")}


class Writer:
    def __init__(self, file: BinaryIO) -> None:
        self._file, self._start = file, file.tell()
        self.tensors: dict[str, Any] = {}
        self.layers: dict[str, Any] = {}
        self.layouts: dict[str, Any] = {}
        self.version = 1

    def add(self, name: str, packed: Packed, data: Iterable[NDArray[np.uint8]] | None = None) -> None:
        """`data` stands in for `packed.data`, in as many chunks as the caller likes."""
        layout, bias, order = packed.layout, packed.bias, packed.order
        crc = 0
        parts: dict[str, Iterable[Any]] = {"packed": data or [packed.data]}
        parts |= {part: [values] for part, values in (("bias", bias), ("order", order)) if values is not None}
        for part, chunks in parts.items():
            start = self._file.tell() - self._start
            for chunk in chunks:
                self._file.write(chunk)
                crc = zlib.crc32(chunk, crc)
            self._file.write(bytes(-self._file.tell() % ALIGNMENT))
            end, (label, dtype) = self._file.tell() - self._start, _TYPES[part]
            count = (end - start) // np.dtype(dtype).itemsize
            self.tensors[f"{name}/{part}"] = {"dtype": label, "shape": [count], "data_offsets": [start, end]}
        key = f"{layout.id:016x}"
        if key not in self.layouts:
            self.layouts[key] = layout.to_json()
            self.version = max(self.version, layout.version)
        self.layers[name] = {"outputs": packed.outputs, "inputs": packed.inputs, "layout": key, "crc32": crc}


@contextmanager
def writing(path: PathLike, names: Sequence[str], layouts: Iterable[Layout]) -> Iterator[Writer]:
    with replacing(path) as file, _writing_to(file, names, layouts) as writer:
        yield writer


def encode(layers: Mapping[str, Packed]) -> bytes:
    """A whole file, in memory."""
    file = io.BytesIO()
    with _writing_to(file, list(layers), {packed.layout for packed in layers.values()}) as writer:
        for name, packed in layers.items():
            writer.add(name, packed)
    return file.getvalue()


@contextmanager
def _writing_to(file: BinaryIO, names: Sequence[str], layouts: Iterable[Layout]) -> Iterator[Writer]:
    """The index comes first in the file but is known last, so room is left for these names and layouts."""
    lengths = [len(json.dumps(name)) for name in names]
    room = 512 + sum(2 * len(json.dumps(layout.to_json())) for layout in layouts)
    room += sum(512 + 5 * length for length in lengths)
    room = min(room, LONGEST_INDEX - ALIGNMENT)
    room += -(room + 8) % ALIGNMENT
    too_many = TmacError(
        f"the index of {len(names):,} layers would pass safetensors' limit of {LONGEST_INDEX:,} bytes: "
        "pack fewer layers into one file"
    )
    if sum(_LEAST_FOR_A_LAYER + 2 * length for length in lengths) > room:
        raise too_many
    file.seek(8 + room)
    writer = Writer(file)
    yield writer
    ours = seal({"format_version": writer.version, "layouts": writer.layouts, "layers": writer.layers})
    index = json.dumps({"__metadata__": {"tmac": json.dumps(ours)}, **writer.tensors}).encode()
    if len(index) > room:
        raise too_many
    file.seek(0)
    file.write(room.to_bytes(8, "little") + index.ljust(room))


def is_ours(path: Path) -> bool:
    """Whether `writing` began this file, whatever has become of the rest."""
    opening = b'{"__metadata__": {"tmac": '
    with path.open("rb") as file:
        return file.read(8 + len(opening))[8:] == opening


class Stored(Mapping[str, Packed]):
    """A mapped file. Each layer's checksum is verified as it is taken."""

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path)
        if not self.path.is_file():
            raise TmacError(f"{self.path} is not a file of packed weights: there is no such file")
        with self._reading():
            file = np.asarray(np.memmap(self.path, np.uint8, "r"))
            room = int(file[:8].view("<u8")[0])
            if room > min(len(file) - 8, LONGEST_INDEX):
                raise ValueError("its index is cut short")
            self._tensors, self._data = json.loads(file[8 : 8 + room].tobytes()), file[8 + room :]
            self._index = json.loads(self._tensors.pop("__metadata__")["tmac"])
            if (version := self._index["format_version"]) > VERSION:
                raise TmacError(
                    f"{self.path} has format version {version}, and this release reads {VERSION}: upgrade tmac-codegen"
                )
            if seal(self._index) != self._index:
                raise ValueError("its index was edited")
            if max((tensor["data_offsets"][1] for tensor in self._tensors.values()), default=0) != len(self._data):
                raise ValueError("its length is not what its index says")
            self._layouts = {key: Layout.from_json(each) for key, each in self._index["layouts"].items()}

    def __getitem__(self, name: str) -> Packed:
        layer = self._index["layers"][name]
        with self._reading():
            layout = self._layouts[layer["layout"]]
            outputs, inputs = layer["outputs"], layer["inputs"]
            packed = HEADER_BYTES + -(-outputs // layout.rows) * layout.block_bytes(inputs)
            arrays, crc = {}, 0
            for part, count in (("packed", packed), ("bias", outputs), ("order", inputs)):
                if tensor := self._tensors.get(f"{name}/{part}"):
                    arrays[part] = np.frombuffer(self._data, _TYPES[part][1], count, tensor["data_offsets"][0])
                    crc = zlib.crc32(arrays[part].data, crc)
            if crc != layer["crc32"]:
                raise ValueError(f"the checksum of {name!r} is wrong")
            return Packed(layout, outputs, inputs, arrays["packed"], arrays.get("bias"), arrays.get("order"))

    def __contains__(self, name: object) -> bool:
        return name in self._index["layers"]

    def __iter__(self) -> Iterator[str]:
        yield from self._index["layers"]

    def __len__(self) -> int:
        return len(self._index["layers"])

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except TmacError:
            raise
        except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise TmacError(f"{self.path} is damaged, or holds no packed weights ({cause}): pack them again") from None
