"""The library's hand-written C: the driver, the packer and the pool. No kernel is among it."""

import functools
import re
from collections.abc import Iterable
from pathlib import Path

from ..machines.target import architecture

FOLDER = Path(__file__).parent / "c"


def c_source(name: str, prefix: str) -> bytes:
    return with_prefix(FOLDER / name, prefix)


def c_sources(arch: str, prefix: str) -> dict[str, bytes]:
    """All of them, with the architecture's own."""
    own = (architecture(arch).folder / name for name in ("machine.h", "features.c"))
    return {path.name: with_prefix(path, prefix) for path in (*FOLDER.iterdir(), *own)}


def interface(prefix: str, without: Iterable[str] = ()) -> list[str]:
    """The functions that the header declares, but for those that the files in `without` define."""

    def functions(name: str) -> list[str]:
        return re.findall(rf"^\w[\w *]*\b({prefix}_\w+)\(", c_source(name, prefix).decode(), re.MULTILINE)

    absent = {function for name in without for function in functions(name)}
    return [function for function in functions("tmac.h") if function not in absent]


def with_prefix(path: Path, prefix: str) -> bytes:
    """A source file, with the bundle's prefix in place of `tmac`."""
    return _renamed(path.read_text(encoding="utf-8"), prefix)


@functools.lru_cache(256)  # every link asks for all the files
def _renamed(text: str, prefix: str) -> bytes:
    return re.sub(r"\b(tmac|TMAC)(?=_)", lambda found: prefix if found[1] == "tmac" else prefix.upper(), text).encode()
