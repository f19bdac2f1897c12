"""What sets one kernel's code apart from another's. A test names the traits that it needs, and `covering` finds cases.

Each function gives a case's traits of one sort, as a set.
"""

from tmac_codegen.decoders import decoder_for
from tmac_codegen.machines.plans import plans
from tmac_schedules.dot import DotSchedule


def plan_of(case):
    return case.schedule.plan(case.layout) if isinstance(case.schedule, DotSchedule) else None


def schedules(case):
    return {(case.target.name, case.schedule.name)}


def layouts(case):
    return {case.layout.name}


def decoders(case):
    if not (plan := plan_of(case)):
        return {"Tables"}
    inner = getattr(plan.decoder, "indices", None)
    return {type(plan.decoder).__name__ + (f" around {type(inner).__name__}" if inner else "")}


def accumulations(case):
    if not (plan := plan_of(case)):
        return {"lookup"}
    allowed = plans(decoder_for(case.layout), case.schedule.machine.dot)
    name = next((name for name, each in allowed.items() if each == plan), "its own")
    ways = {"folded": plan.decoder.folded, "shorts": plan.shorts, "weighing": plan.weighs}
    rounding = f"to {plan.rounding.limit}" if plan.rounding.run == 1 else f"by {plan.rounding.run}"
    return {" ".join([name, *filter(ways.get, ways), rounding])}


def arithmetics(case):
    return {plan.arithmetic if (plan := plan_of(case)) else "lookup"}


def codes(case):
    """How the bits lie, and how a grid is looked up."""
    layout, table = case.layout, case.layout.table
    pieces = {(piece.digits, piece.first_bit) for piece in layout.pieces if piece.field in ("codes", "flags")}
    grid = table and (table.width, table.entry_bytes, len(table.entries) > 128)
    return {*pieces, ("grid", grid), ("codebook", case.format.codebook), ("weighted", bool(layout.planes))}


def wide_values(case):
    """Whether a grid's values are too far apart for two products of whole bytes to fit in 16 bits."""
    values = case.format.grid.values or [0]
    return {max(values) - min(values) > 128}


def levels(case):
    """How many levels of scales there are, and whether offsets go with them."""
    return {(bool(case.format.super_group), case.layout.groups > 1, case.format.offsets)}


def zeros(case):
    return {case.format.zeros}


def reals(case):
    return {case.format.real}


def within(outer, *sorts):
    """Each trait of these sorts, once for each trait of `outer` that it occurs with."""
    return lambda case: {(scope, own) for scope in outer(case) for own in _traits(case, sorts)}


def _traits(case, sorts):
    return {(sort, trait) for sort in sorts for trait in sort(case)}


def covering(cases, *sorts):
    """A few of the cases, in their order, that between them have all the traits of these sorts that any has."""
    numbers = {}
    left = [{numbers.setdefault(trait, len(numbers)) for trait in _traits(case, sorts)} for case in cases]
    chosen = []
    while any(left):
        chosen.append(left.index(best := max(left, key=len)))
        left = [own - best for own in left]
    return [cases[place] for place in sorted(chosen)]


PATHS = layouts, decoders, accumulations  # through a schedule
DETAILS = codes, wide_values, within(layouts, levels), zeros, reals
