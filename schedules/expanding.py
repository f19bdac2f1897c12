"""Steps that place a decoder's stages, for the dot and matrix schedules."""

from tmac_codegen.compiler.prefetching import Reads
from tmac_codegen.compiler.scheduling import Loop, Scheduler
from tmac_codegen.compiler.steps import unroll
from tmac_codegen.decoders.decoder import Decoder, Turns
from tmac_codegen.machines import portable
from tmac_codegen.machines.machine import Machine


def expand(sch: Scheduler, decoder: Decoder, machine: Machine, under: Loop) -> Loop:
    """Expands the codes that one turn of a loop needs. Returns the loop over their quads, to be unrolled."""
    if not sch.has("code_shorts"):
        return _expand_to_bytes(sch, decoder, machine, under)
    quad = sch.place("code_shorts", under).quad
    sch.tile("code_shorts", portable.shorts_of_bytes(machine.dot.rows))
    _expand_to_bytes(sch, decoder, machine, quad)
    sch.use_instruction("code_shorts")
    return quad


def _expand_to_bytes(sch: Scheduler, decoder: Decoder, machine: Machine, under: Loop) -> Loop:
    quad = sch.place("expanded", under).quad
    decoder.expand(sch, machine, quad)
    return quad


def unpack_span(
    sch: Scheduler, decoder: Decoder, machine: Machine, span: Loop, quad: Loop, count: int = 1, straight: bool = False
) -> Reads:
    """Finishes expanding a whole span's codes at its start. Each turn of `quad` expands `count` quads.

    The slabs are a loop, unless the code is to be `straight`.
    """
    slab = quad
    if decoder.slab:
        _, slab, quad = sch.split(quad, [*([1, None] if straight else [None, 1]), decoder.slab // 4 // count])
    reads = decoder.unpack(sch, machine, Turns(span, slab, quad, count))
    unroll(sch, slab, quad)
    return reads
