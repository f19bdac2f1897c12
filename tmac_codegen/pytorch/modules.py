"""Swapped modules, and which modules can be swapped.

A swapped module is a copy of the original, in a subclass with our `forward`. Each parameter `P` that was swapped has
become the buffer `P_packed`, and reading `P` gives the dequantised weights.
"""

import copy
import functools
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from ..quantizing import quantize
from ..runtime import TmacError
from .lazy_weight import LazyWeight
from .operators import Shape, Tensor, for_this_cpu, stack_of

Module: TypeAlias = Any
PACKED = "_packed"


class Slot(NamedTuple):
    """A parameter that can be swapped."""

    shape: Shape
    stacked: bool  # it has an axis of experts
    transposed: bool  # it has inputs before outputs

    def as_stack(self, parameter: Tensor) -> Tensor:
        return (parameter.mT if self.transposed else parameter).reshape(self.shape)

    def as_parameter(self, stack: Tensor) -> Tensor:
        stack = stack.mT.contiguous() if self.transposed else stack
        return stack if self.stacked else stack[0]

    @property
    def parameter_shape(self) -> tuple[int, ...]:
        count, outputs, inputs = self.shape
        matrix = (inputs, outputs) if self.transposed else (outputs, inputs)
        return (count, *matrix) if self.stacked else matrix


class Swapped(torch.nn.Module):  # type: ignore[misc]
    slots: dict[str, Slot]
    original: type

    def product(self, name: str, x: Tensor, experts: Tensor = None) -> Tensor:
        if torch.is_autocast_enabled("cpu") and x.is_floating_point() and x.dtype != torch.float64:
            x = x.to(torch.get_autocast_dtype("cpu"))
        return torch.ops.tmac.product(x, getattr(self, name + PACKED), experts, self.slots[name].shape[1])

    def read(self, name: str) -> Tensor:
        slot, packed, dtype = self.slots[name], getattr(self, name + PACKED), self._like.dtype

        def dense() -> Tensor:
            return slot.as_parameter(torch.ops.tmac.dequantize(packed, slot.shape, dtype))

        # torch.compile can't make a LazyWeight, but it drops the operator if nothing uses the values.
        return dense() if torch.compiler.is_dynamo_compiling() else LazyWeight(dense, slot.parameter_shape, dtype)

    def extra_repr(self) -> str:
        described = []
        for name, slot in self.slots.items():
            stack = stack_of(getattr(self, name + PACKED))
            formats = "+".join(sorted({str(part.format) for parts in stack.matrices for part in parts}))
            described.append(f"{name}={formats}:{'x'.join(map(str, slot.shape[not slot.stacked :]))}")
        return ", ".join(described)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """The class is made at run time, so a pickle can't name it."""
        return blank, (self.original, *self.slots), self.__getstate__()

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, metadata: Any, *rest: Any) -> None:
        """The tensor is replaced rather than filled, since its size depends on the format and the layout."""
        for name, slot in self.slots.items():
            # With strict=False, which is how adapters are loaded, dense weights would be dropped in silence.
            if prefix + name in state and not self._was_rounded_from(name, state[prefix + name]):
                raise TmacError(
                    f"{prefix}{name} is swapped, so it can't take other dense weights: "
                    "load them before the swap, or name the module in `skip`"
                )
            if (key := prefix + name + PACKED) in state:
                assign = metadata.get("assign_to_params_buffers")
                state[key] = adopted(key, state[key] if assign else state[key].clone(), slot)
                setattr(self, name + PACKED, state[key])
        super()._load_from_state_dict(state, prefix, metadata, *rest)

    def _was_rounded_from(self, name: str, dense: Tensor) -> bool:
        slot, stack = self.slots[name], stack_of(getattr(self, name + PACKED))
        if dense.shape == slot.parameter_shape:
            with suppress(TmacError):  # `quantize` doesn't make every format
                rounded = quantize(slot.as_stack(dense).flatten(0, 1), stack.matrices[0][0].format)
                own = np.vstack([stack.dequantize(matrix) for matrix in range(slot.shape[0])])
                return np.array_equal(rounded.dequantize(), own)
        return False


class _Linear(Swapped):
    def forward(self, input: Tensor) -> Tensor:
        y = self.product("weight", input)
        return y if self.bias is None else y + self.bias.to(y.dtype)


class _Experts(Swapped):
    """Any class that transformers decorates with `use_experts_implementation`, whose attributes these are."""

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        experts = top_k_index.reshape(-1)
        rows = hidden_states.repeat_interleave(top_k_index.shape[-1], 0)
        if self.has_gate:
            rows = self._apply_gate(self._project("gate_up_proj", rows, experts))
        else:
            rows = self.act_fn(self._project("up_proj", rows, experts))
        rows = self._project("down_proj", rows, experts)
        if self.has_post_expert_norm:
            rows = self._apply_post_expert_norm(rows, experts)
        weighted = rows.unflatten(0, top_k_index.shape) * top_k_weights.unsqueeze(-1)
        return weighted.sum(1).to(hidden_states.dtype)

    def _project(self, name: str, rows: Tensor, experts: Tensor) -> Tensor:
        y = self.product(name, rows, experts)
        return y + getattr(self, f"{name}_bias")[experts] if self.has_bias else y


class _Llama4Experts(Swapped):
    """Each expert has an equal run of the rows."""

    def forward(self, hidden_states: Tensor) -> Tensor:
        rows = hidden_states.reshape(-1, self.hidden_size)
        experts = torch.arange(self.num_experts).repeat_interleave(rows.shape[0] // self.num_experts)
        gate, up = self.product("gate_up_proj", rows, experts).chunk(2, -1)
        return self.product("down_proj", self.act_fn(gate) * up, experts)


class _JetMoeExperts(Swapped):
    def forward(self, inputs: Tensor, expert_size: list[int]) -> Tensor:
        return self.product("weight", inputs, torch.repeat_interleave(torch.tensor(expert_size)))


class _Kind(NamedTuple):
    swapped: type[Swapped]
    parameters: tuple[str, ...] = ("weight",)
    transposed: bool = False


_NEVER_CALLED = torch.nn.modules.linear.NonDynamicallyQuantizableLinear  # MultiheadAttention's output layer
# By where `forward` is defined: a subclass with its own may compute something else.
_KINDS = {
    "torch.nn.modules.linear.Linear.forward": _Kind(_Linear),
    "transformers.pytorch_utils.Conv1D.forward": _Kind(_Linear, transposed=True),
    "transformers.models.falcon.modeling_falcon.FalconLinear.forward": _Kind(_Linear),
    "transformers.models.jetmoe.modeling_jetmoe.JetMoeParallelExperts.forward": _Kind(_JetMoeExperts),
    "transformers.models.llama4.modeling_llama4.Llama4TextExperts.forward": _Kind(
        _Llama4Experts, ("gate_up_proj", "down_proj"), transposed=True
    ),
}


def slots_of(module: Module) -> dict[str, Slot]:
    """The parameters that a swap replaces. There are none in a module of another kind, or one that is swapped."""
    kind = _kind_of(type(module))
    if kind is None or "forward" in vars(module) or isinstance(module, _NEVER_CALLED):
        return {}
    if kind.swapped is _Experts:
        kind = _Kind(_Experts, ("gate_up_proj" if module.has_gate else "up_proj", "down_proj"), module.is_transposed)
    slots = {}
    for name in kind.parameters:
        parameter = module._parameters.get(name)  # pruning and weight_norm compute it instead
        if parameter is None or not parameter.is_floating_point() or not parameter.numel():
            return {}
        *count, outputs, inputs = (parameter.mT if kind.transposed else parameter).shape
        slots[name] = Slot((count[0] if count else 1, outputs, inputs), bool(count), kind.transposed)
    return slots


def swapped(module: Module, packed: Mapping[str, Tensor], bias: Tensor = None) -> Module:
    """A copy with `packed` in its slots, and with a linear layer's `bias` replaced if one is given."""
    slots = slots_of(module)
    new = blank(type(module), *slots)
    new.__setstate__({key: copy.copy(v) if isinstance(v, dict | set) else v for key, v in vars(module).items()})
    new.slots = slots
    for name in slots:
        dtype = new._parameters.pop(name).dtype
        new.register_buffer(name + PACKED, packed[name])
    new.register_buffer("_like", torch.empty(0, dtype=dtype, device="cpu"), persistent=False)  # follows `to(dtype)`
    if isinstance(new, _Linear) and (bias := module.bias if bias is None else bias.to(dtype, copy=True)) is not None:
        new.bias = torch.nn.Parameter(bias.detach().cpu(), requires_grad=False)
    return new


def adopted(name: str, packed: Tensor, slot: Slot) -> Tensor:
    """Saved weights, checked against their slot and ready for this CPU."""
    try:
        packed = for_this_cpu(packed.cpu())
    except TmacError as error:
        raise TmacError(f"{name}: {error}") from None
    require_shape(name, slot, stack_of(packed).shape)
    return packed


def require_shape(name: str, slot: Slot, shape: tuple[int, ...]) -> None:
    if shape != slot.shape:
        start = 0 if slot.stacked or shape[0] != 1 else 1
        raise TmacError(f"{name} is {slot.shape[start:]}, but the weights given for it are {shape[start:]}")


def blank(original: type, *parameters: str) -> Module:
    """Pickles name this function."""
    return object.__new__(_swapped_class(original, parameters))


@functools.cache
def _swapped_class(original: type, parameters: tuple[str, ...]) -> type:
    def reader(name: str) -> property:
        return property(lambda module: module.read(name))

    kind = _kind_of(original)
    assert kind
    members = {"original": original, "__module__": __name__} | {name: reader(name) for name in parameters}
    return type(f"Tmac{original.__name__}", (kind.swapped, original), members)


def _kind_of(module_class: Any) -> _Kind | None:
    forward = module_class.forward
    code = getattr(forward, "__code__", None)
    if code and code.co_qualname.startswith("use_experts_implementation."):
        return _Kind(_Experts)
    return _KINDS.get(f"{getattr(forward, '__module__', '')}.{getattr(forward, '__qualname__', '')}")
