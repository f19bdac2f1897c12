"""Keeps PEFT's adapters dense, so that they can be trained, saved and loaded. PEFT itself is never imported."""

import torch

from ..runtime.errors import TmacError
from .modules import Module, Swapped

_WRAPPED = "base_model", "model", "base_layer"  # the names under which PEFT's modules hold the base model's


def adapter_names(model: Module) -> set[str]:
    """The children of PEFT's modules, apart from the parts of the base model that they wrap."""
    return {
        f"{name}.{child}".removeprefix(".")
        for name, module in model.named_modules(remove_duplicate=False)
        if any(kind.__module__.startswith("peft.") for kind in type(module).__mro__)
        for child in module._modules
        if child not in _WRAPPED
    }


def _refuse_to_copy_swapped(parent: Module, name: str, child: Module) -> None:
    """For `modules_to_save`, PEFT wraps a module and trains or loads a copy of it. A swapped copy can do neither."""
    is_wrapping = name == "original_module" and "modules_to_save" in getattr(type(parent), "adapter_layer_names", ())
    if is_wrapping and child is not None and any(isinstance(module, Swapped) for module in child.modules()):
        raise TmacError(
            f"the adapter needs its own dense copy of a {type(child).__name__}, which is swapped: "
            "name its `modules_to_save`, such as the head, in `skip`, or add the adapter before the swap"
        )


torch.nn.modules.module.register_module_module_registration_hook(_refuse_to_copy_swapped)
