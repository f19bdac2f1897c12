"""Adds the plug-in to a bundle."""

from dataclasses import dataclass
from pathlib import Path

from ..models import Model
from ..runtime import cpu
from ..runtime.errors import TmacError
from ..runtime.files import PathLike
from ..runtime.manifest import WEIGHTS_NAME, library_names
from ..targets import Target
from . import building, installation
from .stored_tensors import stored_tensors


@dataclass(frozen=True)
class Plugin:
    target: Target
    prefix: str
    llama_cpp: Path | None  # the libggml.so of one to try it with

    @staticmethod
    def plan(llama_cpp: PathLike | bool, target: Target, prefix: str) -> "Plugin":
        """Raises what it can before the kernels are built."""
        building.require_system(target)
        if not isinstance(llama_cpp, bool) and target.system != "linux":
            raise TmacError(f"only a plug-in for linux can be tried with a llama.cpp: for {target.system}, name none")
        return Plugin(target, prefix, None if isinstance(llama_cpp, bool) else installation.find_ggml(llama_cpp))

    @property
    def name(self) -> str:
        return building.plugin_name(self.prefix, self.target.triple)

    def write(self, bundle: Path, packed: Model | None) -> None:
        """`bundle` has its libraries, and the weights of the `packed` model."""
        archive = (bundle / library_names(self.prefix, self.target.triple)[0]).read_bytes()
        stored = stored_tensors(packed, bundle / WEIGHTS_NAME) if packed else []
        (bundle / self.name).write_bytes(building.exported_plugin(archive, self.target, self.prefix, stored))
        if self.llama_cpp and self.target.arch == cpu.ARCH:
            installation.require_to_join(bundle / self.name, self.llama_cpp)
