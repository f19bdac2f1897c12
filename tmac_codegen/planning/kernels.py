"""A kernel: one definition, scheduled for one target."""

import functools
import inspect
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, TypeVar

from ..compiler import estimating
from ..compiler.lowering import Module, lower
from ..compiler.mistakes import describe
from ..compiler.sampling import Decisions, Sampled
from ..compiler.scheduling import Scheduler
from ..definitions.definition import Definition
from ..definitions.resuming import resumable
from ..definitions.types import PrimFunc
from ..knobs import Knobs
from ..machines.target import architecture
from ..runtime.errors import TmacError
from ..runtime.layout import Layout
from ..schedule import PRECOMPUTE_PREFIX, Schedule
from ..storage.cache import cached
from ..storage.home import digest
from ..targets import Target
from .records import source_of

Result = TypeVar("Result")
_NONE = Knobs()


@dataclass(frozen=True)
class Kernel:
    """An accumulate with these knobs or, with none, the precompute."""

    target: Target
    schedule: Schedule
    layout: Layout
    knobs: Knobs | None = None
    precompute_knobs: Knobs = _NONE  # of a precompute
    elastic: bool = False  # whether it takes one tile, of any number of tokens up to its own

    @property
    def key(self) -> str:
        """A digest of all that the compiler is given. It takes scheduling the kernel, but no compiling."""
        return _prepared(self).key

    @property
    def source(self) -> str:
        """What a tuning record knows this accumulate by: its machine code, and that of the kernels that run with it."""
        return source_of([_code_digest(self.precompute), _code_digest(self.plainest)], _code_digest(self))

    @property
    def precompute(self) -> "Kernel":
        if self.knobs is None:
            return self
        shared = {name: self.knobs[name] for name in self.schedule.precompute_knobs if name in self.knobs}
        return Kernel(self.target, self.schedule, self.layout, None, Knobs(**shared))

    @property
    def plainest(self) -> "Kernel":
        """It reads the same workspace."""
        knobs = self.schedule.plainest().but(**self.precompute.precompute_knobs)
        return Kernel(self.target, self.schedule, self.layout, knobs)

    @property
    def span_bytes(self) -> int:
        return self.precompute._with_knobs(self.schedule.span_bytes)(self.layout)

    def _with_knobs(self, method: Callable[..., Result]) -> Callable[..., Result]:
        """A method for the precompute, given those of its knobs that it has parameters for."""
        names = inspect.signature(method).parameters
        return functools.partial(method, **{name: v for name, v in self.precompute_knobs.items() if name in names})

    def symbol(self, prefix: str) -> str:
        """An object file sorts its names by their ends. So the key isn't last, or it would change `source`."""
        return f"{prefix}_{'accumulate' if self.knobs else 'precompute'}_{self.key[:12]}_kernel"

    def definition(self) -> Definition:
        if self.knobs is None:
            return self._with_knobs(self.schedule.define_precompute)(self.layout)
        whole = self.schedule.define_accumulate(self.layout, self.knobs)
        return resumable(whole) if self.knobs.get("panel_inputs") else whole

    def scheduled(self, definition: Definition) -> PrimFunc:
        return self._scheduler(definition).function()

    def samples(self) -> dict[str, Sampled]:
        """The choices that the schedule leaves open as it makes this kernel."""
        with self.blaming_the_schedule():
            return self._scheduler(self.definition()).decisions.met

    def _scheduler(self, definition: Definition) -> Scheduler:
        decisions = Decisions(self.knobs) if self.knobs else Decisions(self.precompute_knobs, PRECOMPUTE_PREFIX)
        sch = Scheduler(definition.function(), self.target.emulated, decisions)
        if self.knobs is None:
            self._with_knobs(self.schedule.on(self.target).precompute)(sch, self.layout)
        else:
            self.schedule.on(self.target).accumulate(sch, self.layout, self.knobs)
        return sch

    def module(self, prefix: str) -> Module:
        definition, function, _ = _prepared(self)
        with self.blaming_the_schedule():
            tokens = self.knobs["tokens"] if self.knobs else 1
            return lower(definition, function, self.symbol(prefix), self.target, tokens, self.elastic)

    @property
    def constants(self) -> bytes:
        return _prepared(self).definition.constants

    def estimate(self) -> estimating.Estimate:
        assert self.knobs
        weights = self.layout.rows * self.layout.inputs * self.knobs["streams"] * self.knobs["tokens"]
        return estimating.estimate(self.module("tmac"), weights, self.target)

    @contextmanager
    def blaming_the_schedule(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            part = f"accumulate with {self.knobs}" if self.knobs else "precompute"
            path = inspect.getfile(type(self.schedule))
            code = getattr(self.schedule.accumulate if self.knobs else self.schedule.precompute, "__code__", None)
            cause = describe(error, path, code.co_firstlineno if code and code.co_filename == path else None)
            format = self.layout.format.label
            raise TmacError(f"{self.schedule.name} can't build the {part} for {format}: {cause}") from error

    def object(self, prefix: str) -> bytes:
        return cached(lambda: object_code(self._within_stack(self.module(prefix))), prefix, self.key, self._most_stack)

    @property
    def builds(self) -> bool:
        """Whether it compiles for Linux, so that every system gets the same plan."""
        try:
            return bool(_code_digest(self))
        except TmacError:
            return False

    @property
    def _most_stack(self) -> int:
        is_checked = self.knobs and self.knobs["tokens"] > 1 and not self.target.emulated
        return self.schedule.most_stack if is_checked else 0

    def _within_stack(self, module: Module) -> Module:
        """Only the assembly tells, since LLVM keeps what it takes out of the loops on the stack."""
        most = self._most_stack
        if most and (taken := architecture(self.target.arch).frame(module.inspect_source("asm"))) > most:
            raise TmacError(
                f"{self.schedule.name} with {self.knobs} takes {taken / 1024:.0f} KB of stack for "
                f"{self.layout.format.label}, and may take {most >> 10}: give it fewer streams or tokens"
            )
        return module


class _Prepared(NamedTuple):
    definition: Definition
    function: PrimFunc
    key: str


@functools.lru_cache(1024)
def _prepared(kernel: Kernel) -> _Prepared:
    with kernel.blaming_the_schedule():
        definition = kernel.definition()
        function = kernel.scheduled(definition)
    views = [(view.pointer, str(view.offset), *map(str, view.strides)) for view in definition.views]
    program = function.script(show_meta=True), list(definition.pointers), views, definition.constants
    target = kernel.target
    machine = target.name, target.triple, target.cpu, target.attributes, target.emulated
    flags = architecture(target.arch).llvm_flags
    # A library's tables describe a kernel by its knobs too. The panel is the driver's alone.
    role = kernel.schedule.name, kernel.layout.id, kernel.knobs and kernel.knobs.but(panel=0, panel_inputs=0)
    return _Prepared(definition, function, digest(program, machine, flags, role, kernel.elastic))


def _code_digest(kernel: Kernel) -> str:
    """Of the code for Linux, without its name, so that results found on one system serve the others."""
    kernel = replace(kernel, target=replace(kernel.target, system="linux"))
    return digest(kernel.object("tmac").replace(kernel.symbol("tmac").encode(), b""))


def object_code(module: Module) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.o")
        module.write_to_file(str(path), "o")
        return path.read_bytes()
