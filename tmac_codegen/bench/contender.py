"""One way of multiplying by a matrix of weights, ready to be timed beside others."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ..devices.process import Call
from ..runtime.errors import TmacError
from ..runtime.weights import QuantizedWeights, as_floats


@dataclass(frozen=True)
class Contender:
    """Holds a ring of copies of the weights, so that a pass reads each from memory and not from a cache.

    Dropping the contender frees them.
    """

    name: str
    run: Callable[[], object]  # one pass: multiplies x by each of the copies in turn
    copies: int
    nbytes: int  # of one copy, as this contender stores it
    output: Callable[[], NDArray[np.float32]]  # (batch, outputs), from the last pass
    call: Call | None = None  # the pass as one C call, which a device can time


def activations(weights: QuantizedWeights, x: NDArray[np.float32], threads: int, copies: int) -> NDArray[np.float32]:
    """A private copy of x, after the checks that a peer's C code would make by crashing."""
    x = as_floats("x", x).copy()
    if x.ndim != 2 or not len(x) or x.shape[1] != weights.inputs:
        raise TmacError(f"x has shape {x.shape}: it must be (batch, {weights.inputs}), and not empty")
    if threads < 1 or copies < 1:
        raise TmacError(f"there must be at least one thread and one copy of the weights, not {threads} and {copies}")
    return x


def missing_peer(package: str) -> TmacError:
    return TmacError(f'{package} is not installed: run `pip install ".[peers]"` in the checkout for the peers extra')
