"""A definition: a TensorExpr program, and the way that its tensors lie behind a C function's arguments."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import tvm
from tvm import te, tirx

from .types import Expr, Index, PrimFunc, Tensor

FURTHER = "tirx.tmac_further"
tvm.ir.register_op_attr(FURTHER, "TCallEffectKind", tirx.CallEffectKind.Pure.value)
tvm.ir.register_op_attr(FURTHER, "TScriptPrinterName", "further")


@dataclass(frozen=True)
class View:
    """A tensor that lies `offset` bytes behind a pointer argument.

    `strides` are those of its leading axes, in elements. The other axes are dense.
    `axes` names the leading axes, for the passes that need to find one.
    """

    tensor: Tensor
    pointer: str
    offset: Index = 0
    strides: Sequence[Index] = ()
    axes: Sequence[str] = ()


@dataclass(frozen=True)
class Definition:
    """The C function takes `pointers`, then `scalars`. The pointer named `constants` is given those bytes."""

    pointers: Sequence[str]
    scalars: Sequence[Expr]
    views: Sequence[View] = field(repr=False)
    constants: bytes = field(default=b"", repr=False)

    def function(self) -> PrimFunc:
        """The program with no schedule."""
        return te.create_prim_func([*(view.tensor for view in self.views), *self.scalars], "int64")


def size(name: str) -> Expr:
    """A size that is known only at run time."""
    return te.var(name, "int64")


def axis(extent: Index, name: str) -> Expr:
    """An axis to sum over."""
    return te.reduce_axis((0, extent), name)


def looked_up(value: Expr, entry: Index, index: Expr) -> Expr:
    """`table[index]`, once summed over `entry`, where `value` is `table[entry]`.

    TVM can't match an indirect load with an instruction, but it can match this.
    """
    return tirx.Select(index == entry, value, tirx.const(0, str(value.ty)))


def further(element: Expr, distance: Expr) -> Expr:
    """The element of a constant that lies `distance` past this one: an indirect load, in a form that TVM can match."""
    element = tirx.convert(element)
    return tirx.call_intrin(element.ty, FURTHER, element, distance)


def nibble(byte: Expr, shift: Index) -> Expr:
    return byte.astype("int64") >> shift & 15
