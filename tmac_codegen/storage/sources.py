"""Reads source files without running them: what their code is apart from comments, and what they import."""

import ast
import functools
import re
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

C_SUFFIXES = ".c", ".cpp", ".h"
_C_TEXT_OR_COMMENT = re.compile(rb"""("(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*')|/\*.*?\*/|//[^\n]*""", re.DOTALL)
_PARSING = threading.Lock()  # Python 3.11's parser keeps one count of its depth for all threads


@functools.lru_cache(64)  # every link asks about the same C files
def bare_code(suffix: str, source: bytes) -> str:
    """Python or C, in a form that comments, docstrings, blank lines and line ends don't change."""
    if suffix in C_SUFFIXES:
        lines = _C_TEXT_OR_COMMENT.sub(lambda found: found[1] or b" ", source).splitlines()
        return repr([line.strip() for line in lines if line.strip()])
    if (tree := _parsed(source)) is None:
        return repr(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node) is not None:
            del node.body[0]
    return ast.dump(tree)


def with_imports(files: Iterable[Path], locate: Callable[[str], Path | None]) -> list[Path]:
    """The files, and all that they import, directly or not.

    `locate` gives a top-level module's path without its suffix, or None for one that is not to be followed.
    """
    found = list(dict.fromkeys(files))
    for file in found:  # it grows on the way
        for level, (first, *rest) in _imports(file):
            if start := file.parents[min(level, len(file.parents)) - 1] / first if level else locate(first):
                found += [each for each in module_files(start, rest) if each not in found]
    return found


def module_files(top: Path, inner: Iterable[str]) -> Iterator[Path]:
    """Those that importing `top.inner...` runs: each package's on the way, and the module's own."""
    stems = [top]
    for name in inner:
        stems.append(stems[-1] / name)
    for stem in stems:
        yield from filter(Path.is_file, (stem / "__init__.py", Path(f"{stem}.py")))


def _imports(file: Path) -> Iterator[tuple[int, list[str]]]:
    """For each name that may be a module, how many dots come before it, and its parts."""
    tree = _parsed(file.read_bytes())
    for node in ast.walk(tree) if tree else ():
        if isinstance(node, ast.Import):
            yield from ((0, alias.name.split(".")) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = node.module.split(".") if node.module else []
            yield from ((node.level, [*package, alias.name]) for alias in node.names)


def _parsed(source: bytes) -> ast.Module | None:
    """None for a file with a mistake, which whoever imports it reports."""
    try:
        with _PARSING:
            return ast.parse(source)
    except (SyntaxError, ValueError):
        return None
