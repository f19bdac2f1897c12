"""Finds the layers of a checkpoint that are stored rotated.

Some quantisers multiply a matrix by a Hadamard rotation, and have their own runtime undo it on every input. The
model's architecture knows nothing of that, so such a matrix can't stand in for its layer.
"""

from .checkpoint import Checkpoint
from .compressed_targets import Targets
from .dense import is_embedding, is_head
from .settings import setting, strings


def rotated_modules(checkpoint: Checkpoint) -> set[str]:
    config, modules = checkpoint.quantization, checkpoint.modules
    if config.get("rotation"):  # GPTQModel's, whose other rotations cancel between layers
        return {module for module in modules if module.endswith("mlp.down_proj")}
    if config.get("rotation_config"):  # auto-round's Hadamard transform
        return {module for module in modules if not (is_head(f"{module}.weight") or is_embedding(f"{module}.weight"))}
    if config.get("spinquant_config"):  # auto-round's, which keeps tensors in each layer that needs a rotation
        marks = ".spinquant_r1_type", ".spinquant_r4_type"
        return {name.rpartition(".")[0] for name in checkpoint.tensors if name.endswith(marks)}
    rotated: set[str] = set()
    groups = setting(setting(config, "transform_config", dict, {}), "config_groups", dict, {})  # compressed-tensors'
    for use in (use for group in groups for use in setting(setting(groups, group, dict), "apply", list, [])):
        # Transforms at the other locations are folded into weights, where they cancel, or belong to attention.
        if isinstance(use, dict) and use.get("location") in ("input", "output"):
            targets, ignored = Targets(strings(use, "targets")), Targets(strings(use, "ignore"))
            # Targets that match nothing use names that the file doesn't, so they may mean any module.
            meant = {module for module in modules if module in targets} or modules
            rotated |= {module for module in meant if module not in ignored}
    return rotated
