"""Finds a model's files, in a folder or in a Hugging Face repository. A file is downloaded when it is asked for."""

import os
import re
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote

from ..runtime import TmacError
from .choosing import SUFFIXES, choose, is_model, listing
from .folders import Folder
from .tensors import blame

# A revision has no slash, but for the hub's own kinds. In any other, a slash is written %2F.
_HUB_ID = re.compile(
    r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>refs/pr/[0-9]+|refs/convert/[\w.-]+|[^/:]+))?(/(?P<inside>.*))?",
    re.ASCII,
)
_TAGGED = re.compile(r"(?P<place>.+):(?P<tag>[\w.-]+)", re.ASCII | re.DOTALL)
_is_file, _is_folder = os.path.isfile, os.path.isdir  # Path's methods raise on a name that is too long


def locate(source: str | os.PathLike[str]) -> tuple[Folder, str]:
    """The folder that holds the model, and the name of its main file."""
    path = Path(os.path.expanduser(source))  # noqa: PTH111 (Path's raises on an unknown user)
    if _is_file(path):
        return _local(path.parent), path.name
    if _is_folder(path) and os.fspath(source):
        return _in_folder(path, None)
    if isinstance(source, str):
        tagged = _TAGGED.fullmatch(source)
        place, tag = (tagged["place"], tagged["tag"]) if tagged else (source, None)
        if tag and _is_folder(path := Path(os.path.expanduser(place))):  # noqa: PTH111
            return _in_folder(path, tag)
        found = _HUB_ID.fullmatch(place)
        if found and not found["repo"].lower().endswith(SUFFIXES):
            return _in_repository(found["repo"], found["revision"], PurePosixPath(found["inside"] or ""), tag)
    raise TmacError(f"{os.fspath(source)!r} is not a file, a folder or a Hugging Face id (owner/repo)")


def _local(path: Path) -> Folder:
    return Folder(str(path), lambda name: _is_file(path / name), lambda name: path / name)


def _in_folder(path: Path, tag: str | None) -> tuple[Folder, str]:
    with blame(path):
        if path.resolve().name.startswith("models--") and _is_folder(path / "snapshots"):
            path = _snapshot(path)
        names = [file.name for file in path.iterdir() if _is_file(file)]
        if tag or not any(map(is_model, names)):
            names += [file.relative_to(path).as_posix() for file in path.glob("[!.]*/*") if _is_file(file)]
    return choose(_local(path), names, tag)


def _snapshot(cached: Path) -> Path:
    """The Hugging Face cache has a folder for each revision of a repository, and `refs/main` names the current one."""
    snapshots = {folder.name: folder for folder in sorted((cached / "snapshots").iterdir()) if _is_folder(folder)}
    main = cached / "refs" / "main"
    if _is_file(main) and (current := main.read_text("ascii", "replace").strip()) in snapshots:
        return snapshots[current]
    if len(snapshots) != 1:
        choices = "".join(f"\n  {folder}" for folder in snapshots.values()) or " none"
        raise TmacError(f"it has no snapshot of the main branch. Name one of its snapshots:{choices}")
    return snapshots.popitem()[1]


def _in_repository(repo: str, revision: str | None, inside: PurePosixPath, tag: str | None) -> tuple[Folder, str]:
    import huggingface_hub.constants  # slow to import, and not needed for local files

    label = f"{repo}@{revision}" if revision else repo

    def ask(call: Callable[..., Any], *arguments: str, **options: Any) -> Any:
        try:
            return call(repo, *arguments, revision=revision and unquote(revision), **options)
        except Exception as error:  # The hub's errors and its HTTP client's have no other base in common.
            cause = " ".join(str(error).split())
            raise TmacError(f"{label} is no file or folder here, and Hugging Face did not supply it: {cause}") from None

    if huggingface_hub.constants.HF_HUB_OFFLINE:
        # Asking for no file accepts a snapshot that has only some, as ours do.
        snapshot = Path(ask(huggingface_hub.snapshot_download, ignore_patterns="*"))
        names = [file.relative_to(snapshot).as_posix() for file in snapshot.rglob("*") if _is_file(file)]
    else:
        names = ask(huggingface_hub.list_repo_files)
    folder = Folder(label, set(names).__contains__, lambda name: Path(ask(huggingface_hub.hf_hub_download, name)))
    if str(inside) in names and not tag:
        return folder.below(inside.parent), inside.name
    below = [str(name.relative_to(inside)) for name in map(PurePosixPath, names) if name.is_relative_to(inside)]
    if not below:
        raise TmacError(f"{label} has no {str(inside)!r}. Its models:{listing(folder, names)}")
    return choose(folder.below(inside), below, tag)
