"""Ways to reach a runner. Each sends a request and returns the whole answer."""

import functools
import re
import shutil
import struct
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Protocol

from ..machines.target import architecture
from ..runtime.errors import TmacError
from ..runtime.files import replacing
from ..storage.home import digest, writable_cache
from . import programs
from .pipes import Child
from .rpc import Farm, Session
from .shells import Shell, said

ANSWER = struct.Struct("<2q")
_FORMS = "local, adb, adb:SERIAL, ssh://[USER@]HOST[:PORT], rpc://HOST:PORT/KEY or qemu[:CPU]"


class Link(Protocol):
    arch: str  # that the runner was built for
    properties: str  # what Android's `getprop` prints, if anything
    spare: int  # how many more devices the same address could have reached

    def exchange(self, request: bytes, timeout: float) -> bytes:
        """Raises ConnectionError if no whole answer comes."""

    def close(self) -> None: ...


class Pipe:
    """A command whose input and output are the runner's."""

    def __init__(self, command: Sequence[str], arch: str, properties: str = "") -> None:
        self.arch, self.properties, self.spare = arch, properties, 0
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115 (closed with the link)
        self._child = Child(command, stderr=self._errors)

    def exchange(self, request: bytes, timeout: float) -> bytes:
        self._child.send(request)
        head = self._read(ANSWER.size, timeout)
        return head + self._read(ANSWER.unpack(head)[1], timeout)

    def _read(self, size: int, timeout: float) -> bytes:
        try:
            return self._child.answers.read(size, timeout)
        except TimeoutError as error:
            raise ConnectionError(str(error)) from None
        except EOFError:
            self._errors.seek(0)
            raise ConnectionError(said(self._errors.read()) or "the connection closed") from None

    def close(self) -> None:
        self._child.close()
        self._errors.close()


class Rpc(Session):
    properties = ""

    def exchange(self, request: bytes, timeout: float) -> bytes:
        answer = super().exchange(request, timeout)
        if len(answer) < ANSWER.size or len(answer) != ANSWER.size + ANSWER.unpack_from(answer)[1]:
            raise ConnectionError("the runner stopped")
        return answer


def connector(address: str, arch: str | None = None) -> Callable[[], Link]:
    """Prepares the device, and returns a way to start a runner on it."""
    if shell := Shell.parse(address):
        return functools.partial(Pipe, [*shell.command, shell.runner], shell.arch, shell.set_up("getprop || true"))
    if farm := Farm.parse(address):
        return functools.partial(Rpc, farm)
    if found := re.fullmatch(r"qemu(?::(.+))?", address):
        if not arch:
            raise untimeable(address)
        return _emulated(arch, found[1])
    raise TmacError(f"{address!r} is not a device: write {_FORMS}")


def untimeable(address: str) -> TmacError:
    return TmacError(f"{address} is an emulator, whose times say nothing of a real CPU: it serves only `check`")


def _best_model(arch: str, command: str) -> str:
    family = architecture(arch)
    if family.newer_qemu:
        since, model = family.newer_qemu
        said = subprocess.run([command, "--version"], capture_output=True, text=True).stdout
        if (release := re.search(r"version (\d+)", said)) and int(release[1]) >= since:
            return model
    return family.qemu_cpu


def _emulated(arch: str, model: str | None) -> Callable[[], Link]:
    if not shutil.which(command := f"qemu-{arch}"):
        raise TmacError(f"the device qemu needs the `{command}` command, which is in Debian's package qemu-user")
    model = model or _best_model(arch, command)
    program = programs.runner(arch)
    with replacing(path := writable_cache() / f"runner-{digest(program)}") as file:
        file.write(program)
        Path(file.name).chmod(0o700)
    return lambda: Pipe([command, "-cpu", model, str(path)], arch)
