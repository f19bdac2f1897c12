"""Besides the generator and the target, all that decides which kernels this CPU is given. Nothing here loads TVM."""

import functools
from pathlib import Path

from ..runtime import cpu
from ..storage.cache import code_digest
from . import records, registry


def state() -> object:
    """A key for caches of whole libraries. It changes with tuning, and with an edit of an installed schedule."""
    logs = [(str(path), path.stat()) for path in records.user_logs() + records.shipped_logs()]
    return cpu.name(), tuple((path, status.st_mtime_ns, status.st_size) for path, status in logs), _schedules()[0]


def schedule_files() -> list[Path]:
    return _schedules()[1]


@functools.cache
def _schedules() -> tuple[object, list[Path]]:
    entry_points, paths = registry.installed_code()
    return (tuple(entry_points), code_digest(paths)), paths
