"""Runs functions in another process, where a crash or a hang costs only that process."""

import contextlib
import gc
import os
import pickle
import signal
import struct
import sys
from collections.abc import Callable, Mapping
from typing import Any, Self, TypeVar

import cloudpickle

from .pipes import Child, Inbox

Result = TypeVar("Result")
_SIZE = struct.Struct("<q")  # comes before each pickle
_SERVE = f"import sys; sys.path = sys.argv[1:]; from {__name__} import serve; serve()"


class Crashed(Exception):
    pass


class Worker:
    """The process starts at the first call, and again after it dies."""

    def __init__(self, environment: Mapping[str, str] | None = None) -> None:
        # One BLAS thread: the others would spin beside the kernel that is being timed.
        self._environment = {**os.environ, "OPENBLAS_NUM_THREADS": "1", **(environment or {})}
        self._child: Child | None = None

    def call(self, timeout: float | None, function: Callable[..., Result], *arguments: Any) -> Result:
        """Raises what the function raised, or Crashed, or TimeoutError."""
        if not self._child:  # in a session of its own, since Ctrl-C is the parent's to handle
            command = [sys.executable, "-c", _SERVE, *sys.path]
            self._child = Child(command, env=self._environment, start_new_session=True)
        child = self._child
        try:
            child.send(_message((function, arguments)))
            failed, value = pickle.loads(_receive(child.answers, timeout))
        except (EOFError, pickle.UnpicklingError):
            status = child.process.wait()
            self.close()
            raise Crashed(signal.Signals(-status).name if status < 0 else f"exit status {status}") from None
        except BaseException:
            self.close()
            raise
        if failed and _is_fault(value):
            self.close()
            raise Crashed(str(value))
        if failed:
            raise value
        result: Result = value
        return result

    def close(self) -> None:
        child, self._child = self._child, None
        if child:
            child.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _is_fault(error: Exception) -> bool:
    """On Windows, ctypes catches a bad access or instruction, and the process lives on with whatever was damaged."""
    status = getattr(error, "winerror", None) or 0  # those of faults have the top bit set
    return isinstance(error, OSError) and (status < 0 or str(error).startswith("exception: "))


def _message(value: object) -> bytes:
    pickled: bytes = cloudpickle.dumps(value)
    return _SIZE.pack(len(pickled)) + pickled


def _receive(inbox: Inbox, timeout: float | None = None) -> bytes:
    (size,) = _SIZE.unpack(inbox.read(_SIZE.size, timeout))
    return inbox.read(size, timeout)


def serve() -> None:
    gc.set_threshold(10_000)  # at the default, collecting garbage takes a tenth of TVM's import
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Windows has no sessions
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a function prints must not mix with the answers
    pipe = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # on Windows, loading a DLL can hang while standard input is read
    questions = Inbox(pipe, at_end=lambda: os._exit(1))  # the parent has gone, perhaps while a kernel hangs
    with contextlib.suppress(EOFError):
        while True:
            question = _receive(questions)
            try:
                function, arguments = pickle.loads(question)
                answer = False, function(*arguments)
            except Exception as error:
                answer = True, error
            answers.write(_message(answer))
            answers.flush()
