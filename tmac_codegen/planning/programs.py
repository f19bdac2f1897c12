"""What kernels of every kind share: a definition is scheduled, named after its digest, compiled and cached."""

import functools
import inspect
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from ..compiler.lowering import Module, lower
from ..compiler.mistakes import describe
from ..compiler.scheduling import Scheduler
from ..definitions.definition import Definition
from ..definitions.types import PrimFunc
from ..machines.target import architecture
from ..runtime.errors import TmacError
from ..storage.cache import cached
from ..storage.home import digest
from ..targets import Target


class Role(NamedTuple):
    """What a program is for."""

    name: str  # in its symbol
    identity: object  # whatever tells it from another with the same code
    schedule: object
    steps: Callable[..., None]  # the schedule's method that transforms it
    description: str  # for errors
    most_stack: int = 0  # bytes, or 0 for any
    tokens: int = 1
    elastic: bool = False


@dataclass(frozen=True)
class Program(ABC):
    target: Target

    @property
    @abstractmethod
    def role(self) -> Role: ...

    @abstractmethod
    def definition(self) -> Definition: ...

    @abstractmethod
    def scheduler(self, definition: Definition) -> Scheduler:
        """After the schedule's steps."""

    @property
    def prepared(self) -> "Prepared":
        return _prepared(self)

    @property
    def key(self) -> str:
        """A digest of its code's source, and of what it is for. It takes scheduling the kernel, but no compiling."""
        return self.prepared.key

    @property
    def constants(self) -> bytes:
        return self.prepared.definition.constants

    def symbol(self, prefix: str, key: str | None = None) -> str:
        """An object file sorts its names by their ends. So the key isn't last, or it would change `code_digest`."""
        return f"{prefix}_{self.role.name}_{(key or self.key)[:12]}_kernel"

    def scheduled(self, definition: Definition) -> PrimFunc:
        return self.scheduler(definition).function()

    def module(self, prefix: str, key: str | None = None) -> Module:
        prepared, symbol, role = self.prepared, self.symbol(prefix, key), self.role
        with self.blaming_the_schedule():
            return lower(prepared.definition, prepared.function, symbol, self.target, role.tokens, role.elastic)

    def object(self, prefix: str) -> bytes:
        """Many formats and schedules have some kernel's code in common. It is compiled once, and renamed for each."""
        key, most = self.prepared.code_key, 0 if self.target.emulated else self.role.most_stack
        shared = self.symbol(prefix, key)
        code = cached(lambda: self._within_stack(self.module(prefix, key), most), shared, key, most)
        return code.replace(shared.encode(), self.symbol(prefix).encode())

    @property
    def code_digest(self) -> str:
        """Of the code for Linux, without its name, so that results found on one system serve the others."""
        linux = replace(self, target=replace(self.target, system="linux"))
        return digest(linux.object("tmac").replace(linux.symbol("tmac").encode(), b""))

    @property
    def builds(self) -> bool:
        """Whether it compiles for Linux, so that every system gets the same plan."""
        try:
            return bool(self.code_digest)
        except TmacError:
            return False

    @contextmanager
    def blaming_the_schedule(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            path, code = inspect.getfile(type(self.role.schedule)), getattr(self.role.steps, "__code__", None)
            cause = describe(error, path, code.co_firstlineno if code and code.co_filename == path else None)
            raise self._refusal(cause) from error

    def _within_stack(self, module: Module, most: int) -> bytes:
        """Its object code. Only machine code tells, since LLVM keeps what it takes out of the loops on the stack."""
        code, arch = object_code(module), architecture(self.target.arch)
        if most and arch.most_frame(code) > most and (taken := arch.frame(module.inspect_source("asm"))) > most:
            raise self._refusal(f"it takes {taken / 1024:.0f} KB of stack, and may take {most >> 10}")
        return code

    def _refusal(self, cause: str) -> TmacError:
        return TmacError(f"{getattr(self.role.schedule, 'name', '')} can't build the {self.role.description}: {cause}")


class Prepared(NamedTuple):
    definition: Definition
    function: PrimFunc
    code_key: str  # a digest of all that the compiler is given
    key: str


@functools.lru_cache(1024)
def _prepared(kernel: Program) -> Prepared:
    with kernel.blaming_the_schedule():
        definition = kernel.definition()
        function = kernel.scheduled(definition)
    views = [(view.pointer, str(view.offset), *map(str, view.strides)) for view in definition.views]
    program = function.script(show_meta=True), list(definition.pointers), views, definition.constants
    target, role = kernel.target, kernel.role
    machine = target.triple, target.cpu, target.attributes, target.has_float16, target.emulated
    code_key = digest(program, machine, architecture(target.arch).llvm_flags, role.tokens, role.elastic)
    return Prepared(definition, function, code_key, digest(code_key, target.name, role.identity))


def object_code(module: Module) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.o")
        module.write_to_file(str(path), "o")
        return path.read_bytes()
