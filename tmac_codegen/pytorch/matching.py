"""Which rows of which given weights make up each of a model's parameters.

transformers renames a checkpoint's tensors as it loads them, and may fuse, split or permute them. We give its own
converters a small stand-in for each matrix, whose values name the rows, and see where the rows end up.
"""

import copy
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ..runtime.errors import TmacError
from .modules import PACKED, Module, Slot
from .operators import Tensor

_ROW_BITS = 32
# Constants that older releases of transformers saved, and that models now compute.
_ONCE_SAVED = r"(^|\.)(rotary_emb\.inv_freq|position_ids|(attn|attention)\.(masked_)?bias)$"


class Rows(NamedTuple):
    source: str
    rows: NDArray[np.int64]


class Matches:
    """`outputs` is the number of rows in each of the given weights, by name."""

    def __init__(self, model: Module, outputs: Mapping[str, int]) -> None:
        self._sources = list(outputs)
        self._stand_ins: dict[str, Tensor] = {}  # by parameter
        self.unmatched: list[str] = []
        parameters = dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers())
        rename, waiting = _renamer(model, parameters), {}
        self._parameters, self._rename = parameters, rename
        self._ignored = [_ONCE_SAVED, *(getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ())]
        for name, stand_in in _stand_ins(outputs, lambda name: rename(name)[0] in parameters):
            target, converter, pattern = rename(name)
            if target not in parameters:
                if not self._is_ignored(target):
                    self.unmatched.append(name)
            elif converter is None:
                self._add(target, stand_in)
            else:
                if target not in waiting:
                    waiting[target] = copy.deepcopy(converter)
                waiting[target].add_tensor(target, name, pattern, stand_in)
        for target, converter in waiting.items():
            try:
                converted = converter.convert(target, model=model, config=model.config)
            except (RuntimeError, ValueError, LookupError):
                raise _cannot_follow(target) from None
            for name, stand_in in converted.items():
                self._add(name, stand_in[0] if isinstance(stand_in, list) else stand_in)

    def __contains__(self, parameter: str) -> bool:
        return parameter in self._stand_ins

    def accounts_for(self, tensor: str) -> bool:
        """Whether the model has its own copy of a checkpoint's tensor, or is known not to need one."""
        target = self._rename(tensor)[0]
        return target in self._parameters or target + PACKED in self._parameters or self._is_ignored(target)

    def matrices(self, parameter: str, slot: Slot) -> list[list[Rows]]:
        """For each matrix of the parameter, its runs of rows from one source."""
        stand_in = self._stand_ins[parameter]
        for candidate in (stand_in, stand_in.mT) if slot.transposed else (stand_in,):
            if candidate.shape[-1] == 2 and torch.equal(candidate[..., 0], -candidate[..., 1]):
                return [self._runs(labels.numpy()) for labels in candidate[..., 0].reshape(-1, candidate.shape[-2])]
        raise _cannot_follow(parameter)

    def _is_ignored(self, target: str) -> bool:
        return any(re.search(pattern, target) for pattern in self._ignored)

    def _runs(self, labels: NDArray[np.int64]) -> list[Rows]:
        runs = np.split(labels, np.flatnonzero(np.diff(labels >> _ROW_BITS)) + 1)
        return [Rows(self._sources[(run[0] >> _ROW_BITS) - 1], run % (1 << _ROW_BITS)) for run in runs]

    def _add(self, parameter: str, stand_in: Tensor) -> None:
        if parameter in self._stand_ins:
            raise TmacError(f"two of the given weights are for {parameter}")
        self._stand_ins[parameter] = stand_in


def _stand_ins(outputs: Mapping[str, int], is_known: Callable[[str], bool]) -> Iterator[tuple[str, Tensor]]:
    """Each matrix's stand-in, of two columns: a label for each row, and its negative, to show if columns are moved.

    They come in the order of the numbers in their names. `NAME.0`, `NAME.1`... are the experts of a stacked `NAME`.
    """
    numbers = {name: number for number, name in enumerate(outputs, 1)}
    stacked: dict[str, list[Tensor]] = defaultdict(list)
    for name in sorted(outputs, key=lambda name: re.sub(r"\d+", lambda number: number[0].zfill(12), name)):
        labels = torch.arange(outputs[name], device="cpu") + (numbers[name] << _ROW_BITS)
        stand_in = torch.stack([labels, -labels], 1)
        stem, _, last = name.rpartition(".")
        if last == str(len(stacked[stem])) and is_known(stem) and outputs[name] == outputs[f"{stem}.0"]:
            stacked[stem].append(stand_in)
        else:
            yield name, stand_in
    yield from ((stem, torch.stack(experts)) for stem, experts in stacked.items() if experts)


def _renamer(model: Module, parameters: dict[str, Tensor]) -> Callable[[str], tuple[str, Any, str | None]]:
    """From a checkpoint's name to the model's, with the converter that it passes through and the pattern it matched."""
    if not hasattr(model, "base_model_prefix"):
        return lambda name: (name, None, None)
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

    transforms, prefix = get_model_conversion_mapping(model), model.base_model_prefix
    renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}

    def rename(name: str) -> tuple[str, Any, str | None]:
        target, pattern = rename_source_key(name, renamings, converters, prefix, parameters)
        if target not in parameters and name in parameters:
            return name, None, None
        return target, by_pattern.get(pattern), pattern

    return rename


def _cannot_follow(parameter: str) -> TmacError:
    return TmacError(
        f"the weights given for {parameter} are incomplete, or transformers rearranges their inputs as it loads them, "
        "which quantised weights can't follow: swap with a format instead"
    )
