"""Tuning records: an append-only log with one JSON object on each line, in a folder for each CPU."""

import dataclasses
import importlib.resources
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from ..knobs import AnyProblem, AttentionProblem, Knobs, Problem
from ..runtime.errors import TmacError
from ..runtime.formats import Format
from ..storage.home import digest, records_folder
from ..workloads import Workload
from ..workloads.attention import Attention

VERSION = 4  # the latest. A record has the least that its format needs.
LOG_NAME = "trials.jsonl"

# "best" is the winner of a retiming. Only those are applied: a single trial may just have been lucky.
# "layout" repeats a winner, to say that its layout is the one chosen for its format.
Status = Literal["ok", "best", "layout", "wrong", "crashed", "timeout", "unbuildable"]


@dataclass(frozen=True)
class Record:
    cpu: str
    target: str
    problem: Any  # a Problem, or an AttentionProblem
    layout: str
    schedule: str
    source: str  # digests of the code that ran, from `source_of`. Empty if it could not be built.
    knobs: Knobs
    status: Status
    seconds: float | None = None
    heuristic_seconds: float | None = None  # timed in turn with it, so that the ratio cancels the machine's drift
    predicted: float | None = None  # the ratio that the model expected
    detail: str = ""
    time: str = ""
    pinned: str = ""  # the knobs that the search was held to. Its winner applies only under the same pins.
    read_limit: float | None = None  # GB/s, beside a winner
    baseline: str = ""  # a digest of the heuristic's code and knobs
    peak: float | None = None  # Gop/s of the byte dot product, beside the winner for a batch
    compared: str = ""  # the names of the layouts that a layout was chosen from

    @property
    def ratio(self) -> float | None:
        """Its time as a share of the heuristic's."""
        return self.seconds / self.heuristic_seconds if self.seconds and self.heuristic_seconds else None

    def to_json(self) -> dict[str, Any]:
        workload = self.problem.workload
        if isinstance(workload, Attention):
            problem = {"attention": str(workload), "context": self.problem.context}
        else:
            problem = {"format": str(workload.format), "outputs": workload.outputs, "inputs": workload.inputs}
        problem |= {"batch": self.problem.batch, "threads": self.problem.threads}
        return {
            "version": workload.format.version,
            **problem,
            **{name: getattr(self, name) for name in _PLAIN},
            "knobs": {**self.knobs},
        }

    @staticmethod
    def from_json(data: dict[str, Any]) -> "Record":
        data = {"pinned": "", "read_limit": None, "baseline": "", "peak": None, "compared": ""} | data
        sizes = ("context",) if "attention" in data else ("outputs", "inputs")
        counts = [data[name] for name in (*sizes, "batch", "threads")]
        times = [
            data[name] for name in ("seconds", "heuristic_seconds", "read_limit", "peak") if data[name] is not None
        ]
        if not (
            all(type(value) is int for value in (*counts, *data["knobs"].values()))
            and isinstance(data["predicted"], float | int | None)
            and all(0 < value < 1e12 for value in (*counts, *times))
            and all(isinstance(data[name], str) for name in _TEXT)
        ):
            raise ValueError("a value has the wrong type or range")
        problem: AnyProblem
        if "attention" in data:
            problem = AttentionProblem(
                Attention.parse(data["attention"]), data["batch"], data["threads"], data["context"]
            )
        else:
            problem = Problem(Workload(Format.parse(data["format"], any_grid=True), *counts[:2]), *counts[2:])
        return Record(problem=problem, knobs=Knobs(**data["knobs"]), **{name: data[name] for name in _PLAIN})


_PLAIN = [field.name for field in dataclasses.fields(Record) if field.name not in ("problem", "knobs")]
_TEXT = "cpu", "target", "layout", "schedule", "source", "status", "time", "pinned", "detail", "baseline", "compared"


def source_of(shared: Sequence[str], own: str) -> str:
    """From digests of the kernels that all of a schedule's candidates share, and of one candidate's own."""
    return f"{digest(*shared)[:12]}-{own[:12]}"


def shared_part(source: str) -> str:
    return source.partition("-")[0]


def log_path(cpu: str) -> Path:
    return records_folder() / cpu / LOG_NAME


def user_logs() -> list[Path]:
    return _logs(records_folder())


def shipped_logs() -> list[Path]:
    return _logs(Path(str(importlib.resources.files("tmac_tuned_configs"))))


def _logs(folder: Path) -> list[Path]:
    """Hidden files are no logs: macOS and editors leave them beside the real ones."""
    return sorted(folder.glob("*/[!.]*.jsonl"))


def read_log(path: Path) -> Iterator[Record]:
    """Every whole line. A line that a crash or a full disk tore is passed over."""
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                data = json.loads(line.rstrip(b"\r\n\0").decode("utf-8-sig"))
            except (ValueError, RecursionError):
                if _is_torn(line):
                    continue
                raise TmacError(f"{path}, line {number}, is not a line of UTF-8 JSON: mend or delete it") from None
            try:
                if data["version"] > VERSION:
                    raise ValueError(f"its format version is {data['version']}, so it needs a later tmac-codegen")
                yield Record.from_json(data)
            except (ValueError, LookupError, TypeError, AttributeError) as error:
                cause = f"it lacks {error}" if isinstance(error, KeyError) else error
                raise TmacError(f"{path}, line {number}, is not a tuning record ({cause}): mend or delete it") from None


def _is_torn(line: bytes) -> bool:
    """Whether it is only the start of a record. A whole one with a slip in or after it would be lost in silence."""
    text = line.decode("utf-8-sig", "replace").strip(" \t\r\n\0")
    try:
        json.JSONDecoder().raw_decode(text)
    except json.JSONDecodeError as error:
        ran_out = error.msg.startswith("Unterminated string") or "}" not in text[error.pos :]
        return ran_out and text[:1] in ("{", "")
    except (ValueError, RecursionError):  # a number or a nesting past Python's limits, which no record has
        pass
    return False


def append(path: Path, record: Record) -> None:
    """One write in append mode, so that two processes' lines don't mix."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a+b") as file:
        file.seek(max(0, file.tell() - 1))
        torn = file.read()[-1:] not in (b"", b"\n")
        file.write(b"\n" * torn + json.dumps(record.to_json(), separators=(",", ":")).encode() + b"\n")
