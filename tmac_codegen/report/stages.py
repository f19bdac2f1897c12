"""`show`: a kernel at each stage of its making, as text."""

from ..compiler import estimating
from ..knobs import AttentionProblem, Pins, Problem
from ..layouts.drawing import draw
from ..planning import choosing
from ..planning.attention import attention_lineup, kernels_of
from ..planning.kernels import Kernel
from ..planning.programs import Program
from ..planning.registry import DEFAULTS, Wanted
from ..runtime.errors import TmacError
from ..targets import Target


def show(problem: Problem, target: Target, stage: str, wanted: Wanted = DEFAULTS) -> str:
    """For the kernel that `export` would choose."""
    (known,) = choosing.winners([target], any_cpu=not target.runs_here)
    rivals = choosing.lineup_in_use(target, problem.workload.format, known, wanted)
    rivals.require_pins_to_fit(problem)
    choice = choosing.choose(problem, rivals, known)
    kernel = Kernel(target, choice.schedule, rivals.layout, choice.knobs)
    return (
        f"# {problem}, {target.name}: {choice.schedule.name} {choice.knobs} ({choice.origin})\n{_text(kernel, stage)}"
    )


def show_attention(problem: AttentionProblem, target: Target, stage: str, pins: Pins = ()) -> str:
    """Each of the kernels that `export` would choose."""
    if stage == "layout":
        raise TmacError("attention reads the cache as it lies, and so has no layout to draw")
    (known,) = choosing.winners([target], any_cpu=not target.runs_here)
    choice = attention_lineup(target, problem.workload.cache, pins).choose(problem, known)
    kernels = kernels_of(target, problem.workload.cache, choice.schedule, choice.knobs)
    head = f"# {problem}, {target.name}: {choice.schedule.name} {choice.knobs} ({choice.origin})"
    if stage == "cycles":
        each = (f"{part}: {kernel.cycles():.0f}" for part, kernel in kernels.items())
        tile = f"{choice.knobs['rows']} rows and {choice.knobs['keys']} keys"
        return "\n".join([head, f"Cycles for {tile}, estimated for {target.core} by {estimating.PROGRAM}:", *each])
    return "\n".join([head, *(f"# {part}\n{_code(kernel, stage)}" for part, kernel in kernels.items())])


def _code(kernel: Program, stage: str) -> str:
    if stage in ("te", "tir"):
        with kernel.blaming_the_schedule():
            definition = kernel.definition()
            return str((definition.function() if stage == "te" else kernel.scheduled(definition)).script())
    return str(kernel.module("tmac").inspect_source("ll" if stage == "llvm" else "asm"))


def _text(kernel: Kernel, stage: str) -> str:
    if stage == "cycles":
        found = kernel.estimate()
        return (
            f"{found.cycles:.2f} cycles for each 1000 weights and each token, estimated for {found.core} by "
            f"{estimating.PROGRAM}\n{found.spills} vector loads and stores on the stack in the inner loop"
        )
    return draw(kernel.layout) if stage == "layout" else _code(kernel, stage)
