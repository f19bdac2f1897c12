"""Plans the whole file, so that most refusals come at once, and then writes it."""

import os
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

import gguf
import numpy as np

from ..models.bit_fields import Bytes
from ..models.tensors import blame
from ..models.whole import WholeCheckpoint, read_whole
from ..runtime import TmacError
from ..runtime.files import replacing
from .architectures import architecture_of
from .dimensions import dimensions_of
from .placing import place_tensors
from .rope import add_rope
from .tensors import FileTensor, constant, file_tensors
from .vocabulary import add_vocabulary

Progress = Callable[[str, int, int], None]  # a tensor's name, the bytes written, and the bytes in all

_FILE_TYPES = {"F32": "ALL_F32", "MXFP4": "MOSTLY_MXFP4_MOE"}  # the others are MOSTLY_ and the type's name


@dataclass(frozen=True)
class Converted:
    path: Path
    nbytes: dict[str, int]  # by GGUF type, the most first
    rounded: dict[str, float]  # the NMSE of each tensor whose scales were rounded


def convert(
    source: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    round_scales: bool = False,
    progress: Progress = lambda name, done, total: None,
) -> Converted:
    """Writes the safetensors checkpoint that `read_model(source)` opens as one GGUF file, with its tokenizer.

    Every weight keeps its value, or the checkpoint is refused. `round_scales` allows scales that float16 can't hold.
    After any error, `output` is as it was.
    """
    path = Path(output).expanduser()
    if path.suffix.lower() != ".gguf" or path.is_dir():
        raise TmacError(f"the output must be a file whose name ends in .gguf, and {os.fspath(output)!r} is not")
    checkpoint = read_whole(source)
    writer, tensors = _planned(checkpoint)
    sizes: Counter[str] = Counter()
    for tensor in tensors:
        sizes[tensor.type] += tensor.nbytes
    _describe(writer, path, tensors)
    with replacing(path) as file:
        rounded = _write(writer, file, tensors, round_scales, progress)
    return Converted(path, dict(sizes.most_common()), rounded)


def _planned(checkpoint: WholeCheckpoint) -> tuple[gguf.GGUFWriter, list[FileTensor]]:
    config, is_bitnet = checkpoint.config, checkpoint.quantization.get("quant_method") == "bitnet"
    with blame(checkpoint.folder.file("config.json")):
        architecture = architecture_of(config)
        dimensions = dimensions_of(config, architecture)
        writer = gguf.GGUFWriter(None, gguf.MODEL_ARCH_NAMES[architecture.gguf])
        dimensions.add_to(writer)
        divisors = add_rope(writer, config, architecture.rope_base, dimensions.head_size)
        if divisors is not None and architecture.gguf != gguf.MODEL_ARCH.LLAMA:
            raise TmacError("llama.cpp has Llama 3's RoPE only in Llama's own graph")
    tensors = [] if divisors is None else [constant("rope_freqs.weight", divisors)]
    with blame(checkpoint.quantised.file):
        for place in place_tensors(checkpoint, architecture, dimensions):
            tensors += file_tensors(place, architecture, dimensions.head_size, is_bitnet)
    add_vocabulary(writer, checkpoint.folder, dimensions.tokens)
    return writer, tensors


def _describe(writer: gguf.GGUFWriter, path: PurePath, tensors: list[FileTensor]) -> None:
    writer.add_name(path.stem.encode(errors="replace").decode())
    in_blocks = (tensor for tensor in tensors if tensor.place.name.startswith("blk."))
    commonest = Counter(tensor.type for tensor in in_blocks if len(tensor.place.shape) > 1).most_common(1)[0][0]
    writer.add_file_type(gguf.LlamaFileType[_FILE_TYPES.get(commonest, f"MOSTLY_{commonest}")])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    for tensor in tensors:
        # With any dtype but bytes, the shape is taken to count weights.
        kind = gguf.GGMLQuantizationType[tensor.type]
        writer.add_tensor_info(tensor.place.name, tensor.place.shape, np.dtype(np.float32), tensor.nbytes, kind)


def _write(
    writer: gguf.GGUFWriter, file: Any, tensors: list[FileTensor], round_scales: bool, progress: Progress
) -> dict[str, float]:
    writer.fout, writer.state = [file], gguf.WriterState.EMPTY  # it would otherwise open the final path itself
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.write_padding(file, file.tell())
    start, total = file.tell(), sum(writer.ggml_pad(tensor.nbytes, writer.data_alignment) for tensor in tensors)
    rounded = {}
    for tensor in tensors:

        def put(raw: Bytes, name: str = tensor.place.name) -> None:
            file.write(raw)
            progress(name, file.tell() - start, total)

        if error := tensor.write(put):
            rounded[tensor.place.name] = error
            if not round_scales:
                raise TmacError(
                    f"tensor {tensor.place.sources[0].name!r}: GGUF's float16 can't hold all its scales. Rounding them "
                    f"would add an NMSE of {error:.1e} to its weights: to accept that, give --round-scales"
                )
        writer.write_padding(file, file.tell())
    return rounded
