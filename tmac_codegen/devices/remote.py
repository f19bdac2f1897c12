"""Another machine as a device: it verifies candidates and then times them, on its fastest cores."""

import contextlib
import functools
import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from ..runtime.cores import allowed_cpus, last_cache_bytes, linux_cores
from ..runtime.cpu import Processor
from ..runtime.errors import TmacError
from ..runtime.manifest import NAME
from ..workloads.reference import Wrong
from .device import SET_UP_SECONDS, Device, Result
from .features import features_of
from .links import Link
from .process import Files
from .remote_library import RemoteLibrary
from .rig import Rig
from .runner import Runner
from .shells import lost
from .worker import Crashed

_EMULATOR_PROPERTY = re.compile(r"\[ro\.(kernel|boot)\.qemu]: \[1]|\[ro\.hardware]: \[(ranchu|goldfish|cutf_cvm)]")


class RemoteDevice(Device):
    cache_bytes: int
    may_overheat = True

    def __init__(self, name: str, connect: Callable[[], Link]) -> None:
        self.name, self._connect = name, connect
        self.system = "linux"  # the runner loads such code itself, on Android too
        self._runner: Runner | None = None
        self._rig: Rig | None = None
        self._cores: tuple[int, ...] = ()
        with self.session() as runner:
            self._arch = runner.link.arch
            self.spare = runner.link.spare
            is_android = name.startswith("adb") or "[ro.build." in runner.link.properties  # Termux is reached by ssh
            self.bundle_system = "android" if is_android else "linux"
            self.processor = Processor(runner.file("/proc/cpuinfo"))
            account = linux_cores(runner.file, allowed_cpus(runner.file) or self.processor.cores)
            self.cache_bytes = last_cache_bytes(runner.file, account.order)
            self.is_emulator = _is_emulator(name, self.processor, runner.link.properties)
            self._cores = account.order[: account.usable]
            runner.start_pool(self._cores)
            self.features = features_of(runner)
        self.cores, self.default_threads = account.usable, account.default_threads

    @contextlib.contextmanager
    def session(self, timeout: float = SET_UP_SECONDS) -> Iterator[Runner]:
        """The runner, started again if it has died. A lost connection is no fault of the kernel that was running."""
        try:
            if self._runner is None:
                link = self._connect()
                try:
                    self._runner = Runner(link)
                except BaseException:
                    link.close()
                    raise
                if self._cores:
                    self._require_the_same_cpu(self._runner)
                    self._runner.start_pool(self._cores)
            self._runner.timeout = timeout
            yield self._runner
        except ConnectionError as error:
            self.close()
            raise lost(self.name, error) from None
        except (Crashed, TimeoutError, Wrong):
            self.close()
            raise

    @contextlib.contextmanager
    def confined(self, threads: int, connect: Callable[[], Link] | None = None) -> Iterator[Runner]:
        """A fresh runner. It keeps to so many of the fastest cores, and so does every thread that it starts."""
        self.close()
        try:
            with contextlib.closing((connect or self._connect)()) as link:
                self._require_the_same_cpu(runner := Runner(link))
                runner.start_confined_pool(self._cores[:threads])
                yield runner
        except ConnectionError as error:
            raise lost(self.name, error) from None

    def _require_the_same_cpu(self, runner: Runner) -> None:
        """A farm may lend another of its devices."""
        if (name := Processor(runner.file("/proc/cpuinfo")).name) != self.processor.name:
            raise ConnectionError(f"it was {self.processor.name}, and is now {name}")

    def _ask_rig(self, timeout: float, method: Callable[..., Result], *arguments: Any) -> Result:
        with self.session(timeout) as runner:
            load = functools.partial(RemoteLibrary, runner)
            self._rig = self._rig or Rig(runner, load, runner.pin, self._cores)
            return method(self._rig, *arguments)

    @contextlib.contextmanager
    def load(self, files: Files, label: str) -> Iterator[RemoteLibrary]:
        if not (triple := json.loads(files[NAME])["system"]).startswith(f"{self._arch}-linux"):
            raise TmacError(f"{label} was exported for {triple}, and {self.name} is {self._arch}-linux")
        try:
            with self.session() as runner:
                yield RemoteLibrary(runner, files)
        except (Crashed, TimeoutError) as error:
            raise TmacError(f"a kernel of {label} died on {self.name} ({error})") from None

    def close(self) -> None:
        runner, self._runner, self._rig = self._runner, None, None
        if runner:
            runner.link.close()


def _is_emulator(name: str, processor: Processor, properties: str) -> bool:
    """QEMU's own CPU has no maker. Android's emulators may run on a real one, and say what they are to `getprop`."""
    is_virtual = _EMULATOR_PROPERTY.search(properties) or name.startswith(("adb:emulator-", "qemu"))
    return bool(is_virtual or "00051" in processor.parts or "qemu" in processor.name)
