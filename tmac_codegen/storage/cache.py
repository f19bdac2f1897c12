"""The cache of compiled code. It only saves time, so no failure to read or write it is an error."""

import contextlib
import functools
import hashlib
import os
import time
from collections.abc import Callable, Iterable, Sequence
from importlib.metadata import version
from pathlib import Path

from ..runtime.files import replacing
from .home import cache_folder, digest
from .sources import C_SUFFIXES, bare_code

_STARTED = time.time()
_unwritten: dict[Path, bytes] = {}  # what a full or locked cache could not take


def cached(build: Callable[[], bytes], *key: object, keep: Callable[[], bool] = lambda: True) -> bytes:
    """`build()`, unless the cache holds an undamaged result for this key and this generator.

    A new result is stored if `keep()` then says so.
    """
    return _stored(build, digest(generator_digest(), *key), keep)


@functools.cache
def generator_digest() -> str:
    """Changes with this package's code and with the versions of its compilers."""
    return digest(code_digest(generator_files()), *map(version, ("apache-tvm", "apache-tvm-ffi", "ziglang")))


def generator_files() -> list[Path]:
    return sorted(path for path in Path(__file__).parents[1].rglob("[!.]*") if path.suffix in (".py", *C_SUFFIXES))


def code_digest(paths: Sequence[Path]) -> str:
    """Comments don't change it. Parsing is slow, so the answer is itself cached, under the files' exact bytes."""
    sources = [(path.suffix, path.read_bytes()) for path in paths]
    exact = digest(*(hashlib.sha256(source).digest() for _, source in sources))
    return _stored(lambda: digest(*(bare_code(*each) for each in sources)).encode(), exact).decode()


def edited_while_running(paths: Iterable[Path]) -> bool:
    """If so, this process may be running other code than the files hold."""
    return any(not path.exists() or _changed_since_start(path.stat()) for path in paths)


def _changed_since_start(status: os.stat_result) -> bool:
    """On Windows, the first of these times is only the file's creation."""
    return any(_STARTED < moment <= time.time() for moment in (status.st_ctime, status.st_mtime))


def _stored(build: Callable[[], bytes], key: str, keep: Callable[[], bool] = lambda: True) -> bytes:
    path = cache_folder() / key[:2] / f"{key}.bin"  # in small folders, since each write looks for abandoned drafts
    if path in _unwritten:
        return _unwritten[path]
    with contextlib.suppress(OSError):
        if (stored := path.read_bytes())[:32] == hashlib.sha256(stored[32:]).digest():
            return stored[32:]
    data = build()
    if keep():
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path) as file:
                file.write(hashlib.sha256(data).digest() + data)
        except OSError:
            _unwritten[path] = data
    return data
