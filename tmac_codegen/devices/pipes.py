"""Talks to a child process with a time limit. A thread does the waiting, since Windows has no `select` for pipes."""

import contextlib
import math
import os
import queue
import subprocess
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

_CHUNK = 1 << 20
_LONGEST_WAIT = 1.0  # Windows acts on Ctrl-C only between waits


class Inbox:
    def __init__(self, descriptor: int, at_end: Callable[[], object] = lambda: None) -> None:
        """It reads its own copy of the descriptor until the writer has gone, and then calls `at_end`."""
        self._chunks: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._unread = bytearray()
        threading.Thread(target=self._collect, args=(os.dup(descriptor), at_end), daemon=True).start()

    def _collect(self, descriptor: int, at_end: Callable[[], object]) -> None:
        try:
            with open(descriptor, "rb", buffering=0) as pipe:
                while chunk := pipe.read(_CHUNK):
                    self._chunks.put(chunk)
        finally:
            self._chunks.put(b"")
            at_end()

    def read(self, size: int, timeout: float | None = None) -> bytes:
        """Raises TimeoutError if nothing more comes for `timeout` seconds, and EOFError if nothing ever will."""
        while len(self._unread) < size:
            if not (chunk := self._next(math.inf if timeout is None else timeout)):
                self._chunks.put(chunk)  # for the next read
                raise EOFError
            self._unread += chunk
        data = bytes(self._unread[:size])
        del self._unread[:size]
        return data

    def _next(self, timeout: float) -> bytes:
        deadline = time.monotonic() + timeout
        while True:
            try:
                return self._chunks.get(timeout=max(0, min(deadline - time.monotonic(), _LONGEST_WAIT)))
            except queue.Empty:
                if time.monotonic() >= deadline:
                    raise TimeoutError(f"no answer in {timeout:.0f} seconds") from None


class Child:
    def __init__(self, command: Sequence[str], **options: Any) -> None:
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, **options)
        assert self.process.stdin
        assert self.process.stdout
        with self.process.stdout as answers:
            self._questions, self.answers = self.process.stdin, Inbox(answers.fileno())

    def send(self, data: bytes) -> None:
        with contextlib.suppress(OSError):  # it has died, and reading says so
            self._questions.write(data)
            self._questions.flush()

    def close(self) -> None:
        self.process.kill()
        with contextlib.suppress(OSError):  # from what it was still to be sent
            self._questions.close()
        self.process.wait()
