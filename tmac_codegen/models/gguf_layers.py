"""The layers of a GGUF model, which may be split over several files."""

import logging
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial

import numpy as np
from numpy.typing import NDArray

from ..runtime import Format, QuantizedWeights, TmacError
from . import dense, ggml_blocks
from .bit_fields import unpack_runs
from .bitnet import TERNARY, ternary
from .folders import Folder, parts
from .ggml_types import TYPES
from .gguf_header import GgufFile, open_gguf
from .model import Entry, Layer, LayerInfo, rotated
from .tensors import REALS, Index, Tensor, blame, take_bias
from .true_formats import narrowed, true_format

_I2_S_BLOCK_BYTES = {"x86": 32, "arm": 16}  # by the build of bitnet.cpp that wrote the file

_ReadRows = Callable[[Tensor, int, int], QuantizedWeights]


def read(folder: Folder, name: str, format: str | Format | None, i2_s_order: str | None) -> Iterator[Entry]:
    tensors: dict[str, Tensor] = {}
    rotated_names: set[str] = set()
    for part in _open_parts(folder, name):
        rotated_names |= part.rotated
        for tensor in part.tensors:
            if tensors.setdefault(tensor.name, tensor) is not tensor:
                raise TmacError(f"{tensor.file}: tensor {tensor.name!r}: it is listed twice")
    if i2_s_order and i2_s_order not in _I2_S_BLOCK_BYTES:
        raise TmacError(f"the order of I2_S is x86 or arm, not {i2_s_order!r}")
    if not i2_s_order and any(tensor.dtype == "I2_S" for tensor in tensors.values()):
        logging.getLogger(__name__).warning(
            "%s: I2_S doesn't record its order, so that of bitnet.cpp's x86 builds is assumed. "
            "Set TMAC_I2_S_ORDER to x86 to confirm it, or to arm if an ARM build quantised the model.",
            folder.file(name),
        )
    for entry in _matrices(tensors, format, partial(_i2_s_rows, _I2_S_BLOCK_BYTES[i2_s_order or "x86"])):
        is_rotated = entry[0] in rotated_names or entry[0].rpartition(".")[0] in rotated_names  # or an expert of one
        yield rotated(entry) if is_rotated else entry


def _open_parts(folder: Folder, name: str) -> Iterator[GgufFile]:
    names = parts(name)
    for number, file in enumerate(map(folder.file, names)):
        opened = open_gguf(file)
        if (opened.part, opened.parts) != (number, len(names)):
            raise TmacError(
                f"{file}: its header says part {opened.part + 1} of {opened.parts}, but its name says {number + 1} of "
                f"{len(names)}: the parts of a split model are named like model-00001-of-00003.gguf"
            )
        yield opened


def _matrices(tensors: dict[str, Tensor], format: str | Format | None, i2_s_rows: _ReadRows) -> Iterator[Entry]:
    has_head = "output.weight" in tensors
    for tensor in [tensor for tensor in tensors.values() if len(tensor.shape) > 1 and tensor.nbytes]:
        entries: list[Entry] = []
        with blame(tensor.file, tensor.name):
            factors = _factors(tensors, tensor)
            if tensor.dtype in TYPES:
                entries += _layers(tensors, tensor, TYPES[tensor.dtype].format, _block_rows, factors)
            elif tensor.dtype == "I2_S":
                entries += _layers(tensors, tensor, TERNARY, i2_s_rows, factors)
            elif tensor.dtype in REALS and factors is not None:
                tensors[tensor.name] = replace(tensor, load=partial(_scaled_floats, tensor, factors))
        yield from entries
    yield from dense.read(tensors, format, may_tie_head=not has_head)


def _factors(tensors: dict[str, Tensor], weight: Tensor) -> NDArray[np.float32] | None:
    """llama.cpp multiplies a product by NAME.scale, which has a number for each expert, before it adds the bias.

    A NAME.scale of any other size is no part of the layer. In Gemma 4's router, it belongs to the norm.
    """
    scale = tensors.get(weight.name.removesuffix(".weight") + ".scale") if weight.name.endswith(".weight") else None
    if scale is None or math.prod(scale.shape) != math.prod(weight.shape[:-2]):
        return None
    factors = tensors.pop(scale.name).expect(*REALS).floats().ravel()
    if not np.isfinite(factors).all():
        raise TmacError(f"there is a NaN or an infinity in {scale.name!r}")
    return None if (factors == 1).all() else factors


def _scaled_floats(tensor: Tensor, factors: NDArray[np.float32], index: Index) -> NDArray[np.float32]:
    spread = np.broadcast_to(factors.reshape(*tensor.shape[:-2], 1, 1), tensor.shape)
    with np.errstate(over="ignore", invalid="ignore"):  # `quantize` reports these
        return tensor.floats(*index) * spread[index]


def _layers(
    tensors: dict[str, Tensor], tensor: Tensor, format: Format, rows: _ReadRows, factors: NDArray[np.float32] | None
) -> Iterator[Entry]:
    del tensors[tensor.name]
    *experts, outputs, inputs = tensor.shape
    count = math.prod(experts)

    def decode(first: int, start: int, stop: int) -> QuantizedWeights:
        return rows(tensor, first + start, first + stop)

    @cache
    def truly() -> Format | None:
        """One for a whole stack of experts, as the plug-in packs it."""
        return true_format(tensor.dtype, tensor.read().reshape(count * outputs, -1)) if tensor.dtype in TYPES else None

    info = LayerInfo(format, outputs, inputs, tensor.nbytes // count)
    bias = take_bias(tensors, tensor.name, (*experts, outputs))
    for expert in range(count):
        name = f"{tensor.name}.{expert}" if experts else tensor.name
        layer = Layer(info, tensor.file, partial(decode, expert * outputs), bias(expert))
        layer = replace(layer, narrowed=partial(_narrowed, layer, truly))
        yield name, layer if factors is None else _scaled(layer, factors[expert])


def _narrowed(layer: Layer, truly: Callable[[], Format | None]) -> Layer:
    if not (format := truly()):
        return layer

    def decode(start: int, stop: int) -> QuantizedWeights:
        return narrowed(layer.decode(start, stop), format)

    return replace(layer, info=replace(layer.info, format=format), decode=decode)


def _scaled(layer: Layer, factor: np.float32) -> Layer:
    """Unless the format has factors of its own, the scales and offsets take it, and become float32 to hold it."""
    format = layer.info.format if layer.info.format.factors else replace(layer.info.format, real="float32")

    def decode(start: int, stop: int) -> QuantizedWeights:
        weights = layer.decode(start, stop)
        with np.errstate(over="ignore"):
            if weights.factors is None:
                largest = weights.scales = weights.scales * factor
            else:
                weights.factors = weights.factors * factor
                largest = weights.factors * np.float32(512)
            weights.offsets = None if weights.offsets is None else weights.offsets * factor
        if not all(np.isfinite(reals).all() for reals in (largest, weights.offsets) if reals is not None):
            raise TmacError(f"its scales overflow when they are multiplied by its factor, {factor:g}")
        weights.format = format
        return weights

    narrow = layer.narrowed
    return replace(
        layer,
        info=replace(layer.info, format=format),
        decode=decode,
        stored=layer,
        narrowed=(lambda: _scaled(narrow(), factor)) if narrow else None,
    )


def _block_rows(tensor: Tensor, start: int, stop: int) -> QuantizedWeights:
    return ggml_blocks.decode(tensor.dtype, tensor.read().reshape(math.prod(tensor.shape[:-1]), -1)[start:stop])


def _i2_s_rows(block_bytes: int, tensor: Tensor, start: int, stop: int) -> QuantizedWeights:
    """The flattened tensor is cut into blocks, whose bytes hold a quarter in each field, the highest field first.

    One scale follows all the blocks.
    """
    raw, inputs, block_inputs = tensor.read(), tensor.shape[-1], 4 * block_bytes
    first, skipped = divmod(start * inputs, block_inputs)
    blocks = raw[first * block_bytes : -(-stop * inputs // block_inputs) * block_bytes]
    codes = unpack_runs(blocks, 2, block_bytes).reshape(-1, 4, block_bytes)[:, ::-1].reshape(-1)
    scale = raw[math.prod(tensor.shape) // 4 :][:4].view("<f4").item()
    return ternary(codes[skipped : skipped + (stop - start) * inputs].reshape(-1, inputs), scale)
