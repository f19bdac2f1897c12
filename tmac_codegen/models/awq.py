"""AWQ's GEMM packing. A word holds eight outputs, in the order 0 2 4 6 1 3 5 7 from its lowest nibble.

qweight  (inputs, outputs / 8)
qzeros   (groups, outputs / 8)
scales   (groups, outputs)
"""

from collections.abc import Iterator
from functools import partial

import numpy as np

from ..runtime import TmacError
from .affine import decoder, outline
from .bit_fields import Bytes, stream_words
from .checkpoint import Checkpoint, Module
from .layer_settings import LayerSettings
from .model import Entry
from .settings import setting
from .tensors import REALS, Tensor, blame


def read(checkpoint: Checkpoint) -> Iterator[Entry]:
    config = checkpoint.quantization
    with blame(checkpoint.config_file):
        version = setting(config, "version", str, setting(config, "format", str, "gemm"))
        if version.lower() != "gemm":
            raise TmacError(f"the AWQ version is {version!r}, and only gemm is read")
        settings = LayerSettings(checkpoint)
    return checkpoint.each_module("qweight", partial(_layer, settings))


def _unpack(tensor: Tensor, start: int, stop: int) -> Bytes:
    """A row for each output from start to stop."""
    words = np.ascontiguousarray(tensor.read(slice(None), slice(start // 8, stream_words(stop, 4))).T)
    fields = np.empty((len(words), 8, words.shape[1]), np.uint8)
    for nibble, output in enumerate((0, 2, 4, 6, 1, 3, 5, 7)):
        fields[:, output] = words >> 4 * nibble & 15
    return fields.reshape(-1, words.shape[1])[: stop - start]


def _layer(settings: LayerSettings, module: Module) -> list[Entry]:
    config = settings.of(module.name)
    config = {"bits": config.get("w_bit"), "group_size": config.get("q_group_size")} | config  # AutoAWQ's own names
    format = outline(setting(config, "bits", int), setting(config, "group_size", int))
    if format.bits != 4:
        raise TmacError(f"the config says {format.bits} bits, and AWQ is read only at 4")
    packed = module.take("qweight").expect("I32", axes=2)
    inputs, words = packed.shape
    outputs, groups = words * 8, format.groups(inputs)
    scales = module.take("scales").expect(*REALS, shape=(groups, outputs))
    zeros = module.take("qzeros").expect("I32", shape=(groups, words))
    readers = partial(_unpack, packed), scales.columns, partial(_unpack, zeros)
    format, decode = decoder(format, scales.dtype, outputs, *readers, order=None)
    return [module.layer(format, outputs, inputs, decode)]
