"""The ternary layers that transformers makes as it loads a BitNet checkpoint."""

import copy

import numpy as np
import torch

from ..models.bitnet import ternary
from ..runtime import QuantizedWeights, TmacError
from .modules import Module


def is_layer(module: Module) -> bool:
    kind = type(module)
    return kind.__module__ == "transformers.integrations.bitnet" and kind.__name__ in ("BitLinear", "AutoBitLinear")


def weights_of(name: str, module: Module) -> QuantizedWeights:
    """The matrix by which the layer's `forward` multiplies."""
    stored = module.weight.detach()
    if stored.is_meta:
        raise TmacError(f"{name}.weight is on the meta device, so it has no values to swap")
    if type(module).__name__ == "BitLinear":  # a byte holds four rows, a quarter of the matrix apart
        codes = torch.cat([stored >> shift & 3 for shift in (0, 2, 4, 6)])
        return ternary(codes.numpy(force=True), 1 / module.weight_scale.item())
    steps = stored.float()
    if module.online_quant:
        scale = steps.abs().mean().clamp(min=1e-5)
        steps = (steps * (1 / scale)).round().clamp(-1, 1)
    else:
        scale = module.weight_scale
    values = steps.numpy(force=True)
    if not np.isin(values, (-1, 0, 1)).all():
        raise TmacError(f"{name}.weight holds other values than -1, 0 and 1")
    return ternary((values + 1).astype(np.uint8), scale.item())


def as_linear(name: str, module: Module) -> Module:
    """A plain layer with the same bias and hooks, whose weights are yet to be given."""
    if module.rms_norm is not None:
        raise TmacError(f"{name} has a norm of its own (use_rms_norm), which a swapped layer would not apply")
    dtype = module.weight.dtype if module.weight.is_floating_point() else module.weight_scale.dtype
    plain = torch.nn.Linear(module.in_features, module.out_features, False, "meta", dtype).train(module.training)
    if module.bias is not None:
        plain.bias = torch.nn.Parameter(module.bias.detach(), requires_grad=False)
    vars(plain).update({key: copy.copy(value) for key, value in vars(module).items() if "_hooks" in key})
    return plain
