"""Safetensors files with the config beside them: the container of every format but GGUF and ONNX."""

import json
import mmap
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from ..runtime import Format, QuantizedWeights, TmacError
from .conv1d import transposed_layers
from .folders import INDEX, Folder, parts
from .model import Entry, Layer, LayerInfo, Uncovered
from .settings import setting, strings
from .tensors import NUMPY_TYPES, Index, Tensor, blame, take_bias


@dataclass(frozen=True)
class Module:
    """The tensors of one layer. Taking one removes it from the checkpoint, so that what is left can be listed."""

    name: str
    file: Path
    tensors: dict[str, Tensor]
    taken: list[Tensor]

    def has(self, part: str) -> bool:
        return f"{self.name}.{part}" in self.tensors

    def take(self, part: str) -> Tensor:
        if not self.has(part):
            raise TmacError(f"the config needs {f'{self.name}.{part}'!r}, which is missing")
        self.taken.append(self.tensors.pop(f"{self.name}.{part}"))
        return self.taken[-1]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.taken)

    def layer(self, format: Format, outputs: int, inputs: int, decode: Callable[[int, int], QuantizedWeights]) -> Entry:
        name = f"{self.name}.weight"
        bias = take_bias(self.tensors, name, (outputs,))
        return name, Layer(LayerInfo(format, outputs, inputs, self.nbytes), self.file, decode, bias(0))

    def uncovered(self, reason: str, *parts: str) -> Entry:
        for part in filter(self.has, parts):
            self.take(part)
        return f"{self.name}.weight", Uncovered(reason, self.nbytes)


@dataclass(frozen=True)
class Checkpoint:
    tensors: dict[str, Tensor]  # those that no reader has taken yet
    modules: set[str]  # the names of all that have a tensor
    config_file: Path
    quantization: dict[str, Any]
    tied_head: bool
    transposed: set[str]  # the dense matrices that are stored as (inputs, outputs)

    def each_module(self, part: str, read: Callable[[Module], list[Entry]]) -> Iterator[Entry]:
        """Apply `read` to each module that has this part."""
        for name, tensor in list(self.tensors.items()):
            if name.endswith(f".{part}"):
                with blame(tensor.file, name):
                    entries = read(Module(name.removesuffix(f".{part}"), tensor.file, self.tensors, []))
                yield from entries


def open_checkpoint(folder: Folder, name: str) -> Checkpoint:
    config = folder.read_json("config.json") if folder.has("config.json") else {}
    config_file = folder.file("config.json" if folder.has("config.json") else name)
    with blame(config_file):
        text = setting(config, "text_config", dict, {}) | config
        quantization = setting(text, "quantization_config", dict, setting(text, "compression_config", dict, {}))
        quantization = {key: value for key, value in quantization.items() if value is not None}
        if "quant_method" not in quantization and isinstance(config.get("quantization"), dict):
            quantization = config["quantization"] | {"quant_method": "mlx"}
        architectures = strings(config, "architectures")
        generates = any(re.search("CausalLM|LMHead|ConditionalGeneration", kind) for kind in architectures)
        tied = generates and setting(text, "tie_word_embeddings", bool, True)
    # AutoGPTQ and AutoAWQ kept their settings in files of their own, before transformers knew of them.
    for file, method in (("quantize_config.json", "gptq"), ("quant_config.json", "awq")):
        if folder.has(file) and quantization.get("quant_method", method) == method:
            config_file = config_file if quantization else folder.file(file)
            quantization = {"quant_method": method} | folder.read_json(file) | quantization
    with blame(config_file):
        if setting(quantization, "quant_method", str, "").lower() in ("auto-round", "intel/auto-round"):
            quantization |= _auto_round_packing(quantization, config)
    tensors = _open_shards(folder, name)
    modules = {name.rpartition(".")[0] for name in tensors}
    return Checkpoint(tensors, modules, config_file, quantization, tied, transposed_layers(tensors, config))


def _auto_round_packing(quantization: dict[str, Any], config: dict[str, Any]) -> dict[str, Any]:
    """auto-round writes other methods' tensors. These are the settings by which that method would describe them."""
    packing = setting(quantization, "packing_format", str, setting(quantization, "backend", str, "auto"))
    if "awq" in packing:
        return {"quant_method": "awq"}
    if "mlx" in packing:
        return setting(config, "quantization", dict, {}) | {"quant_method": "mlx"}
    is_version_1 = packing == "auto" or ("gptq" in packing and "gptqmodel" not in packing)
    return {"quant_method": "gptq", "checkpoint_format": "gptq" if is_version_1 else "gptq_v2"}


def _open_shards(folder: Folder, name: str) -> dict[str, Tensor]:
    index = folder.read_index(name) if name.lower().endswith(INDEX) else {}
    tensors: dict[str, Tensor] = {}
    shards = sorted(set(index.values())) or parts(name)
    for shard in shards:
        for tensor in _open_shard(folder.file(shard)):
            if tensor.name in tensors:
                raise TmacError(f"{tensor.file}: tensor {tensor.name!r}: it is in {tensors[tensor.name].file} too")
            tensors[tensor.name] = tensor
    # An index that was copied from another model lists other tensors. Where the shards' own names show that none
    # is missing, it is not needed.
    for listed, shard in index.items() if shards != parts(shards[0]) else ():
        if listed not in tensors:
            raise TmacError(f"{folder.file(name)}: tensor {listed!r}: it is listed in {shard}, but is not there")
    return tensors


def _open_shard(file: Path) -> list[Tensor]:
    with blame(file):
        try:
            names: list[str] = safe_open(file, "np").keys()  # type: ignore[no-untyped-call, unused-ignore]
        except SafetensorError as error:
            raise TmacError(f"this safetensors file is truncated or damaged ({error})") from None

        with file.open("rb") as opened:
            mapped = mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ)
    data_start = 8 + int.from_bytes(mapped[:8], "little")
    header = json.loads(mapped[8:data_start])

    def describe(name: str) -> Tensor:
        def load(index: Index) -> NDArray[Any]:
            if dtype not in NUMPY_TYPES:
                raise TmacError(f"{name!r} holds {dtype}, which is not read")
            values = np.array(np.ndarray(shape, NUMPY_TYPES[dtype], mapped, data_start + start)[index])
            if sys.platform != "win32":  # or all that has ever been read counts as this process's memory
                mapped.madvise(mmap.MADV_DONTNEED)
            return values

        dtype, shape, (start, end) = header[name]["dtype"], tuple(header[name]["shape"]), header[name]["data_offsets"]
        return Tensor(name, file, dtype, shape, end - start, load)

    return list(map(describe, names))
