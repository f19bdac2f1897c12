"""What a schedule for a matrix product declares and may override."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from ..compiler.scheduling import Scheduler
from ..definitions import lookup, tables
from ..definitions.definition import Definition
from ..knobs import Knobs, Problem
from ..layouts.planes32 import planes32
from ..runtime.errors import TmacError
from ..runtime.formats import Format
from ..runtime.layout import Layout
from ..targets import Target
from . import checks
from .attention import AttentionSchedule
from .tunable import Tunable

PROMPT = 32  # tokens, from which a batch may be blocked over its inputs
PANEL_INPUTS = (0, 512, 1024, 2048, 4096)


def serves(layout_of: Callable[[Format], Layout], format: Format) -> Layout | None:
    """The layout that a function gives a format, unless it refuses the format."""
    try:
        return layout_of(format)
    except TmacError:
        return None


class Schedule(Tunable[Problem]):
    """A way to turn the definitions into fast code, with knobs to tune.

    Three knobs are also read by the library's driver, so every schedule has them:

    streams  The kernel walks this many runs of blocks side by side.
    tokens   The kernel takes this many tokens at a time.
    panel    At most this many blocks meet the whole batch before the next do.

    It may also have `panel_inputs`. Unless that is 0, about so many of a panel's inputs meet the batch at a time.

    With `matrix_threads`, only so many threads run its kernel, and the rest run that for `without_matrix_unit`.

    Blocks and tokens that are left over go to the kernel for `plainest`.

    `precompute_knobs` names the knobs that the precompute depends on. Each is passed by keyword to those of
    `precompute`, `define_precompute` and `span_bytes` that have a parameter of its name.
    """

    lossy: ClassVar[float] = 0  # the NMSE that it may reach, if over the usual bound. It is then used only by name.
    most_stack: ClassVar[int] = 0  # bytes. Unless it is 0, a kernel for a batch that takes more is refused.

    load_again: "Callable[[], Schedule] | None" = None  # set by whatever loaded it from a file

    def __init_subclass__(cls) -> None:
        checks.check_results(cls)

    def layout(self, format: Format) -> Layout:
        """Raises TmacError for a format that the schedule doesn't serve. No knob may change the layout."""
        return planes32(format)

    def layouts(self, format: Format) -> Sequence[Layout]:
        """The fastest first. Of those for a grid, the first is taken that the user's limit on memory allows."""
        return [self.layout(format)]

    def on(self, target: Target) -> "Schedule":
        """Itself, or a variant for one of its targets."""
        return self

    def reads(self, layout: Layout) -> bool:
        """Whether it can take some batches of weights that were packed for another schedule."""
        try:
            return layout in self.layouts(layout.format)
        except TmacError:
            return False

    def leaves_to_lookup(self, format: Format) -> bool:
        """Whether lookup decodes one token faster, if it can. Lookup's layouts then come before its own."""
        return False

    def first_batch(self, layout: Layout) -> int | None:
        """The batch from which it takes a layout over, untuned. With None, it is used only if tuning finds it faster.

        `planning.registry.rank` has the rule. Lookup gives 0, so that any schedule that starts at 1 comes before it.
        """
        return None

    def attention(self) -> Sequence[AttentionSchedule]:
        """The schedules for attention on its machine. A target takes those of its default schedule for Q8_0."""
        return []

    def define_precompute(self, layout: Layout) -> Definition:
        return tables.precompute(layout)

    def define_accumulate(self, layout: Layout, knobs: Knobs) -> Definition:
        return lookup.accumulate(layout, knobs["streams"], knobs["tokens"])

    def span_bytes(self, layout: Layout) -> int:
        """The workspace that the precompute fills for each span of a token."""
        return tables.workspace(layout).span_bytes

    @abstractmethod
    def precompute(self, sch: Scheduler, layout: Layout) -> None:
        """Transforms the precompute, through `compiler.scheduling.Scheduler`."""

    @abstractmethod
    def accumulate(self, sch: Scheduler, layout: Layout, knobs: Knobs) -> None:
        """Transforms the accumulate."""

    def allows(self, problem: Problem, knobs: Knobs) -> bool:
        """The constraints among the knobs."""
        fits = knobs["tokens"] <= problem.batch and knobs["streams"] <= knobs["panel"]
        return fits and (problem.batch >= PROMPT or not knobs.get("panel_inputs"))

    def is_elastic(self, knobs: Knobs) -> bool:
        """Whether the kernel loops over its tile two tokens at a time, so that it could as well stop at any batch."""
        return False

    def plainest(self) -> Knobs:
        """Knobs for one stream and one token. Threads' smallest tasks go to that kernel, so it prefetches if it can."""
        first = {name: values[0] for name, values in self.knobs.items()}
        if "prefetch" in first:
            first["prefetch"] = min(self.knobs["prefetch"], key=lambda distance: abs(distance - 2048))
        return Knobs(**first).but(streams=1, tokens=1)

    def without_matrix_unit(self, layout: Layout, knobs: Knobs) -> Knobs:
        """Knobs for a kernel that gives the same bits. It has the same tokens, and its streams divide these."""
        raise TmacError(f"{self.name} has the knob matrix_threads, so it must define `without_matrix_unit`")

    def check_contract(self) -> None:
        checks.check_declarations(self)

    def __reduce__(self) -> str | tuple[Any, ...]:
        """Another process can't import a file's class, so it loads the same source."""
        state: dict[str, Any] = {"name": self.name, "pins": self.pins}
        if self._samples:
            state |= {name: getattr(self, name) for name in ("_samples", "knobs", "precompute_knobs")}
        return (self.load_again, (), state) if self.load_again else super().__reduce__()
