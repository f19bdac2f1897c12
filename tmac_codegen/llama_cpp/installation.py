"""The llama.cpp that `export --ggml` names, and a check that the plug-in can join it."""

import shutil
import subprocess
import sys
from pathlib import Path

from ..runtime.errors import TmacError
from ..runtime.files import PathLike

_LIBRARY_PLACES = ".", "lib", "lib64", "bin", "build/bin", "lib/ollama", "llama.cpp/build/bin"
_SOURCE_PLACES = "ggml", "llama.cpp/ggml", "vendor/llama.cpp/ggml"  # the last is in llama-cpp-python's source

# A build may have a CPU backend for each kind of CPU, and then scores them.
_JOINING = """
import ctypes, sys
plugin, base, *backends = map(ctypes.CDLL, sys.argv[1:])
best = max(backends, key=lambda backend: getattr(backend, "ggml_backend_score", lambda: 1)())
for other in backends:
    if other is not best:
        ctypes.CDLL(None).dlclose(ctypes.c_void_p(other._handle))
plugin.ggml_backend_init.restype = ctypes.c_void_p
sys.exit(not plugin.ggml_backend_init())
"""


def ggml_libraries(named: PathLike) -> list[Path]:
    """ggml's base library and CPU backends, from a program or a folder. A source tree that isn't built has none."""
    path = Path(named if Path(named).exists() else shutil.which(named) or named).resolve()
    roots = [path.parent, path.parent.parent] if path.is_file() else [path, *[path.parent] * (path.name == "bin")]
    folders = [root / place for root in roots for place in _LIBRARY_PLACES]
    bases = [base for folder in folders for base in sorted(folder.glob("libggml-base.so*"))]
    for folder in folders if bases else ():
        if backends := sorted({backend.resolve() for backend in folder.glob("libggml-cpu*.so*")}):
            return [bases[0], *backends]
    if any((path / place / "src/ggml-cpu").is_dir() for place in _SOURCE_PLACES):
        return []
    raise TmacError(
        f"{path} is no llama.cpp with shared libraries (libggml-cpu.so): "
        "give --ggml one of its programs, the folder that it is installed in, its source, or nothing"
    )


def require_to_join(plugin: Path, libraries: list[Path]) -> None:
    done = subprocess.run([sys.executable, "-I", "-c", _JOINING, plugin, *libraries], capture_output=True, text=True)
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2].rpartition("not used: ")[2] or f"status {done.returncode}"
        raise TmacError(f"the plug-in can't join the ggml in {libraries[0].parent}: {cause}")
