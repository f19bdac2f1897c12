"""The lookup schedule for weights in base 3. Only its tables are made in another way."""

from tmac_codegen.compiler.scheduling import Scheduler
from tmac_codegen.compiler.steps import round_by_spans, unroll, vectorize
from tmac_codegen.definitions import ternary
from tmac_codegen.definitions.definition import Definition
from tmac_codegen.runtime.layout import Layout

from .lookup import LookupSchedule


class TernarySchedule(LookupSchedule):
    """Its machine's `lookup` is the one for base 3."""

    def first_batch(self, layout: Layout) -> int | None:
        """A grid with no values can lie on two plain planes, which are a little faster if memory allows them."""
        return 0 if layout.values else None

    def define_precompute(self, layout: Layout) -> Definition:
        return ternary.precompute(layout)

    def span_bytes(self, layout: Layout) -> int:
        return ternary.workspace(layout).span_bytes

    def precompute(self, sch: Scheduler, layout: Layout) -> None:
        round_by_spans(sch, None, self.machine.lanes("float32"))
        unroll(sch, sch.loops("tables").table)
        vectorize(sch, "tables", 16)
