"""What the search knows of a candidate: quantities that mean the same for every shape, format and family.

Each CPU has a model of its own, so the sizes of its caches are constants, which the trees find as thresholds in bytes.
"""

from ..knobs import AnyProblem, AttentionProblem, Problem
from ..planning.choosing import batch_range
from .building import Candidate

NEAR = 0.25  # the likeness of another format, at a similar batch


def features(problem: AnyProblem, candidate: Candidate, rows: int) -> dict[str, float]:
    """`rows` are those of the layout's blocks."""
    schedule, knobs = candidate
    own = _of_product(problem, candidate, rows) if isinstance(problem, Problem) else _of_attention(problem, candidate)
    return {f"is {schedule.name}": 1, **{f"knob {name}": value for name, value in knobs.items()}, **own}


def _of_attention(problem: AttentionProblem, candidate: Candidate) -> dict[str, float]:
    """Only one problem's trials train its model, so the knobs say nearly everything."""
    return {"share of rows wasted": -problem.rows % candidate.knobs["rows"] / problem.rows}


def _of_product(problem: Problem, candidate: Candidate, rows: int) -> dict[str, float]:
    (schedule, knobs), workload, format = candidate, problem.workload, problem.workload.format
    streams, tokens, blocks = knobs["streams"], knobs["tokens"], -(-workload.outputs // rows)
    panels = -(-blocks // knobs["panel"])  # as the driver cuts them
    panel = -(-blocks // (panels * streams)) * streams
    share_at_once = 1 / -(-workload.inputs // (knobs.get("panel_inputs") or workload.inputs))  # of the inputs
    found: dict[str, float] = {
        "batch": problem.batch,
        "threads": problem.threads,
        "bytes for each weight": workload.nbytes / workload.outputs / workload.inputs,
        "inputs for each scale": format.group or workload.inputs,
        "super-group": format.super_group,
        "looked up": bool(format.codebook or format.grid),
        "block bytes": workload.nbytes / blocks,
        "panel bytes": workload.nbytes / blocks * panel * share_at_once,
        "panels for each thread": panels / problem.threads,
        "activations in a tile": tokens * workload.inputs * share_at_once,
        "activations in the batch": problem.batch * workload.inputs * share_at_once,
        "share of tokens left over": problem.batch % tokens / problem.batch,
        "share of blocks left over": blocks % streams / blocks,
        "bytes in flight": streams * knobs.get("prefetch", 0),
        "unrolled work": streams * tokens * knobs.get("unroll", 1),
    }
    if machine := getattr(schedule, "machine", None):
        share = 4 * rows / (machine.vector_bytes * machine.registers)  # of the registers, for a block's 32-bit sums
        found["registers for the tile"] = streams * tokens * share
        if held := knobs.get("held"):  # some families hold so many tokens, and others so many streams
            found["registers for held tokens"] = streams * held * share
            found["registers for held streams"] = held * tokens * share
            found["turns for each tile"] = tokens / held
    return found


def likeness(one: AnyProblem, other: AnyProblem) -> float:
    """The weight of one problem's trials in the other's model: less for another format or range of batches."""
    if one == other:
        return 1
    of_format = 0.5 if one.workload.format == other.workload.format else NEAR
    return of_format if batch_range(one.batch) == batch_range(other.batch) else of_format / 10
