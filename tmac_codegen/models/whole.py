"""All of a safetensors checkpoint, for those who need a model to run and not only its matrices."""

import os
from dataclasses import dataclass, replace
from typing import Any

from ..runtime import TmacError
from .checkpoint import open_checkpoint
from .folders import INDEX, Folder
from .locations import locate
from .model import Model
from .reading import checkpoint_entries
from .settings import strings
from .tensors import REALS, Tensor

# The first BitNet models hold training weights, which their own code makes ternary. No setting says so.
FIRST_BITNET = "BitnetForCausalLM"
_MADE_TERNARY = {"quant_method": "bitnet", "linear_class": "autobitlinear", "quantization_mode": "online"}


@dataclass(frozen=True)
class WholeCheckpoint:
    folder: Folder
    config: dict[str, Any]
    quantization: dict[str, Any]
    quantised: Model
    others: dict[str, Tensor]  # all that are no part of a quantised layer


def read_whole(source: str | os.PathLike[str]) -> WholeCheckpoint:
    """Opens what `read_model` would, and refuses it if some matrix can't be used as it is."""
    folder, name = locate(source)
    if not name.lower().endswith((".safetensors", INDEX)):
        raise TmacError(f"{folder.label}: {name} is not a safetensors checkpoint")
    config = folder.read_json("config.json")
    checkpoint = open_checkpoint(folder, name)
    if not checkpoint.quantization and FIRST_BITNET in strings(config, "architectures"):
        checkpoint = replace(checkpoint, quantization=_MADE_TERNARY)
    quantised = Model(folder.file(name), checkpoint_entries(checkpoint, None))
    others = checkpoint.tensors
    for matrix, left in quantised.uncovered.items():
        is_dense = matrix in others and (others[matrix].dtype in REALS or not matrix.endswith(".weight"))
        if not is_dense or f"{matrix}_scale" in others or f"{matrix}_scale_inv" in others:
            raise TmacError(f"{quantised.file}: tensor {matrix!r} can't be used: {left.reason}")
    return WholeCheckpoint(folder, config, checkpoint.quantization, quantised, others)
