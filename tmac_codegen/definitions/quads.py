"""The dot family's precompute: one token's activations become bytes, in the order in which the codes expand."""

from collections.abc import Callable

from ..runtime.layout import Layout
from .arithmetic import Arithmetic
from .codes import input_of
from .definition import Definition
from .rounding import Rounded, added_in_pairs, by_group, zero_in_base
from .types import Expr, Index
from .workspace import Workspace


def _excess(layout: Layout, arithmetic: Arithmetic) -> int:
    """`base` takes this many times Σ q from a sum. Folded bytes have no zero point left."""
    bias = arithmetic.bias(layout) - arithmetic.centre(layout)
    return bias if arithmetic.folds(layout) else zero_in_base(layout, bias)


def workspace(layout: Layout, arithmetic: Arithmetic) -> Workspace:
    parts = {"bytes": ((layout.span // 4, 4), "int8"), "unit": ((), "float32")}
    if _excess(layout, arithmetic):
        parts["base"] = (arithmetic.sums_in_span(layout),), "int32"
    if arithmetic.centre(layout):
        parts["corrections"] = (layout.span // 4 // arithmetic.quads_in_run(layout), 2), "int16"
    if layout.groups == 1 or layout.format.offsets:
        parts["total"] = by_group(layout)
    return Workspace(parts)


def inputs_of_sum(layout: Layout, arithmetic: Arithmetic, run: Index, pair: Index) -> list[Index]:
    """Those of a span whose products share a 16-bit sum."""
    length = arithmetic.quads_in_run(layout)
    return [input_of(layout, run * length + quad, 2 * pair + input) for quad in range(length) for input in (0, 1)]


def correction(layout: Layout, arithmetic: Arithmetic, q: Callable[[Index], Expr], run: Expr, pair: Expr) -> Expr:
    return added_in_pairs([q(at) for at in inputs_of_sum(layout, arithmetic, run, pair)]) * -arithmetic.centre(layout)


def precompute(layout: Layout, arithmetic: Arithmetic) -> Definition:
    rounded = Rounded(layout, workspace(layout, arithmetic), arithmetic.rounding(layout))
    groups = layout.groups // arithmetic.sums_in_span(layout)  # in a sum

    def in_order(span: Expr, quad: Expr, input: Expr) -> Expr:
        return rounded.q[span, input_of(layout, quad, input)]

    def base(span: Expr, group: Expr) -> Expr:
        first, *rest = (rounded.net[span, group * groups + each] for each in range(groups))
        return sum(rest, first) * -_excess(layout, arithmetic)

    def corrections(span: Expr, run: Expr, pair: Expr) -> Expr:
        return correction(layout, arithmetic, lambda input: rounded.q[span, input], run, pair)

    return rounded.definition(bytes=in_order, base=base, corrections=corrections)
