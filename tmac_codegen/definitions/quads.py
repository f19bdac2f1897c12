"""The dot family's precompute: one token's activations are rounded, and put in the order in which the codes expand."""

from collections.abc import Callable

from .accumulation import Accumulation
from .definition import Definition
from .rounding import Rounded, added_in_pairs, by_group
from .types import Expr, Index
from .workspace import Workspace


def activations(plan: Accumulation) -> str:
    """The part of the workspace that holds them."""
    return "shorts" if plan.shorts else "bytes"


def workspace(plan: Accumulation) -> Workspace:
    layout = plan.layout
    parts = {activations(plan): ((layout.span // 4, 4), "int16" if plan.shorts else "int8"), "unit": ((), "float32")}
    if plan.excess:
        parts["base"] = (plan.sums_in_span,), "int32"
    if plan.centre:
        parts["corrections"] = (layout.span // 4 // plan.stint, 2), "int16"
    if layout.groups == 1 or layout.format.offsets:
        parts["total"] = by_group(layout)
    return Workspace(parts)


def correction(plan: Accumulation, q: Callable[[Index], Expr], run: Expr, pair: Expr) -> Expr:
    return added_in_pairs([q(input) for input in plan.inputs_of_sum(run * plan.stint, plan.stint, pair)]) * -plan.centre


def precompute(plan: Accumulation) -> Definition:
    decoder, width = plan.decoder, plan.layout.span // plan.layout.groups
    rounded = Rounded(plan.layout, workspace(plan), plan.rounding, mixed=decoder.mixed if decoder.mixes else None)
    groups = plan.layout.groups // plan.sums_in_span  # in a sum

    def in_order(span: Expr, quad: Expr, input: Expr) -> Expr:
        return rounded.q[span, decoder.input_of(quad, input)]

    def total(span: Expr, group: Expr) -> Expr:
        return decoder.total(rounded.net[span, group], lambda input: rounded.q[span, group * width + input], width)

    def stored_total(span: Expr, group: Expr) -> Expr:
        shift = plan.total_shift
        return total(span, group) + (1 << shift - 1) >> shift if shift else total(span, group)

    def base(span: Expr, group: Expr) -> Expr:
        first, *rest = (total(span, group * groups + each) for each in range(groups))
        return sum(rest, first) * -plan.excess

    def corrections(span: Expr, run: Expr, pair: Expr) -> Expr:
        return correction(plan, lambda input: rounded.q[span, input], run, pair)

    return rounded.definition(bytes=in_order, shorts=in_order, total=stored_total, base=base, corrections=corrections)
