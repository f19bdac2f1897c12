"""A device's shell. Both adb and ssh hand it their last argument, pass its input on, and return its output."""

import functools
import hashlib
import re
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from shlex import quote
from typing import Any

from ..runtime.errors import TmacError
from ..storage.home import digest
from ..targets import ARCHITECTURES
from . import programs

_SET_UP_SECONDS = 300
_ENDED = "tmac-status:"  # ends a script's output, unless the connection did first
_MARGIN = 16 << 20  # bytes that are left free


class Lost(TmacError):
    """The connection to a device, through no fault of what was running."""


@dataclass(frozen=True)
class Shell:
    address: str
    command: tuple[str, ...]
    folder: str  # ours, which is safe to delete

    @staticmethod
    def parse(address: str) -> "Shell | None":
        if found := re.fullmatch(r"adb(?::(.+))?", address):
            serial = ["-s", found[1]] if found[1] else []
            return Shell(address, ("adb", *serial, "shell", "-T"), "/data/local/tmp/tmac")
        if found := re.fullmatch(r"ssh://((?:[^@/]+@)?)(?:\[([^]]+)\]|([^@:/]+))(?::([0-9]+))?/?", address):
            options = ["-T", "-o", "ServerAliveInterval=15", *(["-p", found[4]] if found[4] else [])]
            return Shell(address, ("ssh", *options, "--", found[1] + (found[2] or found[3])), ".cache/tmac")
        return None

    @functools.cached_property
    def arch(self) -> str:
        system = self.set_up("uname -sm")
        if (arch := system.removeprefix("Linux ")) not in ARCHITECTURES:
            known = " or ".join(ARCHITECTURES)
            raise TmacError(f"{self.address} is {system!r}: a device must run Linux or Android on {known}")
        return arch

    @functools.cached_property
    def runner(self) -> str:
        """Its path on the device, once it has been sent."""
        program = programs.runner(self.arch)
        path = f"{self.folder}/runner-{digest(program)}"
        self.set_up(f"mkdir -p {self.folder} && cat > {path}.$$ && chmod 700 {path}.$$ && mv {path}.$$ {path}", program)
        return path

    @functools.cached_property
    def home(self) -> PurePosixPath:
        """The whole path of `folder`."""
        return PurePosixPath(self.text(f"mkdir -p {self.folder} && cd {self.folder} && pwd"))

    def set_up(self, script: str, data: bytes = b"") -> str:
        """A short step, on a device that may not be there at all."""
        done = self._start(script, input=data, timeout=_SET_UP_SECONDS)
        if done.returncode:
            self._refuse_if_full(done.stderr)
            hint = ": name one, as in adb:SERIAL" * (b"more than one device" in done.stderr)
            raise TmacError(f"{self.address} can't be used ({said(done.stderr) or f'status {done.returncode}'}){hint}")
        return done.stdout.decode(errors="replace").strip()

    def run(self, script: str, stdin: Any = subprocess.DEVNULL) -> subprocess.CompletedProcess[bytes]:
        """For as long as it takes. The status is the script's own: a lost connection is an error."""
        done = self._start(f"({script}); echo {_ENDED}$?", stdin=stdin)
        output, ended, status = done.stdout.rpartition(_ENDED.encode())
        if not (ended and status.strip().isdigit()):
            raise lost(self.address, said(done.stderr) or "it closed")
        return subprocess.CompletedProcess(script, int(status), output, done.stderr)

    def output(self, script: str, stdin: Any = subprocess.DEVNULL) -> bytes:
        """Of a script that must succeed."""
        if (done := self.run(script, stdin)).returncode:
            self._refuse_if_full(done.stderr)
            raise TmacError(f"a command failed on {self.address}: {said(done.stderr) or f'status {done.returncode}'}")
        return done.stdout

    def text(self, script: str) -> str:
        return self.output(script).decode(errors="replace").strip()

    def send(self, kind: str, files: Mapping[str, Path]) -> PurePosixPath:
        """The folder that then holds the files under these names. What an earlier run sent, even in part, is kept."""
        sums = {name: _checksum(path) for name, path in files.items()}
        folder = self.home / f"{kind}-{digest(sorted(sums.items()))}"
        inside = f"mkdir -p {quote(str(folder))} && cd {quote(str(folder))}"
        # Each line is -1 for a whole file, or else the bytes that have come.
        asking = 'if [ -f "$f" ]; then echo -1; elif [ -f "$f.part" ]; then wc -c < "$f.part"; else echo 0; fi'
        there = self.text(f"{inside} && for f in {' '.join(map(quote, files))}; do {asking}; done").split()
        starts = {name: int(start) for name, start in zip(files, there, strict=True) if int(start) >= 0}
        if starts:
            self.require_room(sum(files[name].stat().st_size - start for name, start in starts.items()), f"the {kind}")
        for name, start in starts.items():
            whole, part = quote(f"./{name}"), quote(f"./{name}.part")
            # A dropped connection only ends cat's input, so the part stays. A failed write removes it.
            script = f"{inside} && {{ cat >> {part} || {{ rm -f {part}; false; }}; }} && sha1sum < {part}"
            with files[name].open("rb", buffering=0) as file:
                file.seek(start)
                arrived = self.output(script, file).decode(errors="replace")
            if not arrived.startswith(sums[name]):
                self.output(f"{inside} && rm -f {part}")
                raise TmacError(f"{files[name]} reached {self.address} damaged: run the same command to send it again")
            self.output(f"{inside} && chmod 700 {part} && mv {part} {whole}")
        return folder

    def require_room(self, size: int, purpose: str) -> None:
        listing = self.run(f"df -Pk {self.folder}").stdout.decode(errors="replace")
        found = re.search(r"\s(\d+)\s+\d+%", listing)
        if found and (free := 1024 * int(found[1])) < size + _MARGIN:
            raise self._full(f"{(size + _MARGIN) / 1e6:.0f} MB are needed for {purpose}, and {free / 1e6:.0f} are free")

    def _refuse_if_full(self, errors: bytes) -> None:
        if re.search(b"No space left|quota exceeded", errors, re.IGNORECASE):
            raise self._full(said(errors))

    def _full(self, cause: str) -> TmacError:
        return TmacError(f"{self.address} is full ({cause}): make room there. {self.folder} is safe to delete")

    def _start(self, script: str, **options: Any) -> subprocess.CompletedProcess[bytes]:
        try:
            return subprocess.run([*self.command, script], capture_output=True, **options)
        except FileNotFoundError:
            raise TmacError(f"{self.address} needs the `{self.command[0]}` command, which is not on the PATH") from None
        except subprocess.TimeoutExpired:
            raise TmacError(f"{self.address} gave no answer in {_SET_UP_SECONDS} seconds") from None


def with_variables(variables: Mapping[str, str], words: Sequence[object]) -> str:
    """A command for a shell. Lists of folders go before those that the device has set."""
    settings = (
        f"{name}={quote(value)}" + f'"${{{name}:+:${name}}}"' * (name in ("LD_LIBRARY_PATH", "LD_PRELOAD"))
        for name, value in variables.items()
    )
    return " ".join([*settings, *(quote(str(word)) for word in words)])


def lost(address: str, cause: object) -> Lost:
    return Lost(f"the connection to {address} was lost ({cause}): run the same command to go on")


def said(errors: bytes) -> str:
    return " ".join(errors.decode(errors="replace").split())[-400:]


def _checksum(path: Path) -> str:
    """SHA-1, since Android 7 has a command for it."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha1").hexdigest()
