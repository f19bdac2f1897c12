"""The `tmac` command. It parses and prints; each command imports what it needs only when it runs."""

import io
import os
import sys
from collections.abc import Sequence

from ..runtime.errors import TmacError
from . import commands, converting, llama_cpp
from .parser import parser

_MODULES = {"run": llama_cpp, "compare": llama_cpp, "convert": converting}  # of the commands that `commands` lacks


def main(arguments: Sequence[str] | None = None) -> int:
    options = parser().parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="surrogateescape")  # a path is printed as the bytes that it was given as
    try:
        getattr(_MODULES.get(options.command, commands), options.command)(options)
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python's last flush complains again
        return 141
    except (TmacError, OSError, MemoryError) as error:
        cause = f"{error.filename}: {error.strerror}" if isinstance(error, OSError) and error.filename else error
        print(f"tmac: {cause}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        kept = " Every trial is kept, and the same command resumes." * (options.command == "tune")
        print(f"tmac: interrupted.{kept}", file=sys.stderr)
        return 130
    return 0
