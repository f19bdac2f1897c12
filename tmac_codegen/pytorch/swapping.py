"""Puts swapped modules into a model. Everything is built first, so an error leaves the model as it was."""

import copy
import functools
import itertools
import math
import sys
import warnings
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch

from ..exporting.jit import linear
from ..models import Model
from ..models.dense import is_head
from ..quantizing import quantize
from ..runtime import Format, Layer, QuantizedWeights, TmacError
from . import bitnet, operators
from .adapters import adapter_names
from .matching import Matches, Rows
from .modules import PACKED, Module, Slot, Swapped, adopted, require_shape, slots_of, swapped
from .operators import Tensor

Weights = Mapping[str, QuantizedWeights | Layer]

_MOST_LEFT_DENSE = 0.25  # of the matrices' weights, before a warning. Routers and the like are far less.
_NOT_MATRIX_PRODUCTS = torch.nn.Embedding, torch.nn.EmbeddingBag, torch.nn.modules.conv._ConvNd


def swap_linear_layers(model: Module, weights: str | Format | Weights, skip: str | Collection[str] = ()) -> list[str]:
    """Replaces a model's linear layers and fused experts in place, and returns their names.

    `weights` is a format to quantise the model's own weights to, or a mapping such as `read_model` and
    `Library.load_model` return, in which the module `M` is `M.weight`. Modules that it lacks stay as they are.
    With a format, BitNet's layers keep their ternary weights.
    `skip` names modules to leave, or given tensors to ignore, with all inside them.
    """
    source = _OwnWeights(weights) if isinstance(weights, str | Format) else _GivenWeights(model, weights)
    modules = dict(model.named_modules(remove_duplicate=False))
    skip = {skip} if isinstance(skip, str) else set(skip)
    for outer in skip:
        if outer not in modules and not any(_is_inside(name, [outer]) for name in (*source.unmatched, *source.unused)):
            raise TmacError(f"the model has no module {outer!r} to skip")
    if unmatched := [name for name in source.unmatched if not _is_inside(name, skip)]:
        example = next((f"{name}.weight" for name, module in modules.items() if "weight" in slots_of(module)), None)
        raise TmacError(
            f"{len(unmatched)} of the given weights match nothing in the model: {_listed(unmatched)}. "
            f"The model's names are like {example!r}. Rename them, or name them in `skip`"
        )
    if unused := [name for name in source.unused if not _is_inside(name, skip)]:
        raise TmacError(
            f"nothing in the swapped model would use {_listed(unused)}, so it would not be the checkpoint's model. "
            "If they play no part in its results, name them in `skip`"
        )

    skip |= adapter_names(model)
    skipped = {id(module) for name, module in modules.items() if _is_inside(name, skip)}
    built: dict[int, Module] = {}  # a module may have several names
    for name, module in modules.items():
        if name and id(module) not in skipped and id(module) not in built:
            if bitnet.is_layer(module):
                built[id(module)] = source.swap_ternary(name, module)
            elif slots := slots_of(module):
                built[id(module)] = source.swap(name, module, slots)
    swaps = {name: built[id(module)] for name, module in modules.items() if built.get(id(module)) is not None}
    if not swaps:
        raise TmacError("no linear layer inside the model has weights to swap in")
    _warn_of_dense({name: module for name, module in modules.items() if id(module) not in skipped}, swaps)
    install(model, swaps)
    return list(swaps)


def load_state_dict(model: Module, state: dict[str, Tensor], **options: bool) -> Any:
    """`model.load_state_dict`, after swapping each module that is dense in the model and swapped in the state."""
    swaps = {}
    for name, module in model.named_modules(remove_duplicate=False):
        slots = slots_of(module)
        keys = {parameter: f"{name}.{parameter}{PACKED}" for parameter in slots}
        if keys and all(key in state for key in keys.values()):
            packed = {parameter: adopted(key, state[key], slots[parameter]) for parameter, key in keys.items()}
            swaps[name] = swapped(module, packed, state.get(f"{name}.bias"))
    install(model, swaps)
    ready = {f"{name}.{p}{PACKED}": getattr(new, p + PACKED) for name, new in swaps.items() for p in new.slots}
    state = copy.copy(state)  # with the modules' versions, which are an attribute
    state.update(ready)
    return model.load_state_dict(state, **options)


def install(model: Module, swaps: Mapping[str, Module]) -> None:
    if "transformers" in sys.modules:
        from .pretrained import prepare_for

        prepare_for(model, [f"{name}.{parameter}" for name, new in swaps.items() for parameter in new.slots])
    for name, new in swaps.items():
        parent, _, child = name.rpartition(".")
        setattr(model.get_submodule(parent), child, new)


class _OwnWeights:
    unmatched: Collection[str] = ()
    unused: Collection[str] = ()

    def __init__(self, format: str | Format) -> None:
        Format.parse(format)
        self._format = format

    def swap(self, name: str, module: Module, slots: dict[str, Slot]) -> Module:
        packed = {}
        for parameter, slot in slots.items():
            dense = getattr(module, parameter).detach()
            if dense.is_meta:
                raise TmacError(f"{name}.{parameter} is on the meta device, so it has no values to quantise")
            try:
                # All at once: alone, an expert that is almost 0 would be refused as too small for the format.
                rounded = quantize(slot.as_stack(dense).flatten(0, 1), self._format)
            except TmacError as error:
                raise TmacError(f"{name}.{parameter}: {error}") from None
            matrices = np.arange(rounded.outputs).reshape(slot.shape[:2])
            packed[parameter] = operators.pack([[linear(rounded.take(rows))] for rows in matrices])
        return swapped(module, packed)

    def swap_ternary(self, name: str, module: Module) -> Module:
        """It is quantised already, so the format doesn't apply."""
        packed = operators.pack([[linear(bitnet.weights_of(name, module))]])
        return swapped(bitnet.as_linear(name, module), {"weight": packed})


class _GivenWeights:
    def __init__(self, model: Module, weights: Weights) -> None:
        if not isinstance(weights, Mapping):
            raise TmacError(f"weights must be a format or a mapping from names, not {type(weights).__name__}")
        self._weights = weights
        self._read = functools.lru_cache(1)(weights.__getitem__)  # a Model decodes at each access
        if isinstance(weights, Model):
            self._outputs = {name: layer.outputs for name, layer in weights.layers.items()}
        else:
            self._outputs = {name: _checked(name, given).outputs for name, given in weights.items()}
        self._matches = Matches(model, self._outputs)
        self.unmatched = self._matches.unmatched
        self.unused = _unused(weights, self._matches) if isinstance(weights, Model) else []
        self._aliases = defaultdict(list)  # a tied head is stored under its embedding's name
        for name, parameter in model.named_parameters(remove_duplicate=False):
            self._aliases[id(parameter)].append(name)

    def swap(self, name: str, module: Module, slots: dict[str, Slot]) -> Module:
        found = {}
        for parameter, slot in slots.items():
            names = [f"{name}.{parameter}", *self._aliases[id(getattr(module, parameter))]]
            if match := next((each for each in names if each in self._matches), None):
                found[parameter] = self._matches.matrices(match, slot)
        if not found:
            return None
        if lacking := [parameter for parameter in slots if parameter not in found]:
            raise TmacError(f"weights are given for some of {name}, but not for its {lacking[0]}")
        packed = {}
        for parameter, matrices in found.items():
            stack = [[self._layer(rows) for rows in parts] for parts in matrices]
            outputs = sum(part.outputs for part in stack[0])
            for part in (part for parts in stack for part in parts):
                require_shape(name, slots[parameter], (len(stack), outputs, part.inputs))
            packed[parameter] = operators.pack(stack)
        return swapped(module, packed, self._bias(found["weight"][0]) if "weight" in found else None)

    def swap_ternary(self, name: str, module: Module) -> Module:
        plain = bitnet.as_linear(name, module)
        return self.swap(name, plain, slots_of(plain))

    def _layer(self, part: Rows) -> Layer:
        given = self._read(part.source)
        whole = np.array_equal(part.rows, np.arange(given.outputs))
        if isinstance(given, Layer):
            return given if whole else linear(given.packed.unpack().take(part.rows))
        return linear(given if whole else given.take(part.rows))

    def _bias(self, parts: list[Rows]) -> Tensor:
        """The one that comes with the weights, if it does."""
        biases = []
        for source, rows in parts:
            if isinstance(self._weights, Model):
                bias = self._weights.bias(source)
            else:
                given = self._read(source)
                bias = given.packed.bias if isinstance(given, Layer) else None
            if bias is None:
                return None
            biases.append(bias[rows])
        return torch.from_numpy(np.concatenate(biases))


def _unused(checkpoint: Model, matches: Matches) -> list[str]:
    """The tensors that neither the swap nor the model has a use for, such as AWQ's divisors of activations."""
    # A base model is right without the checkpoint's head.
    others = [name for name in (*checkpoint.uncovered, *checkpoint.vectors) if not is_head(name)]
    rotated = [name for name in checkpoint.as_stored() if name not in checkpoint]
    return list(dict.fromkeys(rotated + [name for name in others if not matches.accounts_for(name)]))


def _checked(name: str, given: object) -> QuantizedWeights | Layer:
    if not isinstance(given, QuantizedWeights | Layer):
        raise TmacError(f"{name} must be QuantizedWeights or a Layer, not {type(given).__name__}")
    return given


def _warn_of_dense(modules: Mapping[str, Module], swaps: Mapping[str, Module]) -> None:
    left: dict[str, int] = {}
    packed = 0
    for name, module in modules.items():
        module = swaps.get(name, module)
        if isinstance(module, Swapped):
            packed += sum(math.prod(slot.shape) for slot in module.slots.values())
        elif not isinstance(module, _NOT_MATRIX_PRODUCTS):
            left |= {key: values.numel() for key, values in module.named_parameters(name, False) if values.dim() > 1}
    if (share := sum(left.values()) / (sum(left.values()) + packed)) > _MOST_LEFT_DENSE:
        warnings.warn(
            f"{share:.0%} of the model's matrix weights stay dense, since no weights were given for them or their "
            f"modules can't be swapped: {_listed(sorted(left, key=lambda name: -left[name]))}. "
            "If that is meant, name their modules in `skip`",
            stacklevel=3,
        )


def _is_inside(name: str, outers: Collection[str]) -> bool:
    return any(outer in outers for outer in itertools.accumulate(name.split("."), "{}.{}".format))


def _listed(names: list[str]) -> str:
    return ", ".join(map(repr, names[:3])) + (f" and {len(names) - 3} more" if names[3:] else "")
