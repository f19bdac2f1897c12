"""The `sdot` schedule for plain Armv8, which multiplies by widening."""

from tmac_codegen.instructions import neon
from tmac_codegen.runtime.formats import Format

from .neon_dot import NeonDot


class NeonWideningDot(NeonDot):
    name = "neon-widening-dot"
    targets = ("neon",)
    multiply = staticmethod(neon.sdot_by_widening)

    def preference(self, format: Format, batch: int) -> int:
        return 20


schedule = NeonWideningDot()
