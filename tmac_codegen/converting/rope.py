"""Rotary position embeddings: from transformers' settings to llama.cpp's."""

from typing import Any

import numpy as np
from gguf import GGUFWriter, RopeScalingType
from numpy.typing import NDArray

from ..models.settings import positive, setting
from ..runtime import TmacError

# Settings that llama.cpp has at these values, whatever a file says.
_BUILT_IN = {
    "partial_rotary_factor": 1,
    "attention_factor": None,
    "mscale": None,
    "mscale_all_dim": None,
    "beta_fast": 32,
    "beta_slow": 1,
    "truncate": True,
}


def add_rope(writer: GGUFWriter, config: dict[str, Any], base: float, head_size: int) -> NDArray[np.float32] | None:
    """Adds the metadata. Returns a divisor for each frequency, if the model needs a tensor of those."""
    rope = config | (setting(config, "rope_scaling", dict, {}) or setting(config, "rope_parameters", dict, {}))
    for key, value in _BUILT_IN.items():
        if rope.get(key) not in (None, value):
            raise TmacError(f"RoPE's {key} is {rope[key]!r}, which llama.cpp would not follow")
    base = positive(rope, "rope_theta", float, base)
    writer.add_rope_freq_base(base)
    kind = setting(rope, "rope_type", str, setting(rope, "type", str, "default"))
    if kind == "llama3":
        return _llama3_divisors(rope, base, head_size)
    if kind in ("linear", "yarn"):
        writer.add_rope_scaling_type(RopeScalingType(kind))
        writer.add_rope_scaling_factor(positive(rope, "factor", float))
        if kind == "yarn":
            context = positive(config, "max_position_embeddings", int)
            writer.add_rope_scaling_orig_ctx_len(positive(rope, "original_max_position_embeddings", int, context))
    elif kind not in ("default", "dynamic"):  # which changes nothing within the model's context
        raise TmacError(f"RoPE's type is {kind!r}, and only default, dynamic, linear, yarn and llama3 are converted")
    return None


def _llama3_divisors(rope: dict[str, Any], base: float, head_size: int) -> NDArray[np.float32]:
    """Frequencies that make few turns in the original context are slowed by `factor`, and those with many are kept."""
    frequencies = base ** -(np.arange(0, head_size, 2) / head_size)
    turns = frequencies * positive(rope, "original_max_position_embeddings", int) / (2 * np.pi)
    bounds = [positive(rope, key, float) for key in ("low_freq_factor", "high_freq_factor")]
    return np.asarray(1 / np.interp(turns, bounds, [1 / positive(rope, "factor", float), 1]), np.float32)
