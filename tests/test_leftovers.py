"""How batches are cut into tiles."""

import itertools
import json
from dataclasses import replace
from typing import ClassVar

import numpy as np
import pytest
from stored.making import problem, weights, winner
from tools import require

from tmac_codegen import TmacError
from tmac_codegen.compiler import toolchain, tracing
from tmac_codegen.devices.harness import harness
from tmac_codegen.devices.ring import Ring
from tmac_codegen.knobs import Problem
from tmac_codegen.library.linking import link
from tmac_codegen.planning import choosing, leftovers
from tmac_codegen.planning.kernels import Kernel
from tmac_codegen.planning.leftovers import Tile
from tmac_codegen.planning.registry import Wanted, lineup
from tmac_codegen.runtime import Library
from tmac_codegen.targets import TARGETS
from tmac_codegen.tuner.building import Candidate, build
from tmac_codegen.workloads.reference import nmse, product
from tmac_schedules.x86 import Avx2Lookup

AVX2, WORKLOAD = TARGETS["avx2"], problem().workload
GRID = problem("IQ2_XS:64x256").workload
needs_avx2 = pytest.mark.skipif(not AVX2.runs_here, reason="it runs AVX2 kernels")


class UpToFive(Avx2Lookup):
    knobs: ClassVar = Avx2Lookup.knobs | {"tokens": (1, 2, 3, 4, 5)}

    def heuristic(self, problem):
        tokens = max(count for count in (1, 2, 4) if count <= problem.batch)
        return super().heuristic(problem).but(tokens=tokens, held=1)


def library():
    return Library.in_memory(link(choosing.entries([WORKLOAD], AVX2, [], Wanted(UpToFive())), "tmac", static=False))


def tiles(schedule, known=()):
    found = choosing.choices(WORKLOAD, 1, lineup(AVX2, WORKLOAD.format, schedule), known)
    return {batch: [c for c in found if c.batch <= batch][-1].knobs for batch in range(1, 20)}


@needs_avx2
def test_every_batch_is_right():
    quantized, x = weights(shape=(200, 256)), np.random.default_rng(0).standard_normal((40, 256), np.float32)
    layer, exact = library().pack(quantized), product(quantized, x)
    for batch in range(1, 41):
        assert nmse(layer(x[:batch]), exact[:batch]) < 5e-4


@needs_avx2
def test_the_driver_leaves_no_token_alone(monkeypatch):
    def marking(kernel, prefix):
        """Each stretch writes its tile's size for its first token."""
        body = f"y[0] = {kernel.knobs['tokens']};" if kernel.knobs else "(void)y;"
        source = f"void {kernel.symbol(prefix)}(void *a, void *b, float *y) {{ (void)a, (void)b; {body} }}"
        return toolchain.compile_c("k.c", {"k.c": source.encode()}, AVX2)

    monkeypatch.setattr(Kernel, "object", marking)
    marked = library()
    ring = Ring(harness(AVX2), marked.packed(weights()), 1)

    def stretches(batch):
        column = ring.multiplier(marked, np.ones((batch, 256), np.float32), 1)()[:, 0]
        return {first: tile for first, tile in enumerate(column) if not np.isnan(tile)}

    assert [stretches(batch) for batch in (3, 5, 8, 17, 257)] == [{0: 3}, {0: 5}, {0: 4}, {0: 4, 12: 5}, {0: 4, 252: 5}]
    assert all(1 not in stretches(batch).values() for batch in range(2, 40))


def grid_plan(known=(), pins=()):
    return choosing.choices(GRID, 1, lineup(AVX2, GRID.format, Wanted(pins=pins)), known)


def tuned_choice(batch, knobs):
    layout = lineup(AVX2, GRID.format).layout.name
    tuned = winner(problem=Problem(GRID, batch, 1), schedule="avx2-fused-dot", layout=layout, knobs=knobs)
    choice = [choice for choice in grid_plan([choosing.Winner(tuned, False)]) if choice.batch <= batch][-1]
    return choice.knobs, choice.elastic


def test_one_elastic_kernel_takes_a_grids_small_batches():
    found = [(choice.batch, choice.knobs["tokens"], choice.elastic) for choice in grid_plan()]
    assert found == [(1, 1, False), (2, 2, False), (3, 3, False), (4, 64, True), (64, 64, False)]


@pytest.mark.parametrize("name", ["Q4_0", "Q4_K"])
def test_one_elastic_kernel_takes_i8mms_small_batches(name):
    workload = problem(f"{name}:64x256").workload
    plan = choosing.choices(workload, 1, lineup(TARGETS["snapdragon-8-gen-3"], workload.format), [])
    assert [(each.batch, each.elastic) for each in plan if "matrix" in each.schedule.name] == [(8, True), (64, False)]


def test_a_kernel_that_holds_four_tokens_is_never_elastic():
    choice = grid_plan()[-1]
    kernel = Kernel(AVX2, choice.schedule, lineup(AVX2, GRID.format).layout, choice.knobs.but(held=4), elastic=True)
    with pytest.raises(TmacError, match="only in a plain loop over pairs of tokens"):
        kernel.object("t")


def test_an_elastic_kernel_keeps_to_pins_and_leaves_a_tuned_tile_alone():
    pinned = grid_plan(pins=(("tokens", (1, 2, 4, 8)),))
    assert [(choice.batch, choice.knobs["tokens"]) for choice in pinned if choice.elastic] == [(4, 8)]
    knobs = grid_plan()[-1].knobs.but(tokens=12)
    assert tuned_choice(12, knobs) == (knobs, False)


@needs_avx2
def test_the_tuner_times_the_elastic_kernel_that_a_plan_would_take():
    rivals, knobs = lineup(AVX2, GRID.format), grid_plan()[-1].knobs.but(tokens=4, prefetch=256)
    files = build(Problem(GRID, 41, 1), rivals, Candidate(rivals.favourite(41), knobs))
    timed = json.loads(files["kernels.json"])["entries"][0]["kernels"][-1]
    assert (timed["knobs"], timed["elastic"]) == tuned_choice(41, knobs) == (knobs.but(tokens=64), True)


def test_an_elastic_kernel_runs_only_the_turns_that_hold_tokens():
    require(tracing.PROGRAM)
    choice = next(choice for choice in grid_plan() if choice.elastic)
    whole = Kernel(AVX2, choice.schedule, lineup(AVX2, GRID.format).layout, choice.knobs)
    fixed_turns = [tracing._turns(replace(whole, elastic=elastic).module("t")) for elastic in (False, True)]
    assert [32 in turns for turns in fixed_turns] == [True, False]


def test_a_winner_that_no_longer_builds_gives_way_to_the_heuristic():
    usual = grid_plan()[-1].knobs
    assert tuned_choice(9, usual.but(streams=8, tokens=8)) == (usual, True)


def test_a_tile_that_does_not_build_is_left_out():
    class NoFive(UpToFive):
        def define_accumulate(self, layout, knobs):
            assert knobs["tokens"] != 5
            return super().define_accumulate(layout, knobs)

    assert tiles(NoFive())[5]["tokens"] == 3


def test_tuning_reaches_the_added_tiles_and_a_tuned_batch_keeps_its_own():
    schedule = UpToFive()
    four = winner(batch=4, knobs=schedule.untuned(problem(batch=4)).but(panel=48))
    assert tiles(schedule, [choosing.Winner(four, False)])[5] == four.knobs.but(tokens=5)
    assert tiles(schedule, [choosing.Winner(winner(batch=5, knobs=four.knobs), False)])[5] == four.knobs


def test_few_kernels_are_added_and_they_flatten_the_estimate():
    usual = tuple(Tile("dot", max(count for count in (1, 2, 4, 8) if count <= batch)) for batch in range(1, 17))
    held = tuple(dict.fromkeys(usual))
    offered = tuple(Tile("dot", count) for count in range(1, 16) if Tile("dot", count) not in held)
    chosen = set(leftovers.first_tiles(usual, held, offered, frozenset()))
    assert 0 < len(chosen - set(held)) <= leftovers.MOST_ADDED

    def worst_rise(tiles):
        each = [cost / batch for batch, cost in enumerate(leftovers._cut(usual, tiles, ())[1], 1)]
        return max(after / before for before, after in itertools.pairwise(each))

    assert worst_rise(tuple(chosen)) < 1.15 < worst_rise(held)
    assert worst_rise((*held, *offered)) < leftovers.TOLERATED_RISE
