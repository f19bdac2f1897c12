"""One way of multiplying by a matrix of weights, ready to be timed beside others."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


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
