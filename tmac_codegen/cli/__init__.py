"""The `tmac` command. It parses and prints; each command imports what it needs only when it runs."""

import atexit
import gc
import io
import os
import sys
from argparse import Namespace
from collections.abc import Sequence

from .parser import parser, run_parser


def main(arguments: Sequence[str] | None = None) -> int:
    if arguments is None:  # the process is ours. Collecting among TVM's objects takes a fifth of a short command.
        gc.set_threshold(10_000)
        atexit.register(gc.freeze)
    words = sys.argv[1:] if arguments is None else list(arguments)
    try:
        return _run(run_parser().parse_args(words[1:])) if words[:1] == ["run"] else _other(parser().parse_args(words))
    except KeyboardInterrupt:
        kept = " Every trial is kept, and the same command resumes." * (words[:1] == ["tune"])
        print(f"tmac: interrupted.{kept}", file=sys.stderr)
        return 130


def _run(options: Namespace) -> int:
    """Nothing on the way here imports numpy, which a limit on memory can stop."""
    from ..llama_cpp.launching import launch

    command = options.program[1:] if options.program[:1] == ["--"] else options.program
    if command and command[0]:
        return launch(command, options.bundle, options.memory)
    print("tmac: name a program to run, as in `tmac run llama-server -m model.gguf`", file=sys.stderr)
    return 1


def _other(options: Namespace) -> int:
    from ..runtime.errors import TmacError
    from . import commands, converting

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="surrogateescape")  # a path is printed as the bytes that it was given as
    try:
        getattr(converting if options.command == "convert" else commands, options.command)(options)
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python's last flush complains again
        return 141
    except (TmacError, OSError, MemoryError) as error:
        cause = f"{error.filename}: {error.strerror}" if isinstance(error, OSError) and error.filename else error
        print(f"tmac: {cause}", file=sys.stderr)
        return 1
    return 0
