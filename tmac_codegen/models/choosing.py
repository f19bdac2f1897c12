"""Chooses the model among a folder's files, by their names."""

import re
from pathlib import PurePosixPath

from ..runtime import TmacError
from .folders import INDEX, Folder, parts

SUFFIXES = (".gguf", ".safetensors", ".onnx", INDEX)
_PICKLES = (".bin", ".pt", ".pth", ".ckpt")

# A GGUF model is often published with companions: vision projectors, importance matrices and draft heads.
_DRAFT = "mtp|dflash|eagle3|dspark|draft"
_COMPANION = re.compile(rf"(mmproj|projector|(^|/)({_DRAFT})[-_./]).*gguf$", re.IGNORECASE)
# A whole model's name may have these words too, to say that it has a draft head, or how it was quantised.
_PERHAPS_COMPANION = re.compile(rf"(?<![a-z])(imatrix|{_DRAFT})(?![a-z])[^/]*\.gguf$", re.IGNORECASE)


def is_model(name: str) -> bool:
    return name.lower().endswith(SUFFIXES) and not re.search(r"(^|/)(\.[^/]*|imatrix[^/]*\.gguf)$", name)


def listing(folder: Folder, names: list[str]) -> str:
    models = sorted({parts(name)[0] for name in names if is_model(name)})
    return "".join(f"\n  {folder.label}/{name}" for name in models) or " none"


def choose(folder: Folder, names: list[str], tag: str | None) -> tuple[Folder, str]:
    """The model's own folder, and the name of its main file. `tag` names one of several GGUF files, as in Q4_K_M."""
    models = sorted(filter(is_model, names))
    if not models:
        pickled = any(name.endswith(_PICKLES) for name in names)
        advice = ": pickled weights are never loaded, so convert them to safetensors" if pickled else ""
        raise TmacError(f"{folder.label} holds no .gguf, .safetensors or .onnx file{advice}")
    chosen = PurePosixPath(
        _tagged(folder, models, tag) if tag else _only(folder, _without_companions(models) or models)
    )
    return folder.below(chosen.parent), chosen.name


def _without_companions(names: list[str]) -> list[str]:
    names = [name for name in names if not _COMPANION.search(name)]
    return [name for name in names if not _PERHAPS_COMPANION.search(name)] or names


def _tagged(folder: Folder, models: list[str], tag: str) -> str:
    """The first GGUF model, nearest the top, that has the tag as a whole word, so that F16 is not BF16."""
    word = re.compile(rf"(^|[-./]){re.escape(tag)}[.-]", re.IGNORECASE)
    ggufs = _without_companions([name for name in models if name.endswith(".gguf")])
    if tagged := list(filter(word.search, ggufs)):
        return min(tagged, key=lambda name: name.count("/"))
    raise TmacError(
        f"{folder.label} has no GGUF file with {tag} in its name, projectors and draft heads apart. "
        f"Name one of its files:{listing(folder, models)}"
    )


def _only(folder: Folder, models: list[str]) -> str:
    """The one model nearest the top. Subfolders often hold conversions of it."""
    depth = min(name.count("/") for name in models)
    nearest = {name for name in models if name.count("/") == depth}
    candidates = {name for name in nearest if not _is_safetensors(name)}
    for parent in {PurePosixPath(name).parent for name in nearest}:
        own = {PurePosixPath(name).name for name in nearest - candidates if PurePosixPath(name).parent == parent}
        candidates |= {str(parent / name) for name in _checkpoints(folder.below(parent), own)}
    firsts = sorted({parts(name)[0] for name in candidates or nearest})  # a lone index reports its missing shards
    if len(firsts) > 1:
        raise TmacError(f"{folder.label} holds several models. Name one of them:{listing(folder, firsts)}")
    return firsts[0]


def _is_safetensors(name: str) -> bool:
    return name.lower().endswith((".safetensors", INDEX))


def _checkpoints(folder: Folder, names: set[str]) -> set[str]:
    """The main files among one folder's safetensors.

    As in transformers, a checkpoint named `model` wins over anything beside it, such as an adapter or a draft head.
    """
    indexes = {name: set(folder.read_index(name).values()) for name in names if name.lower().endswith(INDEX)}
    if "model.safetensors" in names:
        shards = indexes.get(f"model{INDEX}", set())
        is_a_shard = "model.safetensors" in shards and all(map(folder.has, shards))
        return {f"model{INDEX}" if is_a_shard else "model.safetensors"}
    # Converters often copy the original model's index along with its configs, and none of its shards is then here.
    current = {name for name, shards in indexes.items() if any(map(folder.has, shards))}
    files = names.difference(indexes, *(indexes[name] for name in current))
    usual = current & {f"model{INDEX}"} or {name for name in files if re.match(r"model-[0-9]{5}-of-", name)}
    return usual or current | files
