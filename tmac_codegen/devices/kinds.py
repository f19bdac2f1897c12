"""What the checker and the rig need from each kind of kernel. A problem's class tells its kind."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from ..knobs import AnyProblem, AttentionProblem, Problem
from ..workloads.reference import Verdict
from . import attention, products
from .process import Process
from .remote_library import Loaded
from .ring import Copies, Pass


class Operands(Protocol):
    """Sample operands for one problem, in a process's memory, and their reference result."""

    @property
    def ring(self) -> Copies: ...

    def pass_of(self, library: Loaded) -> Pass: ...

    def judge(self, output: NDArray[np.float32]) -> Verdict: ...


class Check(Protocol):
    """One kernel of a library. It can be pickled, and as a string it names its problem, schedule and knobs."""

    @property
    def problem(self) -> AnyProblem: ...

    def run(self, library: Loaded, quick: bool) -> Verdict: ...


class Kind(NamedTuple):
    copies: Callable[[Any, int | None], int]  # in a problem's ring, given the bytes of the last cache
    operands: Callable[[Process, Any, Loaded, int], Operands]  # given the problem, a trusted library and the copies
    checks: Callable[[Loaded], Iterable[Check]]  # of all the library's kernels of this kind that its CPU would use


KINDS = {
    Problem: Kind(products.copies, products.Operands, products.checks),
    AttentionProblem: Kind(attention.copies, attention.Operands, attention.checks),
}


def kind_of(problem: AnyProblem) -> Kind:
    return KINDS[type(problem)]
