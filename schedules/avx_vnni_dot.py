"""The VNNI schedule on 32-byte vectors, for CPUs that have AVX-VNNI and no AVX-512."""

from tmac_codegen.instructions import avx2
from tmac_codegen.knobs import Knobs, Problem
from tmac_codegen.runtime.formats import Format

from .avx512_dot import Avx512Dot


class AvxVnniDot(Avx512Dot):
    name = "avx-vnni-dot"
    targets = ("avx-vnni",)
    floats = 8
    most_sums = 6
    look_up_codebook = avx2.LOOK_UP_CODEBOOK

    def preference(self, format: Format, batch: int) -> int:
        return 60 if format.bits >= (4 if format.super_group else 3) else 20

    def heuristic(self, problem: Problem) -> Knobs:
        if problem.batch < 4:
            tokens = min(problem.batch, 2)
            return Knobs(streams=4 // tokens, tokens=tokens, held=tokens, prefetch=2048, unroll=2, panel=32)
        return Knobs(streams=1, tokens=4 if problem.batch < 16 else 16, held=4, prefetch=4096, unroll=2, panel=16)


schedule = AvxVnniDot()
