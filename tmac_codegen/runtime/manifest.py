"""`kernels.json`: what a bundle holds, and the checksums that tie it to the bundle's code."""

import codecs
import hashlib
import json
from pathlib import Path
from typing import Any

from .errors import TmacError

NAME = "kernels.json"
WEIGHTS_NAME = "weights.safetensors"
VERSION = 4  # the latest. A bundle has the least that its layouts, and its attention, need.
_TEXT_SUFFIXES = ".h", ".py", ".pc", ".cmake", ".txt"


def library_names(name: str, triple: str) -> tuple[str, str]:
    """Of the static library and the shared one."""
    if "windows" in triple:
        return f"{name}.lib", f"{name}.dll"
    return f"lib{name}.a", f"lib{name}.{'dylib' if 'apple' in triple else 'so'}"


def shared_name(manifest: dict[str, Any]) -> str:
    return library_names(manifest["name"], manifest["system"])[1]


def checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def file_checksum(path: Path) -> str:
    """Git and editors may change a text file's line ends or add a byte order mark, and neither is damage."""
    if path.suffix in _TEXT_SUFFIXES:
        return checksum(path.read_bytes().removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n"))
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def seal(content: dict[str, Any]) -> dict[str, Any]:
    """Adds a checksum of the values, which reformatting the text doesn't change."""
    values = {key: value for key, value in content.items() if key != "checksum"}
    return values | {"checksum": checksum(json.dumps(values, sort_keys=True).encode())}


def encode(content: dict[str, Any]) -> bytes:
    return json.dumps(seal(content), indent=1).encode() + b"\n"


def read_manifest(folder: Path) -> dict[str, Any]:
    path = folder / NAME
    try:
        content = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        raise TmacError(f"{folder} is not a bundle: it has no {NAME}. `tmac export` makes one") from None
    except (ValueError, RecursionError) as error:
        raise TmacError(f"{path} is damaged ({error}): export the bundle again") from None
    version = content.get("format_version") if isinstance(content, dict) else None
    if isinstance(version, int) and version > VERSION:
        raise TmacError(f"{path} has format version {version}, and this release reads {VERSION}: upgrade tmac-codegen")
    if version is None or seal(content) != content:
        raise TmacError(f"{path} was edited or damaged: export the bundle again")
    return dict(content)


def read_binary(folder: Path, manifest: dict[str, Any], name: str) -> bytes:
    if name not in manifest["files"]:
        raise TmacError(f"{folder} was exported for {manifest['system']}, so it runs only in an app that links it")
    binary = _present(folder / name).read_bytes()
    _require_match(folder / name, checksum(binary), manifest["files"][name])
    return binary


def loadable_files(folder: Path) -> dict[str, bytes]:
    """The manifest and the shared library, by name."""
    shared = shared_name(manifest := read_manifest(folder))
    return {NAME: encode(manifest), shared: read_binary(folder, manifest, shared)}


def check_files(folder: Path, manifest: dict[str, Any]) -> None:
    for name, expected in manifest["files"].items():
        _require_match(folder / name, file_checksum(_present(folder / name)), expected)


def _present(path: Path) -> Path:
    if not path.is_file():
        raise TmacError(f"{path} is missing: export the bundle again")
    return path


def _require_match(path: Path, found: str, expected: str) -> None:
    if found != expected:
        raise TmacError(f"{path} is truncated, edited or from another export than its {NAME}: export the bundle again")
