"""Where llama.cpp's programs run: on this computer, or on a device that adb or ssh reaches."""

import contextlib
import glob
import os
import shutil
import subprocess
import sys
import tempfile
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PurePath, PurePosixPath
from shlex import quote

from ..devices.device import Device
from ..devices.shells import Shell, with_variables
from ..runtime import manifest
from ..runtime.errors import TmacError
from ..runtime.files import PathLike
from . import running
from .launching import OFF_METAL
from .sending import needed_files

BENCH, PERPLEXITY = "llama-bench", "llama-perplexity"
INSTALLING = (
    "Install it with `conda install -c conda-forge llama.cpp`, "
    "or build https://github.com/ggml-org/llama.cpp and name its folder with --llama-cpp"
)
_INSIDE = ".", "bin", "build/bin"
_ON_DEVICE = "device:"
_ANDROID_PREFIX = "/data/local/tmp/llama.cpp"  # where llama.cpp's own manual puts it
_MOST_SCRATCH = 140 << 20  # logits, of the largest vocabularies


class Place(ABC):
    @abstractmethod
    def programs(self, named: PathLike | None) -> PurePath:
        """The folder of llama-bench: on the PATH, or in a prefix or a build."""

    @abstractmethod
    def model(self, parts: Sequence[Path]) -> PurePath:
        """The first of its files."""

    @abstractmethod
    def plugin(self, bundle: PathLike | None, memory: float | None) -> dict[str, str]:
        """The variables that give a program our kernels."""

    @abstractmethod
    def measure(
        self, program: PurePath, words: Sequence[str], variables: Mapping[str, str], folder: PurePath
    ) -> subprocess.CompletedProcess[bytes]:
        """Runs it in a folder. Its output ends with measuring.py's line."""

    @abstractmethod
    def scratch(self, text: bytes) -> contextlib.AbstractContextManager[PurePath]:
        """A temporary folder, which has this in a file named `text`."""

    @abstractmethod
    def read(self, path: PurePath) -> bytes:
        """Nothing, if there is no such file."""

    @abstractmethod
    def lines(self, patterns: Sequence[str]) -> dict[str, str]:
        """An `energy.Reader`."""


def place_of(device: Device, address: str) -> Place:
    return Here() if address == "local" else OnDevice(address, device.bundle_system)


class Here(Place):
    def programs(self, named: PathLike | None) -> Path:
        if named is None:
            if not (found := shutil.which(BENCH)):
                raise TmacError(f"there is no llama.cpp ({BENCH}) on the PATH. {INSTALLING}")
            return Path(found).resolve().parent
        path = Path(named).resolve()
        inside = *_INSIDE, "Library/bin", "bin/Release", "build/bin/Release"  # conda's and Visual Studio's, on Windows
        for folder in [path.parent] if path.is_file() else [path / each for each in inside]:
            if (folder / BENCH).is_file() or (folder / f"{BENCH}.exe").is_file():
                return folder
        raise TmacError(f"there is no {BENCH} in {path}, nor in its bin or build/bin. {INSTALLING}")

    def model(self, parts: Sequence[Path]) -> Path:
        if "," in parts[0].name:
            raise TmacError(f"{parts[0]}: {BENCH} can't open a file with a comma in its name")
        return parts[0].absolute()

    def plugin(self, bundle: PathLike | None, memory: float | None) -> dict[str, str]:
        return running.variables(bundle, memory) | OFF_METAL

    def measure(
        self, program: PurePath, words: Sequence[str], variables: Mapping[str, str], folder: PurePath
    ) -> subprocess.CompletedProcess[bytes]:
        if not (path := Path(f"{program}{'.exe' * (sys.platform == 'win32')}")).is_file():
            raise TmacError(f"{program.parent} has no {program.name}")
        command = [sys.executable, "-I", "-S", str(Path(__file__).with_name("measuring.py")), str(path), *words]
        environment = {**os.environ, **variables}
        return subprocess.run(command, env=environment, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True)

    @contextlib.contextmanager
    def scratch(self, text: bytes) -> Iterator[Path]:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "text").write_bytes(text)
            yield Path(folder)

    def read(self, path: PurePath) -> bytes:
        return Path(path).read_bytes() if Path(path).is_file() else b""

    def lines(self, patterns: Sequence[str]) -> dict[str, str]:
        found = {}
        for path in (path for pattern in patterns for path in glob.glob(pattern)):  # noqa: PTH207 (they are absolute)
            with contextlib.suppress(OSError):  # most systems keep RAPL's counter for root
                found[path] = Path(path).read_text()
        return found


class OnDevice(Place):
    def __init__(self, address: str, system: str) -> None:
        if not (shell := Shell.parse(address)):
            raise TmacError(f"llama.cpp can't be run on {address}: that needs adb or ssh://")
        self.shell, self._system = shell, system

    def programs(self, named: PathLike | None) -> PurePosixPath:
        """A folder on this computer is sent. One that is on the device is written device:DIR."""
        if named is not None and not str(named).startswith(_ON_DEVICE):
            if not Path(named).exists():
                raise TmacError(f"{named} is not on this computer: for a folder on the device, write device:{named}")
            files = needed_files(Here().programs(named), [BENCH, PERPLEXITY], self.shell.arch)
            return self.shell.send("llama.cpp", files)
        root = _ANDROID_PREFIX if named is None else str(named).removeprefix(_ON_DEVICE)
        start = "~/" + quote(root[2:]) if root.startswith("~/") else quote(root)
        candidates = [f'"$(command -v {BENCH})"'] * (named is None) + [f"{start}/{each}/{BENCH}" for each in _INSIDE]
        script = f'for f in {" ".join(candidates)}; do if [ -f "$f" ]; then readlink -f "$f"; break; fi; done'
        if not (found := self.shell.text(script)):
            where = f"on its PATH or in {root}" if named is None else f"in {root}"
            raise TmacError(
                f"{self.shell.address} has no {BENCH} {where}: "
                "give --llama-cpp a build for it that is on this computer, or device:DIR for one that is there"
            )
        return PurePosixPath(found).parent

    def model(self, parts: Sequence[Path]) -> PurePosixPath:
        names = [f"model-{number + 1:05}-of-{len(parts):05}.gguf" for number in range(len(parts))]
        names = names if len(parts) > 1 else ["model.gguf"]
        return self.shell.send("model", dict(zip(names, parts, strict=True))) / names[0]

    def plugin(self, bundle: PathLike | None, memory: float | None) -> dict[str, str]:
        assert bundle is not None
        content = manifest.read_manifest(Path(bundle))
        if content["system"] != f"{self.shell.arch}-linux-{'android' if self._system == 'android' else 'gnu'}":
            own = f"{self._system} on {self.shell.arch}"
            raise TmacError(f"{bundle} was exported for {content['system']}, and {self.shell.address} is {own}")
        name = running.plugin_of(Path(bundle), content["system"]).name
        sent = [name, *({manifest.WEIGHTS_NAME} & set(content["files"]))]
        path = self.shell.send("plug-in", {each: Path(bundle, each) for each in sent}) / name
        way_in = "GGML_BACKEND_PATH" if self._system == "android" else "LD_PRELOAD"
        return {way_in: str(path), "TMAC_HOME": str(self.shell.home)}  # where it keeps its verdicts

    def command(self, program: PurePath, words: Sequence[object], variables: Mapping[str, str]) -> str:
        """For the device's shell: these words, with the program's libraries in reach. Android ignores $ORIGIN."""
        return with_variables({"LD_LIBRARY_PATH": f"{program.parent}:{program.parent.parent}/lib", **variables}, words)

    def measure(
        self, program: PurePath, words: Sequence[str], variables: Mapping[str, str], folder: PurePath
    ) -> subprocess.CompletedProcess[bytes]:
        runner = self.shell.home / PurePosixPath(self.shell.runner).name
        return self.shell.run(
            f"cd {quote(str(folder))} && {self.command(program, [runner, program, *words], variables)}"
        )

    @contextlib.contextmanager
    def scratch(self, text: bytes) -> Iterator[PurePosixPath]:
        self.shell.require_room(_MOST_SCRATCH, "the logits")
        folder = self.shell.home / f"scratch-{uuid.uuid4().hex}"
        try:
            self.shell.set_up(f"mkdir {quote(str(folder))} && cat > {quote(str(folder))}/text", text)
            yield folder
        finally:
            self.shell.run(f"rm -rf {quote(str(folder))}")

    def read(self, path: PurePath) -> bytes:
        return self.shell.run(f"cat {quote(str(path))}").stdout

    def lines(self, patterns: Sequence[str]) -> dict[str, str]:
        script = f'for f in {" ".join(patterns)}; do read -r line < "$f" && echo "$f=$line"; done'
        listed = self.shell.run(script).stdout.decode(errors="replace")
        return dict(line.split("=", 1) for line in listed.splitlines() if "=" in line)
