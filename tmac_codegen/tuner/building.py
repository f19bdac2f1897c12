"""Builds candidates side by side, in worker processes."""

import queue
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Self

from ..bundle.choosing import BATCH_RANGES
from ..bundle.contents import Choice, Entry, Plan
from ..bundle.linking import link
from ..knobs import Knobs, Problem
from ..runtime import cpu
from ..schedule import Schedule
from ..targets import Target
from ..timing.worker import Crashed, Worker

Files = dict[str, bytes]

_TIMEOUT = 120
_MOST_WORKERS = 8


def build(target: Target, schedule: Schedule, problem: Problem, knobs: Knobs) -> Files:
    """A whole library, so that a candidate is timed exactly as it would be used."""
    workload = problem.workload
    *smaller, start = (batch for batch in BATCH_RANGES if batch <= problem.batch)
    choices = [Choice(b, schedule, schedule.heuristic(Problem(workload, b, problem.threads)), "") for b in smaller]
    plan = Plan(workload.outputs, workload.inputs, problem.threads, [*choices, Choice(start, schedule, knobs, "")])
    return link([Entry(target, schedule.layout(workload.format), [plan])], "tmac", static=False)


def _attempt(target: Target, schedule: Schedule, problem: Problem, knobs: Knobs) -> Files | str:
    try:
        return build(target, schedule, problem, knobs)
    except OSError as error:
        if error.errno:  # such as a full disk, which is no fault of these knobs
            raise
        return str(error)
    except Exception as error:
        return f"{type(error).__name__}: {str(error).strip().rpartition(chr(10))[2]}"


class Builders:
    def __init__(self) -> None:
        self._workers = [Worker() for _ in range(min(cpu.usable_cores(), _MOST_WORKERS))]
        self._idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
        for worker in self._workers:
            self._idle.put(worker)
        self._threads = ThreadPoolExecutor(len(self._workers))

    def __len__(self) -> int:
        return len(self._workers)

    def build(
        self, target: Target, schedule: Schedule, problem: Problem, all_knobs: Sequence[Knobs]
    ) -> list[Files | str]:
        """Each candidate's files, or why it can't be built."""

        def one(knobs: Knobs) -> Files | str:
            worker = self._idle.get()
            try:
                return worker.call(_TIMEOUT, _attempt, target, schedule, problem, knobs)
            except (Crashed, TimeoutError) as error:
                return f"the compiler died: {error}"
            finally:
                self._idle.put(worker)

        return list(self._threads.map(one, all_knobs))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in self._workers:
            worker.close()
