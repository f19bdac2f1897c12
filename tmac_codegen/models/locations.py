"""Finds a model's files, in a folder or in a Hugging Face repository. A file is downloaded when it is asked for."""

import json
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

from ..runtime import TmacError
from .tensors import blame

INDEX = ".safetensors.index.json"
_SUFFIXES = (".gguf", ".safetensors", ".onnx", INDEX)
_PICKLES = (".bin", ".pt", ".pth", ".ckpt")
_PART = re.compile(r"(?P<stem>.*)-[0-9]{5}-of-(?P<count>[0-9]{5})(?P<suffix>\.gguf|\.safetensors)")
_HUB_ID = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(/(?P<inside>.*))?", re.ASCII)


@dataclass(frozen=True)
class Folder:
    label: str
    has: Callable[[str], bool]
    fetch: Callable[[str], Path]

    def file(self, name: str) -> Path:
        """A file that the model needs. The name may come from an index, so it is not trusted.

        The test is on the name alone: links are followed, because the Hugging Face cache is made of them.
        """
        path = PureWindowsPath(name)  # which knows both kinds of separator
        if path.anchor or ".." in path.parts:
            raise TmacError(f"{self.label}: the model refers to {name!r}, which is outside its folder")
        if not self.has(name):
            raise TmacError(f"{self.label}: the model needs the file {name!r}, which is missing")
        return self.fetch(name)

    def below(self, folder: PurePosixPath) -> "Folder":
        return Folder(
            f"{self.label}/{folder}" if folder.parts else self.label,
            lambda name: self.has(str(folder / name)),
            lambda name: self.fetch(str(folder / name)),
        )

    def read_json(self, name: str) -> dict[str, Any]:
        file = self.file(name)
        with blame(file):
            try:
                value = json.loads(file.read_bytes())
            except (ValueError, RecursionError) as error:
                raise TmacError(f"this is not valid JSON: {error}") from None
            if not isinstance(value, dict):
                raise TmacError("this must hold a JSON object")
        return value

    def read_index(self, name: str) -> dict[str, str]:
        """Tensor name -> its shard."""
        shards = self.read_json(name).get("weight_map")
        if not isinstance(shards, dict) or not shards or not all(isinstance(file, str) for file in shards.values()):
            raise TmacError(f"{self.file(name)}: 'weight_map' must give the file of each tensor")
        return shards


def parts(name: str) -> list[str]:
    """All the files of a set such as model-00001-of-00003.gguf, from any one of them."""
    found = _PART.fullmatch(name)
    if not found or not int(found["count"]):
        return [name]
    count = found["count"]
    return [f"{found['stem']}-{part + 1:05}-of-{count}{found['suffix']}" for part in range(int(count))]


def locate(source: str | os.PathLike[str]) -> tuple[Folder, str]:
    """The folder that holds the model, and the name of its main file."""
    path = Path(os.path.expanduser(source))  # noqa: PTH111 (Path's raises on an unknown user)
    if _is_file(path):
        return _local(path.parent), path.name
    if os.path.isdir(path) and os.fspath(source):  # noqa: PTH112
        with blame(path):
            names = [file.name for file in path.iterdir() if _is_file(file)]
            if not any(map(_is_model, names)):
                names += [file.relative_to(path).as_posix() for file in path.glob("[!.]*/*") if _is_file(file)]
        return _choose(_local(path), names)
    found = _HUB_ID.fullmatch(source) if isinstance(source, str) else None
    if not found or found["repo"].lower().endswith(_SUFFIXES):
        raise TmacError(f"{os.fspath(source)!r} is not a file, a folder or a Hugging Face id (owner/repo)")
    folder, names = _repository(found["repo"])
    inside = PurePosixPath(found["inside"] or "")
    if str(inside) in names:
        return folder.below(inside.parent), inside.name
    below = [str(name.relative_to(inside)) for name in map(PurePosixPath, names) if name.is_relative_to(inside)]
    if not below:
        raise TmacError(f"{folder.label} has no {str(inside)!r}. Its models:{_listing(folder, names)}")
    return _choose(folder.below(inside), below)


def _is_file(path: Path) -> bool:
    return os.path.isfile(path)  # noqa: PTH113 (Path's raises on a name that is too long)


def _is_model(name: str) -> bool:
    """An importance matrix is kept as GGUF, beside the models that were made with it."""
    return name.lower().endswith(_SUFFIXES) and not re.search(r"(^|/)(\.[^/]*|imatrix[^/]*\.gguf)$", name)


def _local(path: Path) -> Folder:
    return Folder(str(path), lambda name: _is_file(path / name), lambda name: path / name)


def _repository(repo: str) -> tuple[Folder, list[str]]:
    import huggingface_hub  # slow to import, and not needed for local files

    def ask(call: Callable[..., Any], *arguments: str) -> Any:
        try:
            return call(repo, *arguments)
        except Exception as error:  # The hub's errors and its HTTP client's have no other base in common.
            cause = " ".join(str(error).split())
            raise TmacError(f"{repo} is no file or folder here, and Hugging Face did not supply it: {cause}") from None

    names: list[str] = ask(huggingface_hub.list_repo_files)
    return Folder(repo, names.__contains__, lambda name: Path(ask(huggingface_hub.hf_hub_download, name))), names


def _listing(folder: Folder, names: list[str]) -> str:
    models = sorted({parts(name)[0] for name in names if _is_model(name)})
    return "".join(f"\n  {folder.label}/{name}" for name in models) or " none"


def _choose(folder: Folder, names: list[str]) -> tuple[Folder, str]:
    """The one model nearest the top. Subfolders often hold conversions of it."""
    models = [name for name in names if _is_model(name)]
    if not models:
        pickled = any(name.endswith(_PICKLES) for name in names)
        advice = ": pickled weights are never loaded, so convert them to safetensors" if pickled else ""
        raise TmacError(f"{folder.label} holds no .gguf, .safetensors or .onnx file{advice}")
    depth = min(name.count("/") for name in models)
    nearest = {name for name in models if name.count("/") == depth}
    for index in [name for name in nearest if name.lower().endswith(INDEX)]:
        nearest -= {str(PurePosixPath(index).parent / shard) for shard in folder.read_index(index).values()} - {index}
    candidates = sorted({parts(name)[0] for name in nearest})
    if len(candidates) > 1:
        raise TmacError(f"{folder.label} holds several models. Name one of them:{_listing(folder, candidates)}")
    chosen = PurePosixPath(candidates[0])
    return folder.below(chosen.parent), chosen.name
