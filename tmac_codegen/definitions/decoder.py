"""What the dot family's maths needs to know about the way that codes are stored. `decoders/` has each way."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from ..runtime.layout import Layout
from .operands import Operands
from .types import Expr, Index, Tensor


@dataclass(frozen=True)
class Decoding(ABC):
    """Turns a layout's bits into one byte for each weight: its value plus `bias`.

    The value is the weight's code, or the entry that the code selects. If `folded`, it is that less the zero point,
    times the sub-scale of the weight's group.
    """

    layout: Layout
    bias: int = 0
    folded: bool = False
    stage: str = "expanded"  # the name of the stage that holds the bytes

    can_fold: ClassVar[bool] = False
    mixes: ClassVar[bool] = False  # whether a byte holds several weights, so that it needs `mixed` activations

    @property
    def value_range(self) -> tuple[int, int]:
        """The least and the greatest value."""
        return 0, (1 << self.layout.format.bits) - 1

    @property
    def reach(self) -> int:
        """`input_of` reorders inputs only within each run of this many."""
        return 4

    def input_of(self, quad: Index, place: Index) -> Any:
        """Which of a span's inputs is at a place in a quad."""
        return 4 * quad + place

    def mixed(self, x: Callable[[Index], Expr], input: Expr) -> Expr:
        """What is rounded in an activation's place."""
        return x(input)

    def total(self, net: Expr, q: Callable[[int], Expr], count: int) -> Expr:
        """The sum of products for a group whose weights are all 1. `net` is the sum of its `count` rounded values q."""
        return net

    @abstractmethod
    def expanded(self, given: Operands) -> Tensor:
        """The bytes of each span, as `[quad, row, input]`."""
