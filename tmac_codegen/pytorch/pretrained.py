"""`save_pretrained` and `from_pretrained` for swapped models, as transformers' quantisation method "tmac".

The file has the model's own names, and a swapped parameter's bytes go under that parameter's name. Without this
module, transformers therefore stops at their shape, where under a new name it would fill the layers at random.
"""

import re
from collections.abc import Collection
from typing import Any

import torch
from safetensors import safe_open
from transformers import PreTrainedModel
from transformers.core_model_loading import WeightRenaming
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ..runtime.errors import TmacError
from . import bitnet
from .modules import PACKED, Module, Swapped, adopted, slots_of, swapped
from .operators import Tensor

METHOD = "tmac"


class TmacConfig(QuantizationConfigMixin):  # type: ignore[misc]
    """It has no settings: each packed tensor describes itself."""

    def __init__(self, **_: Any) -> None:
        self.quant_method = METHOD


class TmacQuantizer(HfQuantizer):  # type: ignore[misc]
    requires_calibration = True  # it loads swapped models, and makes none
    is_trainable = is_qat_trainable = True  # gradients reach adapters and whatever else is still dense
    is_compileable = True
    alone = True  # no other method has quantised some of the model

    def is_serializable(self) -> bool:
        return self.alone

    def get_state_dict_and_metadata(self, model: Module) -> tuple[dict[str, Tensor], dict[str, str]]:
        model.config.quantization_config = self.quantization_config
        state = model.state_dict()
        for name, module in model.named_modules(remove_duplicate=False):
            for parameter in module.slots if isinstance(module, Swapped) else ():
                state[f"{name}.{parameter}"] = state.pop(f"{name}.{parameter}{PACKED}")
        seen = set()
        for name, values in state.items():  # a shared module is saved under each of its names
            if values.dtype == torch.uint8 and values.data_ptr() in seen:
                state[name] = values.clone()
            seen.add(values.data_ptr())
        return state, {}

    def _process_model_before_weight_loading(self, model: Module, checkpoint_files: list[str], **_: Any) -> None:
        """Gives each module that is to be swapped a buffer for its bytes."""
        sizes, prefix = _packed_sizes(checkpoint_files), f"{model.base_model_prefix}."
        self._renamed: dict[str, str] = {}
        self._awaited = {}
        for name, module in model.named_modules(remove_duplicate=False):
            for parameter in slots_of(module):
                own = f"{name}.{parameter}"
                if key := next((key for key in (own, prefix + own, own.removeprefix(prefix)) if key in sizes), None):
                    self._renamed[key] = own + PACKED
                    self._awaited[name] = module
                    module.register_buffer(parameter + PACKED, torch.empty(sizes[key], dtype=torch.uint8))
        prepare_for(model, [name.removesuffix(PACKED) for name in self._renamed.values()])
        # As plain attributes, the dense weights aren't loaded. They stay on the meta device, for initialising code.
        self._set_aside = {module: list(slots_of(module)) for module in self._awaited.values()}
        for module, parameters in self._set_aside.items():
            vars(module).update({parameter: module._parameters.pop(parameter) for parameter in parameters})

    def update_weight_conversions(self, weight_conversions: list[Any], model: Module) -> list[Any]:
        renamings = [WeightRenaming(f"^{re.escape(key)}$", own) for key, own in self._renamed.items()]
        return renamings or weight_conversions

    def _process_model_after_weight_loading(self, model: Module, **_: Any) -> Module:
        for module, parameters in self._set_aside.items():
            module._parameters.update({parameter: vars(module).pop(parameter) for parameter in parameters})
        built = {}
        for name, module in self._awaited.items():
            if module not in built:
                packed = {
                    parameter: adopted(f"{name}.{parameter}", module._buffers.pop(parameter + PACKED), slot)
                    for parameter, slot in slots_of(module).items()
                }
                built[module] = swapped(module, packed)
            model.set_submodule(name, built[module])
        if built:
            model._weight_conversions = []
        del self._renamed, self._awaited, self._set_aside
        return model


register_quantization_config(METHOD)(TmacConfig)
register_quantizer(METHOD)(TmacQuantizer)


def prepare_for(model: Module, parameters: Collection[str]) -> None:
    """Tells each transformers model in `model` that these parameters are about to be swapped."""
    for name, inner in model.named_modules(remove_duplicate=False):
        prefix = f"{name}." if name else ""
        if not isinstance(inner, PreTrainedModel):
            continue
        if own := {each.removeprefix(prefix) for each in parameters if each.startswith(prefix)}:
            inner._tied_weights_keys = _untied(inner.get_expanded_tied_weights_keys(), own)
            inner.all_tied_weights_keys = _untied(getattr(inner, "all_tied_weights_keys", {}), own)
            inner._weight_conversions = []  # packed weights can't be split back into the checkpoint's tensors
            earlier = getattr(inner, "hf_quantizer", None)
            if not isinstance(earlier, TmacQuantizer):
                inner.hf_quantizer = TmacQuantizer(TmacConfig())
                inner.hf_quantizer.alone = earlier is None or _is_all_swapped_bitnet(inner, own)


def _is_all_swapped_bitnet(model: Module, parameters: Collection[str]) -> bool:
    layers = [f"{name}.weight" for name, module in model.named_modules() if bitnet.is_layer(module)]
    return bool(layers) and all(layer in parameters for layer in layers)


def _untied(ties: dict[str, str], parameters: Collection[str]) -> dict[str, str]:
    return {target: source for target, source in ties.items() if target not in parameters and source not in parameters}


def _packed_sizes(files: list[str] | None) -> dict[str, int]:
    if not files:
        raise TmacError("`from_pretrained` needs a swapped model's files: for a state dict, use `load_state_dict`")
    sizes: dict[str, int] = {}
    for path in files:
        with safe_open(path, "pt") as file:
            slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118 (it is no mapping)
            sizes |= {name: part.get_shape()[0] for name, part in slices.items() if part.get_dtype() == "U8"}
    return sizes
