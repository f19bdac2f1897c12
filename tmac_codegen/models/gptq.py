"""GPTQ, as AutoGPTQ, GPTQModel and auto-round write it.

qweight  (words, outputs)   each column is a bit stream of one output's codes
qzeros   (groups, words)    each row is a bit stream of one group's zero points
scales   (groups, outputs)
g_idx    (inputs,)          each input's group
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ..runtime import QuantizedWeights, TmacError
from .affine import classify_zeros, input_order, outline
from .bit_fields import Bytes, stream_words, unpack_stream
from .checkpoint import Checkpoint, Module
from .model import Entry
from .settings import matches, setting
from .tensors import REALS, blame


def read(checkpoint: Checkpoint) -> Iterator[Entry]:
    with blame(checkpoint.config_file):
        version = _version(checkpoint.quantization)
    return checkpoint.each_module("qweight", partial(_layer, checkpoint.quantization, version))


def layer_settings(config: dict[str, Any], module: str) -> dict[str, Any]:
    """The config with one layer's exceptions applied: auto-round's `extra_config`, or GPTQModel's `dynamic`."""
    extra, dynamic = setting(config, "extra_config", dict, {}), setting(config, "dynamic", dict, {})
    if module in extra:
        return config | setting(extra, module, dict)
    for pattern in extra:
        if "*" in pattern and matches(pattern, module):
            return config | setting(extra, pattern, dict)
    for pattern in dynamic:
        if not pattern.startswith("-:") and matches(pattern.removeprefix("+:"), module):
            return config | setting(dynamic, pattern, dict)
    return config


def _version(config: dict[str, Any]) -> int:
    if "auto-round" in config["quant_method"]:
        packing = setting(config, "packing_format", str, setting(config, "backend", str, "auto_gptq"))
        return 1 if "gptq" in packing and "gptqmodel" not in packing else 2
    kind = setting(config, "checkpoint_format", str, setting(config, "format", str, "gptq")).lower()
    if kind not in ("gptq", "gptq_v2") or config.get("is_marlin_format"):
        shown = "marlin" if config.get("is_marlin_format") else kind
        raise TmacError(f"checkpoint_format is {shown!r}, and only gptq and gptq_v2 are read")
    return 2 if kind == "gptq_v2" else 1


def _layer(config: dict[str, Any], version: int, module: Module) -> list[Entry]:
    config = layer_settings(config, module.name)
    format = outline(setting(config, "bits", int), setting(config, "group_size", int))
    bits = format.bits
    if bits not in (2, 3, 4, 8):  # Writers disagree on how to pack the others.
        raise TmacError(f"the config says {bits} bits, and GPTQ is read only at 2, 3, 4 and 8")
    packed = module.take("qweight").expect("I32", axes=2)
    words, outputs = packed.shape
    inputs, order = words * 32 // bits, None
    g_idx = module.take("g_idx") if module.has("g_idx") else None
    if g_idx and g_idx.nbytes:
        (inputs,) = g_idx.expect("I32", "I64", axes=1).shape
        packed.expect("I32", shape=(stream_words(inputs, bits), outputs))
        order = input_order(g_idx.read(), format)
    elif config.get("desc_act") and not config.get("static_groups") and format.groups(inputs) > 1:
        raise TmacError("the config says desc_act, but there is no g_idx")
    groups = format.groups(inputs)
    scales = module.take("scales").expect(*REALS, shape=(groups, outputs))
    packed_zeros = module.take("qzeros").expect("I32", shape=(groups, stream_words(outputs, bits)))

    def zeros(start: int, stop: int) -> Bytes:
        span = slice(start * bits // 32, stream_words(stop, bits))
        stored = unpack_stream(packed_zeros.read(slice(None), span), bits, stop - start).T
        # Version 1 stores one less, and so stores 0 as all ones.
        return stored if version == 2 else (stored + np.uint8(1)) & np.uint8((1 << bits) - 1)

    kind, constant = classify_zeros(zeros(0, outputs), bits)
    if config.get("sym") is True and constant == format.middle + (1 if version == 1 else -1):
        raise TmacError(
            f"the config says symmetric GPTQ version {version}, but the zero points are stored as in version "
            f"{3 - version}: correct its checkpoint_format"
        )

    def decode(start: int, stop: int) -> QuantizedWeights:
        index = slice(None), slice(start, stop)
        codes = unpack_stream(packed.read(*index).T, bits, inputs)
        return QuantizedWeights(
            codes if order is None else codes.take(order, 1),
            scales.floats(*index).T,
            bits,
            format.group,
            zeros(start, stop) if constant is None else constant,
            order=order,
        )

    return [module.layer(replace(format, zeros=kind, real=REALS[scales.dtype]), outputs, inputs, decode)]
