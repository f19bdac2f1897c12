"""The llama.cpp that `export --ggml` names, and a check that the plug-in can join it."""

import shutil
import subprocess
import sys
from pathlib import Path

from ..runtime.errors import TmacError
from ..runtime.files import PathLike

_LIBRARY_PLACES = ".", "lib", "lib64", "bin", "build/bin", "lib/ollama", "llama.cpp/build/bin"
_SOURCE_PLACES = "ggml", "llama.cpp/ggml", "vendor/llama.cpp/ggml"  # the last is in llama-cpp-python's source

_JOINING = """
import ctypes, os, sys
plugin, ggml = map(ctypes.CDLL, sys.argv[1:])
for folder in (".", "../bin"):  # where a GGML_BACKEND_DL build has its backends
    ggml.ggml_backend_load_all_from_path(os.fsencode(os.path.join(os.path.dirname(sys.argv[2]), folder)))
plugin.ggml_backend_init.restype = ctypes.c_void_p
sys.exit(not plugin.ggml_backend_init())
"""


def find_ggml(named: PathLike) -> Path | None:
    """ggml's shared library, from a program or a folder. A source tree that isn't built has none."""
    path = Path(named if Path(named).exists() else shutil.which(named) or named).resolve()
    roots = [path.parent, path.parent.parent] if path.is_file() else [path, *[path.parent] * (path.name == "bin")]
    if found := [each for root in roots for place in _LIBRARY_PLACES for each in (root / place).glob("libggml.so*")]:
        return found[0]
    if any((path / place / "src/ggml-cpu").is_dir() for place in _SOURCE_PLACES):
        return None
    raise TmacError(
        f"{path} is no llama.cpp with shared libraries (libggml.so): "
        "give --ggml one of its programs, the folder that it is installed in, its source, or nothing"
    )


def require_to_join(plugin: Path, ggml: Path) -> None:
    done = subprocess.run([sys.executable, "-I", "-c", _JOINING, plugin, ggml], capture_output=True, text=True)
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2].rpartition("not used: ")[2] or f"status {done.returncode}"
        raise TmacError(f"the plug-in can't join the ggml in {ggml.parent}: {cause}")
