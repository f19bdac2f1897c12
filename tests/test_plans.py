"""The accumulations: that each is reachable and tested, that their bound is right, and which kernel is the default."""

import functools
import itertools
import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from kernel_cases import CASES, EVERY_CASE, EVERY_FORMAT, WIDE_GRID, layouts_of
from traits import accumulations, decoders, plan_of

from tmac_codegen import Format
from tmac_codegen.decoders import KINDS, decoder_for
from tmac_codegen.decoders.nibbles import Inserted, Mixed
from tmac_codegen.definitions.rounding import Rounding
from tmac_codegen.machines.plans import BY_PAIRS, BYTES, plans
from tmac_codegen.planning import registry
from tmac_codegen.targets import TARGETS
from tmac_schedules.dot import DotSchedule

ACCUMULATIONS = {
    "lookup",
    *("plain to 127", "plain by 2", "plain folded to 127", "plain shorts to 4095", "plain shorts to 127"),
    "centred to 127",
    *("fused by 2", "fused weighing to 127", "fused weighing by 2", "fused weighing by 4"),
}


def test_the_quick_cases_have_every_accumulation_and_decoder():
    assert {name for case in CASES for name in accumulations(case)} >= ACCUMULATIONS
    assert {kind.__name__ for kind in KINDS} <= {name for case in CASES for name in decoders(case)}
    assert any(case.format == WIDE_GRID and case.schedule.name == "avx2-dot" for case in CASES)


@pytest.mark.parametrize("target", {each.features: each.name for each in TARGETS.values()}.values())
def test_every_plan_that_a_target_allows_is_some_rivals(target):
    rivals = [each.on(TARGETS[target]) for each in registry.installed() if target in each.targets]
    dots = [rival for rival in rivals if isinstance(rival, DotSchedule)]
    layouts = {layout for rival in rivals for format in EVERY_FORMAT for layout in layouts_of(rival, format)}
    missing, seen = set(), 0
    for layout in layouts:
        readers = [rival for rival in dots if rival.reads(layout)]
        taken = {rival.plan(layout) for rival in readers}
        # A schedule may expand the same plan's codes in a quicker way.
        taken |= {
            replace(plan, decoder=decoder_for(layout)) for plan in taken if type(plan.decoder) in (Mixed, Inserted)
        }
        for rival in readers:
            allowed = plans(decoder_for(layout), rival.machine.dot)
            missing |= {(name, layout.name, str(layout.format)) for name, plan in allowed.items() if plan not in taken}
            seen += len(allowed)
    assert seen
    # Centring is only known to pay in a matrix product, so CPUs with signed bytes and none have no schedule for it.
    lacks_matrix = dots[0].machine.dot.arithmetic.signed and not any(rival.machine.matrix for rival in dots)
    assert {name for name, *_ in missing} == ({"centred"} if lacks_matrix else set()), missing


@functools.cache
def greatest_total(rounding, count):
    """Of |q| over so many activations of a run, by trying every way to share the run's magnitude out in half units."""
    budget = 2 * rounding.run * rounding.limit
    best = np.zeros(budget + 1, int)  # for each magnitude that may be spent
    for _ in range(count):
        before, best = best, best.copy()
        for halves in range(1, 1 + (2 * rounding.cap or budget)):
            best[halves:] = np.maximum(best[halves:], before[: len(before) - halves] + (halves + 1) // 2)
    return best[-1]


def worst_sum(plan, quads, centre):
    """The greatest magnitude of any 16-bit sum over so many quads, whatever the weights and activations."""
    lowest, highest = plan.decoder.value_range
    byte = max(abs(value + plan.decoder.bias - centre) for value in range(lowest, highest + 1))
    sums = {}
    for quad, place in itertools.product(range(plan.layout.span // 4), range(4)):
        runs = sums.setdefault((quad // quads, place // plan.arithmetic.products), Counter())
        runs[plan.decoder.input_of(quad, place) // plan.rounding.run] += 1
    return byte * max(sum(greatest_total(plan.rounding, count) for count in runs.values()) for runs in sums.values())


def overflows(plan):
    return max(worst_sum(plan, 1, 0), worst_sum(plan, plan.stint, plan.centre)) > np.iinfo(np.int16).max


NARROW = list(dict.fromkeys(plan for plan in map(plan_of, EVERY_CASE) if plan and plan.stint))


def test_no_plan_in_use_can_overflow():
    assert NARROW
    assert not [plan for plan in NARROW if overflows(plan)]


def test_a_plan_is_sound_unless_its_worst_case_overflows():
    alike = {(each.decoder.value_range, each.decoder.reach, each.quads_alike, each.arithmetic): each for each in NARROW}
    verdicts = Counter()
    for plan, stint, rounding in itertools.product(
        alike.values(), (1, 2, 4, 8), (BYTES, BY_PAIRS, Rounding(4, 94, 127))
    ):
        for centre in (0, (plan.largest_byte() + 1) // 2) if plan.quads_alike % stint == 0 else ():
            tried = replace(plan, stint=stint, rounding=rounding, centre=centre, weighs=False)
            assert tried.is_sound != overflows(tried), (str(plan.layout.format), stint, rounding, centre)
            verdicts[tried.is_sound] += 1
    assert min(verdicts[True], verdicts[False]) > 100


def plan_for(name, schedule):
    found = registry.find_schedule(schedule)
    return found.plan(found.layout(Format.parse(name)))


def biased(plan, by):
    return replace(plan, decoder=replace(plan.decoder, bias=plan.decoder.bias + by))


@pytest.mark.parametrize(
    ("name", "schedule", "spoil"),
    [
        pytest.param("Q5_0", "avx2-dot", lambda plan: replace(plan, stint=2 * plan.stint), id="a stint too long"),
        pytest.param("IQ4_NL", "avx2-dot", lambda plan: replace(plan, rounding=BYTES), id="a rounding too fine"),
        pytest.param("Q6_K", "avx2-fused-dot", lambda plan: replace(plan, centre=0), id="no correction"),
        pytest.param("Q4_0", "avx2-dot", lambda plan: replace(plan, stint=3), id="a stint that ends mid-span"),
        pytest.param("Q4_0", "avx512-dot", lambda plan: biased(plan, -1), id="a byte under 0"),
        pytest.param("Q8_0", "avx512-dot", lambda plan: biased(plan, 1), id="a byte over 255"),
        pytest.param("Q8_0", "neon-dot", lambda plan: biased(plan, 1), id="a signed byte over 127"),
        pytest.param("Q8_0", "avx2-dot", lambda plan: replace(plan, rounding=Rounding(1, 1 << 19)), id="over 32 bits"),
    ],
)
def test_a_spoilt_plan_is_unsound(name, schedule, spoil):
    plan = plan_for(name, schedule)
    assert plan.is_sound
    assert not spoil(plan).is_sound


# The layout, and the batch from which each schedule takes over.
DEFAULTS = {
    ("avx2", "w3g128"): ("planes32", {1: "avx2-lookup"}),
    ("avx2", "Q3_K"): ("planes32", {1: "avx2-lookup", 16: "avx2-fused-dot"}),
    ("avx2", "Q4_0"): ("codes16", {1: "avx2-dot"}),
    ("avx2", "Q6_K"): ("grouped-codes16", {1: "avx2-dot", 4: "avx2-fused-dot"}),
    ("avx-vnni", "w2g128z"): ("planes32", {1: "avx2-lookup"}),
    ("avx-vnni", "Q3_K"): ("planes32", {1: "avx2-lookup"}),
    ("avx-vnni", "w3g128"): ("codes16", {1: "avx-vnni-dot"}),
    ("avx512-vnni", "w1g128"): ("planes32", {1: "avx2-lookup"}),
    ("avx512-vnni", "w2g128z"): ("codes16", {1: "avx512-dot"}),
    ("avx512", "w2g128z"): ("planes16", {1: "avx512-lookup"}),
    ("avx512", "Q3_K"): ("planes16", {1: "avx512-lookup", 16: "avx512-dot"}),
    ("avx512", "w3g128"): ("codes16", {1: "avx512-dot"}),
    ("amx", "w2g128z"): ("planes16", {1: "avx512-lookup", 16: "amx-dot"}),
    ("amx", "Q4_0"): ("codes16", {1: "avx512-dot", 16: "amx-dot"}),
    ("neon", "Q4_0"): ("narrow-planes", {1: "neon-lookup"}),
    ("neon", "Q8_0"): ("codes16", {1: "neon-widening-dot"}),
    ("neon-dotprod", "w1g128"): ("narrow-planes", {1: "neon-lookup"}),
    ("neon-dotprod", "w3g128"): ("narrow-planes", {1: "neon-lookup", 16: "neon-dot"}),
    ("neon-dotprod", "Q4_0"): ("codes16", {1: "neon-dot"}),
    ("apple-m2", "w2g128z"): ("narrow-planes", {1: "neon-lookup", 16: "neon-matrix-dot"}),
    ("apple-m2", "Q4_0"): ("codes16", {1: "neon-mixed-dot", 8: "neon-matrix-dot"}),
    ("apple-m2", "IQ4_NL"): ("codes16", {1: "neon-dot", 8: "neon-matrix-dot"}),
    ("apple-m4", "Q4_0"): ("codes16", {1: "neon-mixed-dot", 8: "neon-matrix-dot", 64: "sme-dot"}),
    ("riscv-v", "w3g128"): ("byte-planes", {1: "riscv-lookup"}),
    ("riscv-v", "Q4_0"): ("codes16", {1: "riscv-dot"}),
}


@pytest.mark.parametrize(("target", "name"), DEFAULTS)
def test_the_default_kernels_are_those_in_the_manual(target, name):
    rivals, takeovers = registry.lineup(TARGETS[target], Format.parse(name)), {}
    for schedule, batches in itertools.groupby(range(1, 257), lambda batch: rivals.favourite(batch).name):
        takeovers[next(batches)] = schedule
    assert (rivals.layout.name, takeovers) == DEFAULTS[target, name]

    manual = (Path(__file__).parents[1] / "docs/architecture.md").read_text(encoding="utf-8")
    rows = dict(re.findall(r"^\| `?([\w-]+)`? \| (\d.*) \|$", manual.partition("## Which kernel is the")[2], re.M))
    for batch, schedule in takeovers.items():
        row = rows.get(schedule) or rows["Lookup" if "lookup" in schedule else "Dot"]
        stated = {max(1, int(number)) for number in re.findall(r"(?:^|from |, and )(\d+)", row)}
        if schedule == "neon-matrix-dot" and batch > 8:  # it waits for `neon-dot`
            assert f"planes from {batch}" in rows["Dot"]
        else:
            assert batch in stated
    if "lookup" in takeovers[1]:
        assert f"in `{rivals.layout.name}` | `{takeovers[1]}` |" in manual
