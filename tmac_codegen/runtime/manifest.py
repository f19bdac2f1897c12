"""`kernels.json`: what a bundle holds, and the checksums that tie it to the bundle's code."""

import hashlib
import json
from pathlib import Path
from typing import Any

from .errors import TmacError

NAME = "kernels.json"
VERSION = 1


def library_names(name: str, triple: str) -> tuple[str, str]:
    """Of the static library and the shared one."""
    if "windows" in triple:
        return f"{name}.lib", f"{name}.dll"
    return f"lib{name}.a", f"lib{name}.{'dylib' if 'macos' in triple else 'so'}"


def shared_name(manifest: dict[str, Any]) -> str:
    return library_names(manifest["name"], manifest["system"])[1]


def checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def seal(content: dict[str, Any]) -> dict[str, Any]:
    """Adds a checksum of the values, which reformatting the text doesn't change."""
    values = {key: value for key, value in content.items() if key != "checksum"}
    return values | {"checksum": checksum(json.dumps(values, sort_keys=True).encode())}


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
    path = folder / name
    if not path.is_file():
        raise TmacError(f"{path} is missing: export the bundle again")
    binary = path.read_bytes()
    if checksum(binary) != manifest["files"][name]:
        raise TmacError(f"{path} is truncated, edited or from another export than its {NAME}: export the bundle again")
    return binary
