"""A process on a device: runner.c, at the other end of a link."""

import io
import struct
import weakref
from collections.abc import Sequence

import numpy as np
from elftools.elf.elffile import ELFFile
from numpy.typing import NDArray

from ..runtime.errors import TmacError
from .links import ANSWER, Link
from .process import Block, Call, Process, call_table, words
from .worker import Crashed

_ALLOCATE, _FREE, _WRITE, _READ, _EXECUTABLE, _CALL, _READ_FILE, _START_POOL, _FUNCTIONS, _PIN, _CONFINE = range(11)
_NO_MEMORY, _PATIENCE = 255, 120
# Linux's numbers, which are not those of every system that this runs on.
_ALARM, _SIGNALS = 14, {4: "SIGILL", 5: "SIGTRAP", 6: "SIGABRT", 7: "SIGBUS", 8: "SIGFPE", 11: "SIGSEGV"}


class RemoteBlock:
    def __init__(self, runner: "Runner", size: int) -> None:
        self._runner, self.size = runner, size
        self._address = runner.number(_ALLOCATE, max(1, size))
        weakref.finalize(self, runner.unused.append, (self._address, max(1, size)))

    def __index__(self) -> int:
        return self._address

    def write(self, data: bytes) -> "RemoteBlock":
        self._runner.ask(_WRITE, self._address, data)
        return self

    def read(self) -> bytes:
        return self._runner.ask(_READ, self._address, words(self.size))

    __bytes__ = read


class Runner(Process):
    """After Crashed, TimeoutError or ConnectionError it is dead, and so is its memory."""

    def __init__(self, link: Link) -> None:
        self.link, self.pool = link, 0
        self.timeout = 600.0  # seconds for each list of calls
        self._kept: dict[bytes, tuple[Block, dict[str, int]]] = {}
        self.unused: list[tuple[int, int]] = []
        functions = struct.unpack("<5q", self.ask(_FUNCTIONS))
        self.run_calls, self.read_ring, self.memcpy, self.spin, self._dlsym = functions

    def ask(self, operation: int, number: int = 0, payload: bytes = b"", timeout: float = 0) -> bytes:
        while operation == _ALLOCATE and self.unused:
            address, size = self.unused.pop()
            self.ask(_FREE, address, words(size))
        answer = self.link.exchange(words(operation, number, len(payload)) + payload, timeout + _PATIENCE)
        status, _ = ANSWER.unpack_from(answer)
        if status == _NO_MEMORY:
            raise MemoryError("the device ran out of memory")
        if status == _ALARM:
            raise TimeoutError(f"no answer in {timeout:.0f} seconds")
        if status:
            raise Crashed(_SIGNALS.get(status, f"status {status}"))
        return answer[ANSWER.size :]

    def number(self, operation: int, number: int = 0, payload: bytes = b"") -> int:
        return int.from_bytes(self.ask(operation, number, payload), "little", signed=True)

    def allocate(self, size: int) -> RemoteBlock:
        return RemoteBlock(self, size)

    def calls(self, calls: Sequence[Call]) -> NDArray[np.int64]:
        answer = self.ask(_CALL, int(self.timeout) + 1, call_table(calls), self.timeout)
        return np.frombuffer(answer, "<i8").reshape(-1, 2)

    def function(self, binary: bytes, name: str) -> int:
        if binary not in self._kept:
            self._kept[binary] = self.load(binary)
        return self._kept[binary][1][name]

    def symbol(self, name: str) -> int:
        """The address of a function of the program that the runner is a guest in, or 0."""
        return self.call(self._dlsym, 0, self.holding(f"{name}\0".encode()))

    def text(self, address: int) -> str:
        return self.ask(_READ, address, words(128)).partition(b"\0")[0].decode()

    def file(self, path: str) -> str:
        """Empty if it can't be read."""
        return self.ask(_READ_FILE, 0, path.encode()).decode(errors="replace")

    def start_pool(self, cores: Sequence[int]) -> None:
        self.pool = self.number(_START_POOL, len(cores))
        self.pin(cores)

    def start_confined_pool(self, cores: Sequence[int]) -> None:
        """Its threads, and all later ones, share these cores."""
        if self.number(_CONFINE, 0, words(*cores)) != len(cores):
            raise TmacError(
                f"the system won't give a program core {', '.join(map(str, cores))}: "
                "keep the device cool and awake, or use fewer --threads"
            )
        self.pool = self.number(_START_POOL, len(cores))

    def pin(self, cores: Sequence[int]) -> list[int]:
        """A `pinning.Pin` for the runner's own thread and its pool's."""
        return [place for (place,) in struct.iter_unpack("<q", self.ask(_PIN, 0, words(*cores)))]

    def load(self, binary: bytes) -> tuple[Block, dict[str, int]]:
        """Maps one of our shared libraries. Only its pool needs libc, and the runner has a pool of its own."""
        elf = ELFFile(io.BytesIO(binary))
        segments = list(elf.iter_segments("PT_LOAD"))
        image = bytearray(max(segment["p_vaddr"] + segment["p_memsz"] for segment in segments))
        block = self.allocate(len(image))
        for segment in segments:
            image[segment["p_vaddr"] : segment["p_vaddr"] + segment["p_filesz"]] = segment.data()
        relocations = elf.get_section_by_name(".rela.dyn")
        for offset, kind, addend in struct.iter_unpack("<3q", relocations.data() if relocations else b""):
            if not kind >> 32:  # it names no symbol, so it is relative to the library's start
                image[offset : offset + 8] = words(int(block) + addend)
        if self.number(_EXECUTABLE, int(block.write(bytes(image))), words(len(image))):
            raise TmacError("the device lets no program run code that it has loaded itself")
        symbols = elf.get_section_by_name(".dynsym").iter_symbols()
        return block, {symbol.name: int(block) + symbol["st_value"] for symbol in symbols}
