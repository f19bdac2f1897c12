"""Finds a program's reads and writes of its arguments, and gives their indices by the names of their axes."""

from typing import Any, NamedTuple

import tvm

from ..definitions.definition import Definition, View
from ..definitions.rewriting import find_all
from ..definitions.types import Expr, Index, PrimFunc, Statement, Tensor


class Access(NamedTuple):
    """One element of an argument."""

    view: View
    buffer: Tensor
    indices: list[Expr]

    @property
    def named(self) -> dict[str, Expr]:
        return dict(zip(self.view.axes, self.indices, strict=False))

    def moved(self, **changes: Index) -> Expr:
        """The element that has other indices along some axes."""
        leading = (self.named | changes).values()
        return self.buffer[*leading, *self.indices[len(leading) :]]

    def first(self, **changes: Index) -> Expr:
        """Likewise, but the first along the axes that have no names."""
        return self.buffer[*(self.named | changes).values(), *[0] * (len(self.indices) - len(self.view.axes))]


class Arguments:
    """For a definition's function at any step of lowering, until its buffers become pointers."""

    def __init__(self, definition: Definition, function: PrimFunc) -> None:
        self._views = list(zip(function.params, definition.views, strict=False))

    def access(self, buffer: Any, indices: Any) -> Access | None:
        """None where the buffer is the kernel's own."""
        return next((Access(view, buffer, list(indices)) for each, view in self._views if each.same_as(buffer)), None)

    def reads(self, body: Statement, pointer: str) -> list[Access]:
        found = (self.access(load.source, load.indices) for load in find_all(tvm.ir.TensorLoad, body))
        return [access for access in found if access and access.view.pointer == pointer]
