"""Steps that expand codes to bytes, for the dot and matrix schedules."""

from tmac_codegen.compiler.overlapping import overlap
from tmac_codegen.compiler.prefetching import Reads
from tmac_codegen.compiler.scheduling import Loop, Scheduler
from tmac_codegen.compiler.steps import sum_with_instruction, unroll, vectorize
from tmac_codegen.definitions import codes
from tmac_codegen.definitions.grids import CHUNK, table_of
from tmac_codegen.definitions.planes import SLAB
from tmac_codegen.machines import portable
from tmac_codegen.machines.machine import Machine
from tmac_codegen.runtime.layout import Layout

SLAB_QUADS = SLAB // 4


def goes_by_slabs(sch: Scheduler) -> bool:
    """Whether the codes are planes or a grid's symbols, which are unpacked 32 inputs at a time."""
    return sch.has("words")


def expand(sch: Scheduler, layout: Layout, machine: Machine, under: Loop) -> Loop:
    """Expands the codes that one turn of a loop needs. Returns the loop over their quads, to be unrolled."""
    lanes = machine.vector_bytes
    loops, stage = sch.place("expanded", under), "expanded"
    if sch.has("indices"):
        stage = "indices"
        sch.place(stage, loops.quad)
        rows = sch.tile("expanded", machine.dot.look_up_codebook).row
        sch.place("biased", loops.stream)  # LLVM takes it out of the loops
        vectorize(sch, "biased", 16)
    if goes_by_slabs(sch):
        sch.place("words", loops.quad)
        vectorize(sch, "words", machine.lanes("uint32"))
        addend = codes.addend(layout, machine.dot.arithmetic)
        unroll(sch, sch.tile(stage, portable.bytes_of_words(machine.lanes("uint32"), addend)).row)
    else:
        if sch.has("unshared"):
            sch.place("unshared", loops.quad)  # LLVM shares it among a step's quads
            vectorize(sch, "unshared", min(lanes, 32))
        vectorize(sch, stage, lanes)
    if stage == "indices":
        sum_with_instruction(sch, "expanded", rows, lanes)
        unroll(sch, rows)
    return loops.quad


def unpack_slabs(sch: Scheduler, layout: Layout, machine: Machine, slab: Loop, span: Loop) -> Reads:
    """Finishes `expand` for codes that go by slabs. `slab` is an unrolled loop that takes one in each turn."""
    reads = Reads(slab, SLAB / layout.step)
    for number, piece in enumerate(layout.pieces_of("codes")):
        sch.place(f"planes{number}", slab)
        unroll(sch, sch.tile(f"planes{number}", portable.gather_planes(layout, piece)).stream)
        sch.use_instruction(f"planes{number}")
    if sch.has("levels") and (instruction := machine.dot.look_up_grid(layout)):
        levels = sch.place("levels", slab)
        sch.place("whole_symbols", levels.chunk)
        vectorize(sch, "whole_symbols", machine.vector_bytes)
        sch.tile("levels", instruction)
        sch.use_instruction("levels")
        unroll(sch, levels.stream, levels.chunk)
    elif sch.has("levels"):
        reads = _load_entries(sch, layout, machine, slab, span)
    sch.use_instruction("indices" if sch.has("biased") else "expanded")
    return reads


def _load_entries(sch: Scheduler, layout: Layout, machine: Machine, slab: Loop, span: Loop) -> Reads:
    """A grid's entries are loaded one by one, and reach the vectors through memory, a turn before they are needed."""
    turns = sch.get_loops("words")[sch.depth("words", slab) - 1]
    levels = sch.place("levels", span)
    making, chunk = sch.split(levels.chunk, [sch.extent(turns), None])
    sch.reorder(making, levels.stream, chunk)
    if len(layout.pieces_of("symbols")) == 1:
        sch.compute_inline("whole_symbols")
        reading = chunk
    else:
        reading = sch.place("whole_symbols", span).chunk
        vectorize(sch, "whole_symbols", machine.vector_bytes)
    sch.tile("levels", portable.load_entries(layout, machine.dot.has_bit_fields))
    sch.use_instruction("levels")
    unroll(sch, reading, levels.stream, chunk)
    overlap(sch, making, turns)
    return Reads(reading, CHUNK // layout.rows * table_of(layout).run / layout.step)


def expand_span(sch: Scheduler, layout: Layout, machine: Machine, span: Loop) -> Reads:
    """Expands a whole span's codes at its start."""
    quad = expand(sch, layout, machine, span)
    if not goes_by_slabs(sch):
        unroll(sch, quad)
        return Reads(quad, 4 / layout.step)
    _, slab, quad = sch.split(quad, [None, 1, SLAB_QUADS])
    reads = unpack_slabs(sch, layout, machine, slab, span)
    unroll(sch, slab, quad)
    return reads
