"""The files of a llama.cpp on this computer that another device needs, to run its programs."""

from collections.abc import Iterable
from pathlib import Path

from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile

from ..runtime.errors import TmacError

_MACHINES = {"EM_X86_64": "x86_64", "EM_AARCH64": "aarch64", "EM_RISCV": "riscv64"}
_NOT_SENT = "libmkl_"  # MKL opens hundreds of MB of others as it runs, so the device must have its own


def needed_files(folder: Path, programs: Iterable[str], arch: str) -> dict[str, Path]:
    """The programs, the CPU backends that ggml loads by name, and the libraries of theirs that are not the system's."""
    near = [folder, folder.parent / "lib", folder.parent / "lib64"]
    waiting = [folder / name for name in programs if (folder / name).is_file()]
    waiting += [path for place in near for path in sorted(place.glob("libggml-cpu-*.so"))]
    waiting += [path for path in folder.glob("libggml-cpu.so") if not path.is_symlink()]
    found: dict[str, Path] = {}
    for path in waiting:
        if path.name not in found:
            found[path.name] = path
            names, places = _libraries_of(path, arch)
            for name in (name for name in names if not name.startswith(_NOT_SENT)):
                waiting += [place / name for place in (*near, *places) if (place / name).is_file()][:1]
    return found


def _libraries_of(path: Path, arch: str) -> tuple[list[str], list[Path]]:
    """Their names, and the folders that the file itself looks in."""
    with path.open("rb") as file:
        try:
            elf = ELFFile(file)
            tags = [tag for segment in elf.iter_segments("PT_DYNAMIC") for tag in segment.iter_tags()]
        except ELFError:
            raise TmacError(f"{path} is not built for Linux or Android, so the device can't run it") from None
    if (own := _MACHINES.get(elf["e_machine"], elf["e_machine"])) != arch:
        raise TmacError(f"{path} is built for {own}, and the device is {arch}: for one that is there, write device:DIR")
    lists = [getattr(tag, "runpath", "") or getattr(tag, "rpath", "") for tag in tags]
    places = [Path(each.replace("$ORIGIN", str(path.parent))) for listed in lists for each in listed.split(":") if each]
    return [tag.needed for tag in tags if hasattr(tag, "needed")], places
