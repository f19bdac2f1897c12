"""Blocking over inputs: any accumulate, restated so that the driver can call it on a few records at a time.

    y  =  (y so far, unless `first` is 0)  +  Σ records from `first`   the same terms

The terms are added in the same order as before, so the outputs have the same bits however the records are cut.
"""

from dataclasses import replace
from typing import Any

import numpy as np
from tvm import te, tirx

from .definition import Definition, View
from .rewriting import substitute
from .types import Expr

EARLIER = "earlier"  # the argument that holds y so far


def resumable(definition: Definition) -> Definition:
    """For what `Operands.sum_over_spans` gives. `records` then counts those of one call, out of `all_records`."""
    scalars: Any = definition.scalars
    sizes = {each.name: each for each in scalars}
    *inputs, output = definition.views
    y: Any = output.tensor
    earlier = te.placeholder(y.shape, y.dtype, EARLIER)

    def resumed(*index: Expr) -> Expr:
        summed = te.comm_reducer(lambda a, b: a + b, lambda _: tirx.Select(sizes["first"] > 0, earlier[*index], 0.0))
        (whole,), places = y.op.body, {axis.var: at for axis, at in zip(y.op.axis, index, strict=True)}
        return summed(substitute(whole.source[0], places), list(whole.axis))

    def from_first(view: View) -> View:
        strides = [substitute(stride, {sizes["records"]: sizes["all_records"]}) for stride in view.strides]
        record = dict(zip(view.axes, strides, strict=False)).get("record", 0)
        skipped = sizes["first"] * record * np.dtype(str(view.tensor.dtype)).itemsize
        return replace(view, offset=view.offset + skipped, strides=strides)

    names = list(output.axes)
    outputs = (
        replace(output, tensor=each) for each in (earlier, te.compute(y.shape, resumed, "y", varargs_names=names))
    )
    return replace(definition, views=[*map(from_first, inputs), *outputs])
