"""From a path or an id to the reader of its format."""

import os
from collections.abc import Callable, Iterator

from ..quantizing import quantize
from ..runtime import Format, TmacError
from . import awq, bitnet, compressed, dense, gguf_layers, gptq, mlx, onnx_layers
from .checkpoint import Checkpoint, open_checkpoint
from .folders import INDEX
from .locations import locate
from .model import Entry, Model, rotated
from .rotations import rotated_modules
from .settings import setting
from .tensors import blame

_METHODS: dict[str, Callable[[Checkpoint], Iterator[Entry]]] = {
    "gptq": gptq.read,
    "awq": awq.read,
    "compressed-tensors": compressed.read,
    "bitnet": bitnet.read,
    "mlx": mlx.read,
}


def read_model(
    source: str | os.PathLike[str], format: str | Format | None = None, *, i2_s_order: str | None = None
) -> Model:
    """Open a file, a folder or a Hugging Face id (`owner/repo`, `owner/repo@revision/file` or `owner/repo:Q4_K_M`).

    Quantised layers are read as they are. Dense ones are rounded to `format` if it is given, and are otherwise listed
    as uncovered. `i2_s_order` is "x86" or "arm": the build of bitnet.cpp that wrote a GGUF file's I2_S tensors.
    """
    if format is not None:
        quantize([[1.0]], format)  # so that a format it refuses is reported now, not at the first layer
    folder, name = locate(source)
    if name.lower().endswith((".safetensors", INDEX)):
        entries = checkpoint_entries(open_checkpoint(folder, name), format)
    elif name.lower().endswith(".onnx"):
        entries = onnx_layers.read(folder, name)
    else:  # by its magic number, since some stores name their files by a hash
        entries = gguf_layers.read(folder, name, format, i2_s_order or os.environ.get("TMAC_I2_S_ORDER"))
    return Model(folder.file(name), entries)


def checkpoint_entries(checkpoint: Checkpoint, format: str | Format | None) -> Iterator[Entry]:
    with blame(checkpoint.config_file):
        modules = rotated_modules(checkpoint)
    for name, entry in _matrices(checkpoint, format):
        yield rotated((name, entry)) if name.rpartition(".weight")[0] in modules else (name, entry)


def _matrices(checkpoint: Checkpoint, format: str | Format | None) -> Iterator[Entry]:
    with blame(checkpoint.config_file):
        method = setting(checkpoint.quantization, "quant_method", str, "").lower()
        if method and method not in _METHODS:
            raise TmacError(f"quant_method is {method!r}, and only {', '.join(_METHODS)} and auto-round are read")
    if method:
        yield from _METHODS[method](checkpoint)
    for name, tensor in checkpoint.tensors.items():
        if name.endswith((".qweight", ".weight_packed")) or (name.endswith(".weight") and tensor.dtype == "U32"):
            cause = (
                f"not in the way that its config gives ({method})"
                if method
                else "no config beside it gives a quant_method"
            )
            raise TmacError(f"{tensor.file}: tensor {name!r}: it is packed, but {cause}")
    yield from dense.read(checkpoint.tensors, format, checkpoint.tied_head, checkpoint.transposed)
