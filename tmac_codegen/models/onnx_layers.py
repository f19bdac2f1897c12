"""ONNX Runtime's MatMulNBits operator.

B            (outputs, groups, bytes)  a bit stream of codes, with the last group padded
scales       (outputs, groups)
zero_points  absent; or (outputs, bytes), a bit stream; or (outputs, groups) reals
g_idx, bias  optional

Writers flatten these as they please, so only their sizes are checked.
"""

import math
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..runtime import Format, TmacError
from .affine import decoder, input_order
from .bit_fields import Bytes, stream_words, unpack_stream
from .folders import Folder
from .model import Entry, Layer, LayerInfo, Uncovered
from .tensors import REALS, Index, Tensor, blame

_DTYPES = {"FLOAT": "F32", "FLOAT16": "F16", "BFLOAT16": "BF16", "UINT8": "U8", "INT32": "I32"}
_PACKED_BITS = {"UINT4": 4, "INT4": 4, "FLOAT4E2M1": 4, "UINT2": 2, "INT2": 2}


def read(folder: Folder, name: str) -> Iterator[Entry]:
    file = folder.file(name)
    graphs = list(_graphs(_load(file).graph))
    nodes = [node for graph in graphs for node in graph.node]
    stored = {proto.name: proto for graph in graphs for proto in graph.initializer}
    for node in nodes:
        if node.op_type == "Constant":
            stored.update(
                zip(node.output, (value.t for value in node.attribute if value.name == "value"), strict=False)
            )

    @cache
    def external(location: str) -> Bytes:
        path = folder.file(location)
        return np.asarray(np.memmap(path, np.uint8, "r")) if path.stat().st_size else np.empty(0, np.uint8)

    tensors = {}
    for key, proto in stored.items():
        with blame(file, key):
            tensors[key] = _tensor(file, key, proto, external)

    seen: set[tuple[str, ...]] = set()
    used: set[str] = set()
    for node in nodes:
        operands = (*node.input[1:6], "", "", "", "", "")[:5]
        if node.op_type != "MatMulNBits" or operands in seen:  # both branches of an If use the same weights
            continue
        seen.add(operands)
        # A node that shares another's codes, but not its bias, is named after its result.
        key = "".join(node.output[:1]) if operands[0] in used else operands[0]
        with blame(file, key):
            entry = _layer(node, [tensors.get(operand) for operand in operands], operands)
        used.update(operands)
        yield key, entry
    for key, tensor in tensors.items():
        if key not in used and sum(size > 1 for size in tensor.shape) > 1:
            yield key, Uncovered(f"{tensor.dtype}, and no operand of MatMulNBits", tensor.nbytes)


def _load(file: Path) -> Any:
    try:
        import onnx
        from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]
    except ImportError:
        raise TmacError(f"{file}: reading ONNX needs the onnx package: pip install onnx") from None
    with blame(file):
        try:
            model = onnx.load(file, format="protobuf", load_external_data=False)
        except (DecodeError, UnicodeDecodeError) as error:
            raise TmacError(f"this ONNX file is truncated or damaged ({error})") from None
        if not model.graph.node:
            raise TmacError("this ONNX file is truncated or damaged: it has no graph")
    return model


def _graphs(graph: Any) -> Iterator[Any]:
    yield graph
    for node in graph.node:
        for value in node.attribute:
            if value.HasField("g"):
                yield from _graphs(value.g)


def _tensor(file: Path, name: str, proto: Any, external: Callable[[str], Bytes]) -> Tensor:
    from onnx import TensorProto, helper, numpy_helper

    if not isinstance(name, str):  # protobuf hands over bytes when they aren't UTF-8
        raise TmacError("its name is not UTF-8")
    if proto.data_type not in helper.get_all_tensor_dtypes():
        raise TmacError(f"its type, {proto.data_type}, is unknown")
    kind, dtype = TensorProto.DataType.Name(proto.data_type), helper.tensor_dtype_to_np_dtype(proto.data_type)
    shape = tuple(proto.dims)
    nbytes = stream_words(math.prod(shape), _PACKED_BITS.get(kind, 8 * dtype.itemsize), 8)
    if min(shape, default=0) < 0:
        raise TmacError(f"its shape, {shape}, is negative")

    def load(index: Index) -> NDArray[Any]:
        """Flat. External data is opened, and so downloaded, only if a layer needs it."""
        try:
            if proto.data_location != TensorProto.EXTERNAL:
                values: NDArray[Any] = numpy_helper.to_array(proto).reshape(-1)
                return values[index]
            where = {entry.key: entry.value for entry in proto.external_data}
            location, start = str(where["location"]), int(where.get("offset", 0))
        except (ValueError, KeyError, TypeError) as error:
            raise TmacError(f"the data of {name!r} doesn't match its shape, {shape}: {error}") from None
        data = external(location)
        if not 0 <= start <= len(data) - nbytes:
            raise TmacError(f"{name!r} ends at byte {start + nbytes} of {location}, which is truncated at {len(data)}")
        return np.frombuffer(data, dtype, math.prod(shape), start)[index]

    return Tensor(name, file, _DTYPES.get(kind, kind), shape, nbytes, load)


def _sized(tensor: Tensor, count: int, *dtypes: str) -> Tensor:
    if math.prod(tensor.expect(*dtypes).shape) != count:
        raise TmacError(f"{tensor.name!r} has shape {tensor.shape}, but the node's attributes need {count} values")
    tensor.read(slice(0, 1))  # finds missing data now
    return tensor


def _layer(node: Any, tensors: list[Tensor | None], operands: tuple[str, ...]) -> Layer | Uncovered:
    packed, scales, points, g_idx, bias = tensors
    attributes = {value.name: value.i for value in node.attribute}
    nbytes = sum(tensor.nbytes for tensor in tensors[:4] if tensor)
    if not packed or not scales or any(name and not tensor for name, tensor in zip(operands, tensors, strict=True)):
        return Uncovered("MatMulNBits with an operand that is computed, not stored", nbytes)
    if attributes.get("weight_prepacked") or not packed.nbytes:
        return Uncovered("MatMulNBits weights that are omitted, or packed for a GPU", nbytes)
    outputs, inputs, group = (attributes.get(key, 0) for key in ("N", "K", "block_size"))
    if min(outputs, inputs, group) < 1 or group % 8:
        raise TmacError(f"its node has N = {outputs}, K = {inputs} and block_size = {group}, which can't be")
    format = Format(attributes.get("bits", 4), group)
    bits, groups = format.bits, format.groups(inputs)
    row_bytes, zero_bytes = groups * group * bits // 8, stream_words(groups, bits, 8)
    _sized(packed, outputs * row_bytes, "U8")
    _sized(scales, outputs * groups, *REALS)
    if points:
        _sized(points, outputs * (zero_bytes if points.dtype == "U8" else groups), "U8", scales.dtype)
    if bias:
        _sized(bias, outputs, *REALS)
    order = input_order(_sized(g_idx, inputs, "I32").read(), format) if g_idx else None

    def reals(tensor: Tensor, start: int, stop: int) -> NDArray[Any]:
        return tensor.floats(slice(start * groups, stop * groups)).reshape(-1, groups)

    def fields(tensor: Tensor, width: int, count: int, start: int, stop: int) -> NDArray[Any]:
        return unpack_stream(tensor.read(slice(start * width, stop * width)).reshape(-1, width), bits, count)

    def zeros(start: int, stop: int) -> NDArray[Any]:
        if points is None:
            return np.array(1 << (bits - 1))
        return fields(points, zero_bytes, groups, start, stop) if points.dtype == "U8" else reals(points, start, stop)

    codes = partial(fields, packed, row_bytes, inputs)
    format, decode = decoder(format, scales.dtype, outputs, codes, partial(reals, scales), zeros, order)
    return Layer(LayerInfo(format, outputs, inputs, nbytes), packed.file, decode, bias.floats if bias else None)
