"""Loads a quantised checkpoint as a transformers model, with no dense copy and none of its quantiser's code.

transformers loads all that stays dense. For each matrix that is to be swapped, it is given one zero, expanded to the
matrix's shape, which takes no memory.
"""

import os
import warnings
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ..models.settings import strings
from ..models.tensors import blame
from ..models.whole import FIRST_BITNET, WholeCheckpoint, read_whole
from ..runtime import TmacError
from .matching import Matches
from .modules import Module, slots_of
from .operators import Tensor
from .swapping import swap_linear_layers

_QUANTISERS_SETTINGS = "quantization_config", "compression_config", "quantization"
# The first BitNet models came with code of their own. They are transformers' BitNet, with other names for two norms.
_FIRST_BITNET_NORMS = {".inner_attn_ln.": ".attn_sub_norm.", ".ffn_layernorm.": ".ffn_sub_norm."}


def from_pretrained(source: str | os.PathLike[str], dtype: Any = torch.float32) -> Module:
    """The safetensors checkpoint that `read_model(source)` opens, as a transformers model that runs on our kernels.

    `dtype` is that of the activations, and of all that the checkpoint left dense.
    """
    checkpoint = read_whole(source)
    if not checkpoint.quantised:
        raise TmacError(
            f"{checkpoint.folder.label} has no quantised layer: load it with transformers, and swap it with a format"
        )
    with blame(checkpoint.folder.file("config.json")):
        kind, config = _class_and_config(checkpoint.config)
    with torch.device("meta"):
        outline = kind(config)
    renamed = {name: _renamed(name) for name in checkpoint.others if FIRST_BITNET in checkpoint.config["architectures"]}
    state = {renamed.get(name, name): _tensor(tensor.read()) for name, tensor in checkpoint.others.items()}
    state |= _quantised_state(outline, checkpoint, dtype)
    model, report = kind.from_pretrained(
        None, config=config, state_dict=state, dtype=dtype, output_loading_info=True, ignore_mismatched_sizes=True
    )
    if faults := sorted(report["missing_keys"]) + sorted(name for name, *_ in report["mismatched_keys"]):
        raise TmacError(f"{checkpoint.quantised.file}: it has no tensor of the config's shape for {faults[0]}")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*stay dense")  # as the checkpoint has them
        swap_linear_layers(model, checkpoint.quantised, [old for old, new in renamed.items() if old != new])
    if checkpoint.folder.has("generation_config.json") and model.can_generate():
        settings = checkpoint.folder.read_json("generation_config.json")
        model.generation_config = type(model.generation_config).from_dict(settings)
    return model


def _class_and_config(settings: dict[str, Any]) -> tuple[Any, Any]:
    try:
        import transformers
    except ImportError as error:
        raise TmacError(f"`from_pretrained` needs transformers ({error})") from None

    name = next(iter(strings(settings, "architectures")), "")
    settings = _without_quantiser(settings)
    if name == FIRST_BITNET:
        name = "BitNetForCausalLM"
        settings = {"hidden_act": "silu", "rope_theta": 10000.0} | settings | {"model_type": "bitnet"}
        settings.pop("auto_map", None)
    kind: Any = getattr(transformers, name, None) if name else None
    if transformers.PreTrainedModel not in getattr(kind, "__mro__", ()):
        raise TmacError(f"its architecture is {name or 'not given'}, and must be one of transformers' own")
    return kind, kind.config_class.from_dict(settings)


def _without_quantiser(settings: dict[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in settings.items() if key not in _QUANTISERS_SETTINGS}
    return {key: _without_quantiser(value) if isinstance(value, dict) else value for key, value in kept.items()}


def _renamed(name: str) -> str:
    for theirs, ours in _FIRST_BITNET_NORMS.items():
        name = name.replace(theirs, ours)
    return name


def _quantised_state(outline: Module, checkpoint: WholeCheckpoint, dtype: Any) -> dict[str, Tensor]:
    """What transformers is given for the quantised layers."""
    layers = checkpoint.quantised
    matches = Matches(outline, {name: layer.outputs for name, layer in layers.layers.items()})
    state, to_swap = {}, set()
    for name, module in outline.named_modules():
        for parameter, slot in slots_of(module).items():
            if (key := f"{name}.{parameter}") in matches:
                state[key] = torch.zeros((), dtype=dtype).expand(slot.parameter_shape)
                to_swap |= {rows.source for matrix in matches.matrices(key, slot) for rows in matrix}
    for name in layers:
        if name not in to_swap and name not in matches.unmatched:  # such as MLX's embedding, which has no kernel
            state[name] = _tensor(layers[name].dequantize()).to(dtype)
        bias_name, bias = name.removesuffix("weight") + "bias", layers.bias(name)
        if bias is not None and matches.accounts_for(bias_name):
            state[bias_name] = _tensor(bias)
    return state


def _tensor(values: NDArray[Any]) -> Tensor:
    if values.dtype.name == "bfloat16":  # which torch doesn't take from numpy
        return torch.from_numpy(values.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(values)
