"""compressed-tensors' weights. Integer codes and zero points are signed, and packing adds half their range.

weight_packed      (outputs, words), with weight_shape; or weight, (outputs, inputs) int8
weight_scale       (outputs, groups), or one for the tensor
weight_zero_point  (words, groups), packed along the outputs; or int8, shaped like the scales
weight_g_idx       (inputs,)

In NVFP4 and MXFP4, weight_packed has two codes in each byte, the scales are bytes too, and NVFP4's are divided by
weight_global_scale.
"""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..runtime import QuantizedWeights, TmacError, reals
from .affine import decoder, input_order, outline
from .bit_fields import Bytes, stream_words, unpack_stream
from .checkpoint import Checkpoint, Module
from .compressed_targets import Targets, class_of
from .ggml_types import TYPES
from .model import Entry, Layer
from .settings import setting, strings
from .tensors import REALS, Tensor, blame

_PARTS = (
    "weight",
    "weight_packed",
    "weight_shape",
    "weight_scale",
    "weight_zero_point",
    "weight_g_idx",
    "weight_global_scale",
)
_FP4_TYPES = {16: "NVFP4", 32: "MXFP4"}  # by group
# The ranges to which that library rounds activations and attention's cache. Here activations are rounded afresh.
_ACTIVATION_RANGE = re.compile(r"\.(input|output|q|k|v)_(scale|global_scale|zero_point)$")

Scheme = dict[str, Any]  # a config group's settings for weights


def read(checkpoint: Checkpoint) -> Iterator[Entry]:
    with blame(checkpoint.config_file):
        named = setting(checkpoint.quantization, "config_groups", dict, {})
        groups = [group for name in named if (group := setting(named, name, dict)).get("weights")]
        schemes = {target: setting(group, "weights", dict) for group in groups for target in strings(group, "targets")}
    targets, distinct = Targets(schemes), list({repr(scheme): scheme for scheme in schemes.values()}.values())
    for name in list(filter(_ACTIVATION_RANGE.search, checkpoint.tensors)):
        del checkpoint.tensors[name]

    def read_layer(module: Module) -> list[Entry]:
        if target := targets.naming(module.name):
            return _layer(schemes[target], module)
        return _layer(_fitting_scheme(module, distinct, schemes.get(class_of(module.name))), module)

    return checkpoint.each_module("weight_scale", read_layer)


def _fitting_scheme(module: Module, schemes: list[Scheme], of_its_class: Scheme | None) -> Scheme:
    """The scheme of a module that no target names, found from its tensors' types and shapes.

    A target may still mean it: targets use the loaded model's names, and transformers renames modules as it saves.
    """
    if len(schemes) == 1:
        return schemes[0]
    readable, unreadable = {}, []
    for scheme in schemes:
        own = {name: module.tensors[name] for part in _PARTS if (name := f"{module.name}.{part}") in module.tensors}
        with suppress(TmacError):
            ((_, entry),) = _layer(scheme, replace(module, tensors=own, taken=[]))
            if not isinstance(entry, Layer):
                unreadable.append(scheme)
            elif scheme == of_its_class:
                return scheme
            else:
                readable[entry.info.format] = scheme
    fitting = list(readable.values()) or unreadable[:1]
    if len(fitting) != 1:
        raise TmacError(f"no target in the config names it, and its tensors fit {len(fitting)} of the config_groups")
    return fitting[0]


def _is_padded(words: int, inputs: int, bits: int) -> bool:
    """Whether no field straddles two words, as in that library's older versions. Only a row's length tells."""
    per_word = 32 // bits
    if 32 % bits == 0 or words != -(-inputs // per_word):
        return False
    if words == stream_words(inputs, bits) and inputs > per_word:
        raise TmacError(
            f"{inputs} inputs of {bits} bits fill {words} words in both packings, so they can't be told apart"
        )
    return True


def _unpack(words: NDArray[Any], bits: int, count: int, padded: bool) -> Bytes:
    if not padded:
        return unpack_stream(words, bits, count)
    return unpack_stream(words.reshape(-1, 1), bits, 32 // bits).reshape(len(words), -1)[:, :count]


def _fp4_layer(module: Module, type_name: str) -> Entry:
    kind = TYPES[type_name]
    format, stored = kind.format, module.take("weight_packed").expect("U8", axes=2)
    outputs, inputs = stored.shape[0], 2 * stored.shape[1]
    scales = module.take("weight_scale").expect(
        "F8_E4M3" if format.factors else "U8", shape=(outputs, format.groups(inputs))
    )
    factor = kind.factor
    if format.factors:
        divisors = module.take("weight_global_scale").expect(*REALS).floats().ravel()
        if len(divisors) != 1 or not 2.0**-100 < divisors[0] < np.inf:
            raise TmacError(f"its weight_global_scale must be one positive number, not {divisors}")
        factor /= float(divisors[0])

    def decode(start: int, stop: int) -> QuantizedWeights:
        rows = slice(start, stop)
        return QuantizedWeights(
            unpack_stream(stored.read(rows), 4, inputs),
            scales.floats(rows) if format.factors else reals.from_bits(scales.read(rows), format.real),
            format.bits,
            format.group,
            codebook=kind.codebook,
            factors=np.full(stop - start, factor) if format.factors else None,
        )

    return module.layer(format, outputs, inputs, decode)


def _layer(scheme: Scheme, module: Module) -> list[Entry]:
    strategy = setting(scheme, "strategy", str, "group" if scheme.get("group_size") else "tensor")
    number = setting(scheme, "type", str, "int")
    is_fp4 = number == "float" and scheme.get("num_bits") == 4 and setting(scheme, "symmetric", bool, True)
    if is_fp4 and module.has("weight_packed") and (name := _FP4_TYPES.get(setting(scheme, "group_size", int, 0))):
        return [_fp4_layer(module, name)]
    if number != "int" or strategy not in ("group", "channel", "tensor"):
        return [module.uncovered(f"compressed-tensors' {number} weights scaled by {strategy} are not read", *_PARTS)]
    format = outline(
        setting(scheme, "num_bits", int), setting(scheme, "group_size", int) if strategy == "group" else -1
    )
    bits, half = format.bits, 1 << (format.bits - 1)

    packed, padded = module.has("weight_packed"), False
    stored = module.take("weight_packed" if packed else "weight")
    if len(stored.shape) != 2 or (not packed and stored.dtype in REALS):
        return [module.uncovered("compressed-tensors weights that are not a compressed matrix", *_PARTS)]
    outputs, inputs = stored.expect("I32" if packed else "I8").shape

    def words(count: int) -> int:
        return -(-count // (32 // bits)) if padded else stream_words(count, bits)

    if packed:
        outputs, inputs = map(int, module.take("weight_shape").expect("I64", "I32", shape=(2,)).read())
        padded = _is_padded(stored.shape[1], inputs, bits)
        stored.expect("I32", shape=(outputs, words(inputs)))
    groups = format.groups(inputs)

    def per_group(tensor: Tensor, *dtypes: str) -> Tensor:
        whole = strategy == "tensor" and math.prod(tensor.shape) == 1
        return tensor.expect(*dtypes, shape=None if whole else (outputs, groups))

    def rows(tensor: Tensor, start: int, stop: int) -> NDArray[np.float32]:
        index = [slice(start, stop)] if tensor.shape == (outputs, groups) else []
        return np.broadcast_to(tensor.floats(*index).reshape(-1, groups), (stop - start, groups))

    scales = per_group(module.take("weight_scale"), *REALS)
    points = None
    if not setting(scheme, "symmetric", bool, True) or module.has("weight_zero_point"):
        points = module.take("weight_zero_point")
        if packed and points.dtype == "I32":
            points.expect("I32", shape=(words(outputs), groups))
        else:
            per_group(points, "I8")

    def zeros(start: int, stop: int) -> NDArray[Any]:
        if points is None:
            return np.array(half)
        if points.dtype == "I8":
            return rows(points, start, stop) + half
        first = start - start % (32 // bits) if padded else start
        span = points.read(slice(words(first), words(stop)))
        return _unpack(span.T, bits, stop - first, padded).T[start - first :]

    order = None
    if module.has("weight_g_idx"):
        g_idx = module.take("weight_g_idx").expect("I32", "I64", shape=(inputs,)).read()
        order = None if (g_idx == -1).all() else input_order(g_idx, format)  # -1 was never filled in

    def codes(start: int, stop: int) -> Bytes:
        raw = stored.read(slice(start, stop))
        return _unpack(raw, bits, inputs, padded) if packed else raw.view(np.uint8) + np.uint8(half)

    format, decode = decoder(format, scales.dtype, outputs, codes, partial(rows, scales), zeros, order)
    return [module.layer(format, outputs, inputs, decode)]
