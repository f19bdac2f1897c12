"""GPTQ, as AutoGPTQ, GPTQModel and auto-round write it.

qweight  (words, outputs)   each column is a bit stream of one output's codes
qzeros   (groups, words)    each row is a bit stream of one group's zero points
scales   (groups, outputs)
g_idx    (inputs,)          each input's group
"""

from collections.abc import Iterator
from functools import partial

from ..runtime import TmacError
from .affine import decoder, input_order, outline
from .bit_fields import Bytes, stream_words, unpack_stream
from .checkpoint import Checkpoint, Module
from .gptq_zeros import stored_version, zero_points
from .layer_settings import LayerSettings
from .model import Entry
from .settings import setting
from .tensors import REALS, blame


def read(checkpoint: Checkpoint) -> Iterator[Entry]:
    with blame(checkpoint.config_file):
        stored_version(checkpoint.quantization)
        settings = LayerSettings(checkpoint)
    return checkpoint.each_module("qweight", partial(_layer, settings))


def _layer(settings: LayerSettings, module: Module) -> list[Entry]:
    config = settings.of(module.name)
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
    zeros = zero_points(packed_zeros, outputs, settings.model, config)

    def codes(start: int, stop: int) -> Bytes:
        return unpack_stream(packed.read(slice(None), slice(start, stop)).T, bits, inputs)

    format, decode = decoder(format, scales.dtype, outputs, codes, scales.columns, zeros, order)
    return [module.layer(format, outputs, inputs, decode)]
