"""The settings of one GPTQ or AWQ layer, which may differ from the model's."""

import re
from contextlib import suppress
from typing import Any

from .checkpoint import Checkpoint
from .settings import matches, setting


class LayerSettings:
    """Applies a config's exceptions: auto-round's `extra_config`, or else GPTQModel's `dynamic`."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.model = checkpoint.quantization
        self._extra = setting(self.model, "extra_config", dict, {})
        self._dynamic = setting(self.model, "dynamic", dict, {})
        # To auto-round, a key that names no layer is a pattern, and is ignored if it doesn't compile.
        self._patterns: list[re.Pattern[str]] = []
        for key, exceptions in self._extra.items():
            if exceptions and key not in checkpoint.modules:
                with suppress(re.error):
                    self._patterns.append(re.compile(key))

    def of(self, module: str) -> dict[str, Any]:
        if module in self._extra:
            return self.model | setting(self._extra, module, dict)
        for pattern in self._patterns:
            if pattern.search(module):
                return self.model | setting(self._extra, pattern.pattern, dict)
        for key in self._dynamic:
            if not key.startswith("-:") and matches(key.removeprefix("+:"), module):
                return self.model | setting(self._dynamic, key, dict)
        return self.model
