"""A survey's folder of results: what may be in it, and whether a contributed one is sound.

It holds only the fields of `_SHAPE`. So nothing that names a person, a file or one device is written or accepted.
"""

import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from ..planning import records
from ..planning.records import Record
from ..runtime.errors import TmacError
from ..runtime.files import replacing
from ..targets import TARGETS
from ..workloads import Workload

VERSION = 1
NAME, WINNERS = "survey.json", "survey.jsonl"


class _Optional(NamedTuple):
    shape: Any


class _Each(NamedTuple):
    """A mapping whose keys match a pattern."""

    key: str
    shape: Any


# A string is a pattern. None admits a path, an address, or a character that Markdown or HTML would act on.
_WORD = r"[A-Za-z0-9][\w.+-]{0,79}"
_PHRASE = r"[\w ().,:;%'=+?-]{1,400}"
_SHARE = r"(?:[\w ().,:;%'-]|(?<=\w)/(?=[0-9A-Z])){1,1000}"  # as in "attention over 64/64:F16/F16"
_SPEEDS = {"decoding_tokens_per_second": float, "prompt_tokens_per_second": float}
_COLUMN = _SPEEDS | {"load_seconds": float, "peak_bytes": float, "contexts": _Each(r"[0-9]{1,9}", _SPEEDS)}
_COLUMN |= dict.fromkeys(("kl_divergence", "perplexity", "joules_per_token"), _Optional(float))
_TIMING = {"name": _PHRASE, "seconds": float, "ratio": float, "share_of_limit": float, "nmse": float}
_SHAPE = {
    "format_version": int,
    "release": _WORD,
    "date": r"[0-9]{4}-[0-9]{2}-[0-9]{2}",
    "cpu": r"[a-z0-9][a-z0-9-]{0,99}",
    "system": _WORD,
    "target": _WORD,
    "checks": int,
    "layers": [
        {
            "workload": r"[\w:.+-]{1,80}",
            "name": _WORD,
            "batch": int,
            "threads": int,
            "read_limit": float,
            "peak": _Optional(float),
            "ours": _TIMING | {"share_of_peak": _Optional(float)},
            "peers": {"llama.cpp": _Optional(_TIMING)},
        }
    ],
    "model": {
        "model_type": _PHRASE,
        "baseline": {"version": _PHRASE, "instruction_sets": _Optional([_WORD]), "lacks": [_WORD]},
        **dict.fromkeys(("threads", "prompt", "tokens", "rounds"), int),
        "cache": r"\w{1,16}(/\w{1,16})?",
        "columns": {"stock": _COLUMN, "tmac": _COLUMN},
        "energy_source": _Optional(_PHRASE),
        "notes": [_SHARE],
    },
}


@dataclass(frozen=True)
class Results:
    figures: dict[str, Any]  # as `_SHAPE` has them
    winners: list[Record]

    @staticmethod
    def of(figures: Mapping[str, Any], winners: Sequence[Record]) -> "Results":
        """Whatever else is among the figures is left out, and so is a note that might name a file."""
        notes = [note for note in figures["model"]["notes"] if note.startswith("tmac: ") and re.fullmatch(_SHARE, note)]
        model = figures["model"] | {"notes": notes}
        whole = json.loads(json.dumps({**figures, "model": model, "format_version": VERSION}))
        return Results(_conforming(whole, _SHAPE, "results", False), [without_detail(each) for each in winners])

    def write(self, parent: Path) -> Path:
        (folder := parent / str(self.figures["cpu"])).mkdir(parents=True, exist_ok=True)
        with replacing(folder / WINNERS) as file:
            file.writelines(json.dumps(each.to_json(), separators=(",", ":")).encode() + b"\n" for each in self.winners)
        with replacing(folder / NAME) as file:
            file.write(json.dumps(self.figures, indent=1).encode() + b"\n")
        return folder

    @staticmethod
    def read(folder: Path) -> "Results":
        """Raises an error that names the first thing wrong with a folder."""
        path = folder / NAME
        try:
            found = json.loads(path.read_bytes())
            if (version := found["format_version"]) > VERSION:
                raise TmacError(f"its format version is {version}, so it needs a later tmac-codegen")
            results = Results(_conforming(found, _SHAPE, "results", True), list(records.read_log(folder / WINNERS)))
            results._require_sense(folder.resolve().name)
        except FileNotFoundError as error:
            raise TmacError(f"{folder} has no {Path(error.filename).name}, which `tmac survey` writes") from None
        except TmacError as error:
            raise TmacError(f"{path} is not valid: {error}") from None
        except (ValueError, RecursionError, LookupError, TypeError) as error:
            raise TmacError(f"{path} is not the JSON that `tmac survey` writes ({error})") from None
        return results

    def _require_sense(self, name: str) -> None:
        cpu, target = self.figures["cpu"], self.figures["target"]
        if cpu != name:
            raise TmacError(f"it is for {cpu}, so its folder must have that name")
        if target not in TARGETS:
            raise TmacError(f"{target} is not a target")
        if not self.figures["layers"]:
            raise TmacError("it has no layers")
        for layer in self.figures["layers"]:
            Workload.parse(layer["workload"])
        for number, record in enumerate(self.winners, 1):
            texts = record.layout, record.schedule, record.source, record.baseline, record.time, record.compared
            is_plain = all(re.fullmatch(f"({_PHRASE})?", text) for text in (*texts, *record.knobs))
            if (record.cpu, record.target, record.status, record.pinned) != (cpu, target, "best", ""):
                raise TmacError(f"record {number} of {WINNERS} is no winner for {cpu} and {target}")
            if record.detail or not is_plain:
                raise TmacError(f"record {number} of {WINNERS} holds free text")


def without_detail(record: Record) -> Record:
    """A failure's text may have a path in it."""
    return replace(record, detail="")


def _conforming(value: Any, shape: Any, where: str, is_strict: bool) -> Any:
    """The value, with only the fields of the shape. If `is_strict`, it must have no others."""
    if isinstance(shape, _Optional):
        return None if value is None else _conforming(value, shape.shape, where, is_strict)
    if isinstance(shape, _Each) and isinstance(value, dict):
        shape = {_conforming(key, shape.key, f"a key of {where}", is_strict): shape.shape for key in value}
    if isinstance(shape, dict) and isinstance(value, dict):
        if missing := shape.keys() - value.keys():
            raise TmacError(f"{where} lacks {min(missing)}")
        if is_strict and (others := value.keys() - shape.keys()):
            raise TmacError(f"{where} has the unknown field {min(others)!r}")
        return {key: _conforming(value[key], own, f"{where}.{key}", is_strict) for key, own in shape.items()}
    if isinstance(shape, list) and isinstance(value, list):
        return [_conforming(each, shape[0], f"{where}[{at}]", is_strict) for at, each in enumerate(value)]
    if isinstance(shape, str) and isinstance(value, str) and re.fullmatch(shape, value, re.ASCII):
        return value
    if shape is int and type(value) is int and value > 0:
        return value
    # A divergence of nothing can round to just under 0.
    if shape is float and type(value) in (int, float) and -1e-9 < value < math.inf:
        return value
    raise TmacError(f"{where} can't be {value!r:.80}")
