"""GPTQ's zero points. Version 2 stores them as they are. Version 1 stores one less, and writers differ on how.

Most subtract from each field. GPTQModel subtracts a constant from each whole word, so a zero point of 0 borrows from
its neighbour. Its releases also differ in the constant, and `meta.quantizer` names the release.
"""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..runtime import TmacError
from .bit_fields import Bytes, stream_words, unpack_stream
from .settings import setting
from .tensors import Tensor

# One way to decode zero points: (words, first, bits, count) -> `count` zero points for each group. `words` is a slice
# of qzeros' columns, which starts at column `first`.
Reading = Callable[[NDArray[Any], int, int, int], Bytes]

# What GPTQModel subtracts from successive words, by bits. At 3 bits this is not one for each field, so even
# symmetric zero points make no sense until it is added back.
_WORD_CONSTANTS = {2: [0x55555555], 3: [0x24924924, 0x92492492, 0x49249249], 4: [0x11111111], 8: [0x01010101]}

_SUBTRACTS_FROM_WORDS = (0, 9, 0)
_SUBTRACTS_FROM_3_BIT_FIELDS = (7, 0, 0)
_UNCERTAIN_AT_3_BITS = (6, 1, 0)  # a development version, in the course of which that change was made
_USES_EACH_LAYERS_BITS = (7, 3, 2)  # until then, the constant for the model's bits served a layer of any bits


def zero_points(tensor: Tensor, outputs: int, config: dict[str, Any], layer: dict[str, Any]) -> Callable[..., Bytes]:
    """A function from `start` and `stop` to those outputs' zero points. `layer` is the config with its exceptions."""
    bits = setting(layer, "bits", int)

    def zeros(reading: Reading, start: int, stop: int) -> Bytes:
        first = start * bits // 32
        return reading(tensor.read(slice(None), slice(first, stream_words(stop, bits))), first, bits, stop - start).T

    declared = _declared_reading(config, bits)
    # Symmetric zero points are all in the middle. Configs often misname the version, and GPU kernels never notice,
    # because they assume that value. So any reading that gives it is the right one.
    if layer.get("sym", True) is True:
        readings: list[Reading | None] = [declared, _as_stored, _add_to_fields, partial(_add_to_words, bits)]
        for reading in filter(None, readings):
            if (zeros(reading, 0, outputs) == 1 << (bits - 1)).all():
                return partial(zeros, reading)
    if declared is None:
        raise TmacError("its release of GPTQModel doesn't tell how these zero points are stored: save it as gptq_v2")
    return partial(zeros, declared)


def stored_version(config: dict[str, Any]) -> int:
    kind = setting(config, "checkpoint_format", str, setting(config, "format", str, "gptq")).lower()
    if kind not in ("gptq", "gptq_v2") or config.get("is_marlin_format"):
        shown = "marlin" if config.get("is_marlin_format") else kind
        raise TmacError(f"checkpoint_format is {shown!r}, and only gptq and gptq_v2 are read")
    return 2 if kind == "gptq_v2" else 1


def _declared_reading(config: dict[str, Any], bits: int) -> Reading | None:
    """The reading that undoes what the config's writer did, or None if that isn't known."""
    if stored_version(config) == 2:
        return _as_stored
    release = _gptqmodel_release(config)
    if release < _SUBTRACTS_FROM_WORDS:
        return _add_to_fields
    assumed = bits if release >= _USES_EACH_LAYERS_BITS else setting(config, "bits", int)
    if assumed == 3 and release >= _SUBTRACTS_FROM_3_BIT_FIELDS:
        return _add_to_fields if bits == 3 else None
    if assumed not in _WORD_CONSTANTS or (assumed == 3 and release == _UNCERTAIN_AT_3_BITS):
        return None
    return partial(_add_to_words, assumed)


def _gptqmodel_release(config: dict[str, Any]) -> tuple[int, ...]:
    """From a name such as "gptqmodel:5.6.12", alone or in a list. For any other writer, it is less than any."""
    writers = setting(config, "meta", dict, {}).get("quantizer")
    found = re.search(r"\bgptqmodel:([0-9]{1,9})\.([0-9]{1,9})\.([0-9]{1,9})", str(writers).lower())
    return tuple(map(int, found.groups())) if found else ()


def _as_stored(words: NDArray[Any], first: int, bits: int, count: int) -> Bytes:
    return unpack_stream(words, bits, count)


def _add_to_fields(words: NDArray[Any], first: int, bits: int, count: int) -> Bytes:
    return (unpack_stream(words, bits, count) + np.uint8(1)) & np.uint8((1 << bits) - 1)


def _add_to_words(assumed_bits: int, words: NDArray[Any], first: int, bits: int, count: int) -> Bytes:
    constants = np.array(_WORD_CONSTANTS[assumed_bits], np.uint32)
    added = constants[(first + np.arange(words.shape[1])) % len(constants)]
    return unpack_stream(words.view(np.uint32) + added, bits, count)
