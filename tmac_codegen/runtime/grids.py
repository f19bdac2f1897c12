"""Grids: formats in which neighbouring codes are chosen together, from a list of allowed runs."""

import hashlib
import re
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .errors import TmacError

MOST_ENTRIES = 1 << 16
_RUNS = 1, 2, 4, 8, 16
_FLAG_RUNS = 0, 1, 2, 4, 8, 16, 32, 64, 128

# Kernels, caches and bundles know a grid by its name, so a name ends in a digest of the contents. These few go without.
GGML_DIGESTS = {
    "iq1_s": "8c381fb57db5",
    "iq1_m": "05bd0f95b4dc",
    "iq2_xxs": "2cbffabbd116",
    "iq2_xs": "30bd1e6902d4",
    "iq2_s": "e4bb37bf2d2c",
    "iq3_xxs": "295e73a30a87",
    "iq3_s": "e60c1187cb1a",
    "ternary": "b62bc9942883",
}

KNOWN: dict[str, "Grid"] = {}  # by name, every grid that this process has made or loaded


@dataclass(frozen=True, order=True)
class Grid:
    """Each run of a row's codes is one of `entries`, apart from the codes' flags.

    entries: the allowed runs, all of one length. Their numbers are *levels*, from 0 to 15.
    values: a whole number for each code. A code stands for its value over `divisor`. With none, it stands for itself.
    flag_run: if not 0, a code's top bit is a *flag*, such as a sign, which so many neighbouring codes share.
    name: for the names of formats. A digest of the contents is added to it.

    A grid with a name and no entries stands for one that a tuning log names, and that this process hasn't met.
    """

    entries: tuple[tuple[int, ...], ...] = field(compare=False, repr=False)
    values: tuple[int, ...] = field(default=(), compare=False)
    divisor: int = field(default=1, compare=False)
    flag_run: int = field(default=0, compare=False)
    name: str = ""

    def __post_init__(self) -> None:
        if isinstance(self.entries, tuple) and not self.entries:
            return
        contents = {
            "entries": tuple(map(tuple, _whole_numbers("entries", self.entries, 2, 0, 15))),
            "values": tuple(_whole_numbers("values", self.values, 1, -127, 127)) if np.size(self.values) else (),
            "divisor": _whole_numbers("divisor", self.divisor, 0, 1, 1 << 24),
            "flag_run": _whole_numbers("flag_run", self.flag_run, 0, 0, max(_FLAG_RUNS)),
        }
        digest = hashlib.sha256(repr(tuple(contents.values())).encode()).hexdigest()[:12]
        for name, value in (contents | {"name": _full_name(self.name or "grid", digest)}).items():
            object.__setattr__(self, name, value)
        self._check()
        KNOWN.setdefault(self.name, self)

    @staticmethod
    def binary_coded(weights: ArrayLike, divisor: int = 1, name: str = "binary") -> "Grid":
        """A code's value is Σ ±weights[bit] / divisor, with + where its bit is set. Any code may follow any other."""
        sizes = _whole_numbers("weights", weights, 1, 1, 127)
        if len(sizes) > 4:
            raise TmacError(f"a binary-coded grid has at most 4 weights, not {len(sizes)}")
        codes = range(1 << len(sizes))
        values = [sum(size if code >> bit & 1 else -size for bit, size in enumerate(sizes)) for code in codes]
        return Grid(tuple((code,) for code in codes), tuple(values), divisor, name=name)

    def __bool__(self) -> bool:
        return bool(self.name)

    @property
    def run(self) -> int:
        return len(self.entries[0])

    @cached_property
    def levels(self) -> NDArray[np.uint8]:
        """The entries, as an array."""
        return np.array(self.entries, np.uint8)

    def codes(self, places: ArrayLike, flags: ArrayLike | None, bits: int) -> NDArray[np.uint8]:
        """(outputs, inputs) codes, from each run's place among the entries and a flag for each `flag_run` inputs."""
        levels = self.levels.take(np.asarray(places), 0)
        codes = levels.reshape(len(levels), -1)
        if self.flag_run:
            codes |= np.repeat(np.asarray(flags, np.uint8) << bits - 1, self.flag_run, 1)
        return codes

    def places(self, codes: NDArray[np.uint8], bits: int) -> NDArray[np.intp]:
        """The inverse, for whole runs of codes that are in the grid."""
        known = _keys(self.levels, self.run, bits).ravel()
        order = np.argsort(known)
        return order[np.searchsorted(known[order], _keys(self._levels_of(codes, bits), self.run, bits))]

    def fault(self, codes: NDArray[np.uint8], bits: int) -> str | None:
        """Why these (outputs, inputs) codes are not in the grid. A short last run need only start an entry."""
        levels, inputs = self._levels_of(codes, bits), codes.shape[1]
        whole, width = inputs - inputs % self.run, int(self.levels.max()).bit_length()
        if levels.max() >> width:
            return f"they have a level of {levels.max()}, and its greatest is {self.levels.max()}"
        for start, stop in ((0, whole), (whole, inputs)):
            if run := min(self.run, stop - start):
                held = np.isin(_keys(levels[:, start:stop], run, width), _keys(self.levels[:, :run], run, width))
                if not held.all():
                    row, first = np.argwhere(~held)[0] * (1, run) + (0, start)
                    return f"output {row} has the levels {levels[row, first : first + run].tolist()} from input {first}"
        if self.flag_run > 1:
            flags = codes >> bits - 1
            differs = flags != np.repeat(flags[:, :: self.flag_run], self.flag_run, 1)[:, :inputs]
            if differs.any():
                row, column = np.argwhere(differs)[0]
                return f"each {self.flag_run} codes share a flag, but that of output {row} changes at input {column}"
        return None

    def to_json(self) -> dict[str, Any]:
        entries = " ".join("".join(f"{level:x}" for level in entry) for entry in self.entries)
        numbers = {"values": list(self.values), "divisor": self.divisor, "flag_run": self.flag_run}
        return {"name": self.name, "entries": entries, **numbers}

    @staticmethod
    def from_json(data: dict[str, Any]) -> "Grid":
        entries = tuple(tuple(int(level, 16) for level in entry) for entry in data["entries"].split())
        return Grid(entries, data["values"], data["divisor"], data["flag_run"], data["name"])

    def _levels_of(self, codes: NDArray[np.uint8], bits: int) -> NDArray[np.uint8]:
        return codes & np.uint8((1 << bits - 1) - 1) if self.flag_run else codes

    def _check(self) -> None:
        if self.run not in _RUNS:
            raise TmacError(f"a grid's entries have 1, 2, 4, 8 or 16 levels, not {self.run}")
        if len(self.entries) > MOST_ENTRIES:
            raise TmacError(f"a grid has at most {MOST_ENTRIES} entries, not {len(self.entries)}")
        if repeats := len(self.entries) - len(set(self.entries)):
            raise TmacError(f"a grid's entries must all differ, and {repeats} of these repeat another")
        if self.flag_run not in _FLAG_RUNS:
            raise TmacError(f"a grid's flag_run is 0 or a power of two, not {self.flag_run}")
        if self.divisor != 1 and not self.values:
            raise TmacError("a grid's divisor divides its values, and this one has none")


def _whole_numbers(name: str, values: Any, dimensions: int, lowest: int, highest: int) -> Any:
    kind = ("a whole number", "a list of whole numbers", "equally long lists of whole numbers")[dimensions]
    refusal = TmacError(f"a grid's {name} must be {kind} from {lowest} to {highest}")
    try:
        array = np.asarray(values)
    except ValueError:
        raise refusal from None
    if array.dtype.kind not in "iu" or array.ndim != dimensions or not array.size:
        raise refusal
    if int(array.min()) < lowest or int(array.max()) > highest:
        raise refusal
    return array.tolist()


def _full_name(name: str, digest: str) -> str:
    if not isinstance(name, str) or not re.fullmatch(r"[a-z][a-z0-9_]{0,63}", name):
        raise TmacError(f"{name!r} can't name a grid: use small letters, digits and _, a letter first")
    return name if GGML_DIGESTS.get(name) == digest else f"{re.sub(r'_[0-9a-f]{12}$', '', name)[:50]}_{digest}"


def _keys(levels: NDArray[np.uint8], run: int, width: int) -> NDArray[Any]:
    """A number for each run along the rows, with `width` bits for each level."""
    width = min(width, 4)
    keys = np.zeros((len(levels), levels.shape[1] // run), np.min_scalar_type((1 << run * width) - 1))
    for place in range(run):
        keys <<= width
        keys |= levels[:, place::run]
    return keys


NO_GRID = Grid(())
