"""Every schedule on every layout that it reads, with a library and sample weights for each."""

import functools
import itertools
import os
from dataclasses import dataclass
from random import Random

import numpy as np
from tools import needs_qemu, qemu_cpu, qemu_runner, require_to_run
from traits import DETAILS, PATHS, covering, decoders, levels, schedules, wide_values, within

from tmac_codegen import Format, Grid, QuantizedWeights, TmacError, quantize
from tmac_codegen.devices.remote_library import RemoteLibrary
from tmac_codegen.knobs import Problem
from tmac_codegen.library.linking import link
from tmac_codegen.planning import registry
from tmac_codegen.planning.choosing import BATCH_RANGES
from tmac_codegen.planning.contents import Choice, Entry, Plan
from tmac_codegen.runtime import Library, reals
from tmac_codegen.runtime.formats import GGUF_TYPES
from tmac_codegen.runtime.layout import Layout
from tmac_codegen.schedule import Schedule
from tmac_codegen.targets import TARGETS, Target, find_target
from tmac_codegen.workloads import Workload, reference

NAMED = os.environ.get("TMAC_TESTED_SCHEDULE")
SCHEDULES = [registry.find_schedule(NAMED)] if NAMED else registry.installed()
ALLOWANCE = SCHEDULES[0].lossy if NAMED else 0
GAUSSIAN_BOUND, GENERAL_BOUND = max(1.2e-4, ALLOWANCE), max(5e-4, 4 * ALLOWANCE)

HOST = find_target("host")
GGUF_FORMATS = set(map(Format.parse, GGUF_TYPES))
FORMATS = [
    *GGUF_TYPES,
    *("w1g32z", "w1g64r", "w1g256o"),
    *("w2g128z", "w2g16r", "w2g32o"),
    *("w3g128", "w3g128z", "w3g256r", "w3g64o"),
    *("w4g128z", "w4g64r", "w4g16", "w4g256zo", "w6g64z", "w7g32", "w8g128z"),
    *("w2g64ro-f32", "w4g128-f32", "w3g32ro-bf16"),
    *("w4g32c-e8m0", "w4g16c-e4m3"),  # FP4's scales, with any codebook
    *("w2grow", "w4growzo", "w3g100z", "w4g7", "w2g1000o"),
    *("w4g32o-k256u8", "w4g32-k128s8", "w1g16o-k128u2-f32"),  # the widest and the narrowest sub-scales
]
_ODD_RUNS = [run for run in itertools.product(range(4), repeat=4) if sum(run) % 2]
WIDE_GRID = Format(3, 256, grid=Grid(_ODD_RUNS, (1, 5, 24, 127, -1, -5, -24, -127), 8, flag_run=1, name="wide"))
BINARY_CODED = [  # the widest range that planes take, with one level of scales and with two, and a narrow one
    Format(3, 100, grid=Grid.binary_coded((23, 13, 7), 16)),
    Format(4, 32, super_group=256, sub_bits=6, sub_signed=True, grid=Grid.binary_coded((22, 11, 7, 3), 16)),
    Format(2, 128, grid=Grid.binary_coded((3, 1))),
]
_TRITS = list(itertools.product(range(3), repeat=4))
OWN_TERNARY = [  # values with one level of scales: with a factor in common, and with unequal middles
    Format(2, 256, grid=Grid(_TRITS, (-2, 0, 2, 0), name="doubled")),
    Format(3, 256, grid=Grid(_TRITS, (-3, 1, 5, 0, -6, -2, 2, 0), 4, flag_run=8, name="shifted")),
]
_OWN_GRIDS = WIDE_GRID, *BINARY_CODED, *OWN_TERNARY
EVERY_FORMAT = list(dict.fromkeys([*map(Format.parse, [*FORMATS, "w2g128-ternary"]), *_OWN_GRIDS]))


@dataclass(frozen=True)
class Case:
    target: Target
    schedule: Schedule
    layout: Layout

    def __str__(self):
        target = f"{'emulated-' * self.target.emulated}{self.target.name}"
        return f"{self.schedule.name}-{self.layout.name}-{self.format}-on-{target}"

    @property
    def format(self):
        return self.layout.format

    @property
    def lineup(self):
        return registry.Lineup(self.target, self.layout, (self.schedule,))


def serves(schedule, format):
    try:
        schedule.layout(format)
    except TmacError:
        return False
    return True


@functools.cache
def layouts_of(schedule, format):
    return schedule.layouts(format) if serves(schedule, format) else []


def cases_of(target, schedule):
    """Each format in the schedule's own layouts, and in any other that it reads."""
    owners = [schedule, *registry.installed()]
    layouts = dict.fromkeys(each for owner in owners for format in EVERY_FORMAT for each in layouts_of(owner, format))
    return [Case(target, schedule, layout) for layout in layouts if schedule.reads(layout)]


def _all_cases():
    """Each schedule on the plainest target that it serves: natively, under QEMU if that can run it, or emulated."""
    for schedule in SCHEDULES:
        target = [target for target in TARGETS.values() if target.name in schedule.targets][-1]
        runnable = target if target.runs_here or needs_qemu(target) else target.emulation()
        cases = cases_of(runnable, schedule.on(target))
        if HOST.name in schedule.targets and schedule.on(HOST) is not schedule:  # its variants differ only in grids
            cases = [*(case for case in cases if case.format.grid), *cases_of(HOST, schedule.on(HOST))]
        yield from cases


def _is_usual(case):
    """Whether untuned decoding takes this kernel, on this CPU or on one with only AVX2."""
    if not (case.target == HOST or (case.target == TARGETS["avx2"] and case.format in GGUF_FORMATS)):
        return False
    rivals = registry.lineup(case.target, case.format)
    return (rivals.layout, rivals.favourite(1).name) == (case.layout, case.schedule.name)


EVERY_CASE = list(_all_cases())
# These differ from another schedule in one instruction, which the details of codes and scales don't touch.
_NEAR_TWINS = "amx-dot", "avx-vnni-dot", "neon-widening-dot"
# QEMU is slow at RISC-V's vectors, so the quick tests run only that target's defaults.
_OWN = [
    case for case in EVERY_CASE if case.target.arch != "riscv64" and case.schedule.name not in (*_NEAR_TWINS, "sme-dot")
]
# It is slow at SME's too. test_sme.py compares more of those kernels with their partners, bit for bit.
_SME = [case for case in EVERY_CASE if case.schedule.name == "sme-dot"]
_TWINS = [case for case in EVERY_CASE if case.schedule.name in _NEAR_TWINS]
_QUICK = {
    *covering(_OWN, within(schedules, *PATHS, *DETAILS)),
    *covering(_TWINS, within(schedules, *PATHS, levels, wide_values)),
    *covering(_SME, decoders, levels),
}
# The others are marked as slow.
CASES = [case for case in EVERY_CASE if NAMED or case in _QUICK or _is_usual(case)]


def library_files(case, batch=None):
    """With the kernels for one token and for a batch. By default, its size varies from case to case."""
    first = min(case.schedule.first_batch(case.layout) or 0, BATCH_RANGES[-1])
    sizes = [size for size in BATCH_RANGES[1:] if size >= first]
    batches = 1, batch or Random(str(case)).choice([*sizes, sizes[-1]])
    problems = (Problem(Workload(case.format, 512, 1024), batch) for batch in batches)
    choices = [Choice(problem.batch, case.schedule, case.schedule.heuristic(problem), "") for problem in problems]
    return link([Entry(case.target, case.layout, [Plan(512, 1024, 1, choices)])], "tmac", static=False)


def loaded(target, files):
    return (
        RemoteLibrary(qemu_runner(target.arch, qemu_cpu(target)), files)
        if needs_qemu(target)
        else Library.in_memory(files)
    )


@functools.cache
def library_of(case):
    require_to_run(case.target)
    return loaded(case.target, library_files(case))


def gaussian(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def random_weights(format, outputs, inputs, seed=0, **fixed):
    """Every field spread over its whole range, apart from those that are `fixed` at a number or an array.

    In a grid, codes that are fixed at a number become the entry and the flag that are nearest to it.
    """
    random, top = np.random.default_rng([seed, outputs, inputs]), (1 << format.bits) - 1
    per_group, per_scale = (outputs, format.groups(inputs)), (outputs, format.scale_groups(inputs))

    def real(low, high, shape):
        return reals.rounded(random.uniform(low, high, shape), format.real)

    def sub():
        dtype = np.int8 if format.sub_signed else np.uint8
        return random.integers(*format.sub_range, per_group, dtype, endpoint=True) | dtype(format.sub_odd)

    fields = {"codes": random.integers(0, top, (outputs, inputs), np.uint8, True), "scales": real(-1, 1, per_scale)}
    if format.grid:
        fields["codes"] = reference.grid_codes(format, outputs, inputs, random)
    if format.grid and np.isscalar(fixed.get("codes")):
        fixed["codes"] = nearest_codes(format, fixed["codes"], inputs)
    if format.zeros != "constant":
        fields["zeros"] = real(0, top, per_group) if format.zeros == "real" else random.integers(0, top + 1, per_group)
    elif format.fixed_zero is not None:
        fields["zeros"] = format.fixed_zero
    else:
        fields["zeros"] = 0 if format.codebook else format.middle
    if format.offsets:
        fields["offsets"] = real(-1, 1, per_scale)
    if format.factors:
        fields["scales"], fields["factors"] = real(0, 480, per_scale), random.uniform(-0.01, 0.01, outputs)
    if format.factors and "scales" in fixed:
        fixed |= {"scales": 1, "factors": fixed["scales"]}
    if format.real == "e8m0" and "scales" in fixed:  # it has no sign and no 0
        fixed["scales"] = reals.rounded(np.float32([fixed["scales"] or 1]), "e8m0")
    if format.codebook:
        fields["codebook"] = np.rint(np.linspace(-1, 1, top + 1) ** 3 * format.codebook_range[1])
    if format.super_group:
        fields["sub_scales"] = sub()
    if format.super_group and format.offsets:
        fields["sub_offsets"] = sub()
    for name, value in fixed.items():
        if name == "order":
            fields[name] = value
        elif name in fields:
            fields[name] = np.full_like(fields[name], value) if np.ndim(fields[name]) else value
    levels = {"sub_bits": format.sub_bits, "super_group": format.super_group, "sub_odd": format.sub_odd}
    weights = QuantizedWeights(bits=format.bits, group_size=format.group or -1, grid=format.grid, **fields, **levels)
    assert weights.fits(format)
    weights.format = format
    return weights


def nearest_codes(format, code, inputs):
    """A row of one of the grid's entries, with one flag."""
    flag = code & 1 << format.bits - 1 if format.grid.flag_run else 0
    entries = format.grid.levels.astype(int) | flag
    return np.resize(entries[np.abs(entries - code).sum(1).argmin()], inputs)


def gaussian_weights(format, outputs, inputs):
    """`quantize` knows only one codebook, so such formats get random codes."""
    if format.codebook:
        return random_weights(format, outputs, inputs)
    if format.grid:
        return reference.Sample(Workload(format, outputs, inputs)).weights
    return quantize(gaussian(outputs, inputs, seed=1) * 0.02, format, search=False)


def error_against_terms(y, weights, x, bias=0.0):
    """The squared error, over that of the products' terms: a few outputs can't upset it by cancelling."""
    dense, x = weights.dequantize().astype(np.float64), np.asarray(x, np.float64)
    terms = np.square(x).reshape(-1, weights.inputs).sum(0) @ np.square(dense).sum(0)
    error = np.sum((y - x @ dense.T - bias) ** 2)
    return error / terms if error else 0.0
