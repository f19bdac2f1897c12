"""One suite for every target, schedule and format. A schedule is covered by being registered."""

import copy
import functools
import os
import random
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from kernel_cases import (
    CASES,
    EVERY_CASE,
    GAUSSIAN_BOUND,
    GENERAL_BOUND,
    NAMED,
    SCHEDULES,
    Case,
    error_against_terms,
    gaussian,
    gaussian_weights,
    library_of,
    loaded,
    random_weights,
    serves,
)
from tools import needs_qemu, require_to_run
from traits import DETAILS, PATHS, covering, levels, plan_of, schedules, within

from tmac_codegen import Format, export, quantize
from tmac_codegen.knobs import Problem
from tmac_codegen.library.linking import link
from tmac_codegen.planning.contents import Choice, Entry, Plan
from tmac_codegen.runtime import Library
from tmac_codegen.runtime.abi import HEADER_BYTES, aligned_bytes
from tmac_codegen.runtime.packed import Packed
from tmac_codegen.targets import TARGETS
from tmac_codegen.tuner.building import Candidate, build
from tmac_codegen.workloads import Workload
from tmac_codegen.workloads.reference import nmse, product

PAIRS = list(dict.fromkeys((case.target, case.schedule) for case in CASES))

defaults_only = pytest.mark.skipif(bool(NAMED), reason="one schedule was named")


def parametrized(every, quick):
    """Those that aren't `quick` are slow, unless one schedule was named."""
    quick = set(every if NAMED else quick)
    listed = [case for case in every if case in quick or not os.environ["TMAC_TESTS_ARE_QUICK"]]
    marked = [pytest.param(case, marks=[pytest.mark.slow] * (case not in quick)) for case in listed]
    return pytest.mark.parametrize("case", marked, ids=str)


def cases(chosen=lambda format: True):
    return parametrized([case for case in EVERY_CASE if chosen(case.format)], CASES)


def kinds(among, *quick_traits):
    """For a test that builds kernels of its own: each kind of each schedule's, of which a few are quick."""
    every = covering(among, within(schedules, *PATHS, *DETAILS))
    return parametrized(every, covering(every, *quick_traits))


# The cases of a format run one after another.
shared_weights = functools.lru_cache(4)(gaussian_weights)


@functools.lru_cache(4)
def gaussian_product(format, batch):
    weights, x = shared_weights(format, 800, 2048), gaussian(batch, 2048)
    return weights, x, product(weights, x)


def run(case, weights, x, bias=None):
    y = library_of(case).pack(weights, bias)(x)
    assert (y.dtype, y.shape) == (np.float32, (*x.shape[:-1], weights.outputs))
    return y


def assert_right(case, weights, x):
    assert error_against_terms(run(case, weights, x), weights, x) <= GENERAL_BOUND, weights


def has_free_zeros(format):
    return not (format.super_group or format.codebook or format.grid.values)


def test_every_schedule_has_cases():
    assert {case.schedule.name for case in EVERY_CASE} == {schedule.name for schedule in SCHEDULES} != set()


@cases()
@pytest.mark.parametrize("batch", [1, 41])
def test_gaussian_accuracy(case, batch):
    weights, x, exact = gaussian_product(case.format, batch)
    assert nmse(run(case, weights, x), exact) <= GAUSSIAN_BOUND


@cases()
def test_awkward_outputs(case):
    distinct, x = random_weights(case.format, 229, 136), gaussian(7, 136)
    y = run(case, distinct, x)
    assert error_against_terms(y, distinct, x) <= GENERAL_BOUND
    for outputs in (1, 96, 192, 800, 1000, 4304, 32001):
        rows = np.arange(outputs) % 229
        np.testing.assert_allclose(run(case, distinct.take(rows), x), y[:, rows], atol=1e-5 * np.abs(y).max())


@cases()
def test_awkward_inputs(case):
    for inputs in (1, 3, 15, 100, 257, 576, 960, 3200, 8640):
        assert_right(case, random_weights(case.format, 70, inputs), gaussian(23, inputs))


@cases()
def test_a_token_gives_the_same_outputs_in_any_batch(case):
    weights, x = random_weights(case.format, 300, 576), gaussian(255, 576)
    layer = library_of(case).pack(weights)
    alone = np.array([layer(token, threads=1) for token in x])
    assert error_against_terms(alone, weights, x) <= GENERAL_BOUND
    for batch in (0, 1, 2, 3, 9, 255):
        np.testing.assert_allclose(layer(x[:batch]), alone[:batch], atol=1e-5 * np.abs(alone).max(), strict=True)
    np.testing.assert_array_equal(layer(x[:10].reshape(2, 5, 576)), layer(x[:10]).reshape(2, 5, 300), strict=True)
    assert layer(np.zeros((2, 0, 576))).shape == (2, 0, 300)


def with_outlier(x):
    x[:, 37] *= 1000
    return x


ACTIVATIONS = {
    "near 16384": lambda x: 16384 + x,
    "under 0.002": lambda x: x * 4e-4,
    "denormal": lambda x: x * 1e-39,
    "huge": lambda x: x * 1e30,
    "one channel 1000 times the rest": with_outlier,
    "groups of zeros": lambda x: x * (np.arange(x.shape[1]) // 256 != 1),
    "zeros": np.zeros_like,
}


@cases()
@pytest.mark.parametrize("kind", ACTIVATIONS)
def test_hard_activations(case, kind):
    assert_right(case, shared_weights(case.format, 200, 768), ACTIVATIONS[kind](gaussian(23, 768)))


@cases()
def test_the_integer_accumulators_worst_cases(case):
    format, top = case.format, (1 << case.format.bits) - 1
    # Equal activations, those that round to a table's largest entry, and those that put it all in one.
    runs = np.array([[1, 1, 1, 1], [63.5, 63.5, 63.5, 61.5], [1, 0, 0, 0]], np.float32)
    x = np.tile(np.concatenate([runs, -runs]), (7, 2048 // 4))
    if (plan := plan_of(case)) and plan.decoder.mixes:  # it rounds a - b/16 and b, so those are made equal
        record, place = np.divmod(np.arange(2048), case.layout.inputs)
        has_partner = np.r_[record[4:] == record[:-4], [False] * 4]
        x[:, (place % 8 < 4) & has_partner] *= 17 / 16
    for code in (0, top):
        for sub in format.sub_range if format.super_group else [0]:
            zeros = {"zeros": top - code} if has_free_zeros(format) else {}
            subs = {"sub_scales": sub, "sub_offsets": sub, "offsets": 0.25}
            weights = random_weights(format, 70, 2048, codes=code, scales=1, **zeros, **subs)
            exact = product(weights, x)
            np.testing.assert_allclose(run(case, weights, x), exact, rtol=0.01)
            np.testing.assert_allclose([run(case, weights, token) for token in x[:6:3]], exact[:6:3], rtol=1e-4)


@cases()
@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf])
def test_a_token_that_is_not_finite_spoils_only_itself(case, poison):
    layer, x = library_of(case).pack(random_weights(case.format, 70, 300)), gaussian(23, 300)
    clean = layer(x)
    for token, channel in ((0, 0), (2, 133), (22, 299)):
        spoilt = x.copy()
        spoilt[token, channel] = poison
        y = layer(spoilt)
        assert not np.isfinite(y[token]).any()
        np.testing.assert_array_equal(np.delete(y, token, 0), np.delete(clean, token, 0))


@cases()
@pytest.mark.parametrize("scale", [0, -0.5, 2**-24, 2**15])
def test_extreme_scales(case, scale):
    assert_right(case, random_weights(case.format, 70, 576, scales=scale, offsets=scale), gaussian(3, 576))


@cases(lambda format: format.real != "float16")
@pytest.mark.parametrize("scale", [2**-60, 2**40])
def test_scales_that_float16_cannot_hold(case, scale):
    assert_right(case, random_weights(case.format, 70, 576, scales=scale, offsets=0), gaussian(3, 576))


@cases(has_free_zeros)
def test_extreme_zero_points(case):
    for zero in (0, (1 << case.format.bits) - 1, *[1.5] * (case.format.zeros != "integer")):
        assert_right(case, random_weights(case.format, 70, 576, zeros=zero), gaussian(3, 576))


@cases()
def test_bias_and_order(case):
    weights = random_weights(case.format, 301, 600, order=np.random.default_rng(0).permutation(600))
    x, bias = gaussian(7, 600), gaussian(301) * np.abs(weights.dequantize()).max() * 10
    assert error_against_terms(run(case, weights, x, bias), weights, x, bias) <= GENERAL_BOUND


@defaults_only
def test_two_group_sizes_in_one_bundle(tmp_path):
    library, x = Library(export(["w2g128z:256x512", "w2g64:256x512"], tmp_path)), gaussian(9, 512)
    for name in ("w2g128z", "w2g64"):
        weights = quantize(gaussian(256, 512), name)
        assert nmse(library.pack(weights)(x), product(weights, x)) <= GAUSSIAN_BOUND


@cases()
def test_any_shape(case):
    drawn = random.Random(str(case))
    outputs, inputs, batch = (drawn.randint(1, most) for most in (400, 1500, 50))
    weights, x = random_weights(case.format, outputs, inputs), gaussian(batch, inputs)
    assert_within_rounding(run(case, weights, x), weights, x)


def assert_within_rounding(y, weights, x):
    """Holds for each output, however few there are: no activation is off by over 1/120 of its token's largest."""
    dense = weights.dequantize().astype(np.float64)
    step = np.abs(x).max(1, keepdims=True) / 120
    # Roundings are independent, so their sum is within five times its root mean square.
    limit = step * np.minimum(np.abs(dense).sum(1), 3 * np.sqrt(np.square(dense).sum(1)))
    assert (np.abs(y - product(weights, x)) <= limit + 1e-5 * np.abs(dense).max() * step).all(), weights


ONE_LEVEL = st.builds(
    Format,
    bits=st.integers(1, 8),
    group=st.integers(0, 300) | st.sampled_from([16, 32, 64, 128, 512]),
    zeros=st.sampled_from(["constant", "integer", "real"]),
    offsets=st.booleans(),
    real=st.sampled_from(["float16", "bfloat16", "float32"]),
)
TWO_LEVELS = st.builds(
    Format,
    bits=st.integers(1, 6),
    group=st.sampled_from([16, 32]),
    offsets=st.booleans(),
    super_group=st.sampled_from([128, 256, 384]),
    sub_bits=st.integers(1, 8),
    sub_signed=st.booleans(),
)


def library_with(case, problem, knobs):
    require_to_run(case.target)
    return loaded(case.target, build(problem, case.lineup, Candidate(case.schedule, knobs)))


@pytest.mark.parametrize(("target", "schedule"), PAIRS, ids=lambda part: part.name)
@settings(max_examples=6, suppress_health_check=list(HealthCheck))
@given(st.data())
def test_any_format(target, schedule, data):
    usual = st.sampled_from([case.format for case in CASES if case.schedule == schedule])
    format = data.draw((ONE_LEVEL | TWO_LEVELS | usual).filter(lambda format: serves(schedule, format)))
    problem = Problem(Workload(format, 70, 777), data.draw(st.sampled_from([1, 32])))
    library = library_with(Case(target, schedule, schedule.layout(format)), problem, schedule.heuristic(problem))
    weights, x = random_weights(format, 70, 777), gaussian(35, 777)
    assert error_against_terms(library.pack(weights)(x), weights, x) <= GENERAL_BOUND


@kinds(CASES, within(schedules, *PATHS), *DETAILS)
def test_a_sample_of_the_knobs(case):
    problem = Problem(Workload(case.format, 1237, 1100), 32)
    knobs = case.schedule.points(problem).sample(1, random.Random(str(case)))[0]
    case = replace(case, schedule=copy.copy(case.schedule))
    case.schedule.most_stack = 0  # which some knobs would pass
    weights = random_weights(case.format, 1237, 1100)
    layer = library_with(case, problem, knobs).pack(weights)
    for tokens in (32, 33, 31 + knobs["tokens"]):
        x = gaussian(tokens, 1100)
        assert error_against_terms(layer(x), weights, x) <= GAUSSIAN_BOUND, knobs


@kinds([case for case in CASES if "panel_inputs" in case.schedule.knobs], schedules, *PATHS, *DETAILS)
def test_blocking_over_inputs_changes_no_bit(case):
    problem = Problem(Workload(case.format, 150, 2900), 64)
    weights, x = random_weights(case.format, 150, 2900), gaussian(65, 2900)
    whole, blocked = (
        library_with(case, problem, case.schedule.untuned(problem).but(panel_inputs=inputs)).pack(weights)(x)
        for inputs in (0, 512)
    )
    assert error_against_terms(whole, weights, x) <= GENERAL_BOUND
    np.testing.assert_array_equal(blocked, whole)


def elastic_knobs(case):
    """Those of a prompt, if they make an elastic kernel."""
    knobs = case.schedule.untuned(Problem(Workload(case.format, 150, 700), 32))
    return knobs if case.schedule.is_elastic(knobs) else None


@kinds([case for case in EVERY_CASE if elastic_knobs(case)], schedules, *PATHS, levels)
def test_an_elastic_kernel_gives_each_batch_the_bits_of_a_whole_tile(case):
    require_to_run(case.target)
    knobs, weights, x = elastic_knobs(case), random_weights(case.format, 128, 700), gaussian(32, 700)
    choices = [Choice(1, case.schedule, knobs, "", elastic=True), Choice(32, case.schedule, knobs, "")]
    files = link([Entry(case.target, case.layout, [Plan(128, 700, 1, choices)])], "tmac", static=False)
    layer = loaded(case.target, files).pack(weights)
    whole = layer(x)
    assert error_against_terms(whole, weights, x) <= GENERAL_BOUND
    for batch in (1, 2, 9, 16, 31):
        np.testing.assert_array_equal(layer(x[:batch]), whole[:batch])


@pytest.mark.parametrize(
    "target", list({each.features: each for each in TARGETS.values()}.values()), ids=lambda target: target.name
)
@defaults_only
def test_every_targets_defaults(target, tmp_path):
    names, runnable = (
        ["w2g128z", "Q3_K", "Q4_0"],
        target if target.runs_here or needs_qemu(target) else target.emulation(),
    )
    require_to_run(runnable)
    export([f"{name}:64x512" for name in names], tmp_path, runnable)
    library = loaded(runnable, {name: (tmp_path / name).read_bytes() for name in ("kernels.json", "libtmac.so")})
    for format in map(Format.parse, names):
        weights, x = gaussian_weights(format, 200, 512), gaussian(127, 512)
        assert nmse(library.pack(weights)(x), product(weights, x)) <= GAUSSIAN_BOUND


NATIVE = [(target, schedule) for target, schedule in PAIRS if target.runs_here and not target.emulated]


def widest(pair):
    own = [case for case in CASES if (case.target, case.schedule) == pair and case.format.zeros == "constant"]
    return max(own, key=lambda case: case.format.bits)


WIDEST = list(map(widest, NATIVE))


@pytest.mark.slow
@pytest.mark.parametrize("case", WIDEST, ids=str)
def test_weights_past_two_gigabytes(case):
    library, inputs = library_of(case), 1 << 14
    distinct = random_weights(case.format, 7 * case.layout.rows, inputs)
    packed = library.packed(distinct)
    blocks = packed.data[HEADER_BYTES:]
    copies = (1 << 31) // blocks.size + 50
    outputs, data = copies * distinct.outputs, aligned_bytes(HEADER_BYTES + copies * blocks.size)
    data[:HEADER_BYTES] = packed.header_for(outputs)
    data[HEADER_BYTES:].reshape(copies, -1)[:] = blocks
    layer = library.layer(Packed(case.layout, outputs, inputs, data))
    for batch in (1, 5):
        x = gaussian(batch, inputs)
        assert nmse(layer(x), np.tile(product(distinct, x), copies)) <= GAUSSIAN_BOUND


@pytest.mark.slow
@pytest.mark.parametrize("case", WIDEST, ids=str)
@pytest.mark.parametrize(("outputs", "inputs"), [(1 << 15, 32), (32, 1 << 15)])
def test_activations_tables_and_outputs_past_two_gigabytes(case, outputs, inputs):
    weights, x = random_weights(case.format, outputs, inputs), gaussian(7, inputs)
    y = run(case, weights, np.tile(x, (2400, 1)))
    for tokens in (y[:7], y[-7:]):
        assert error_against_terms(tokens, weights, x) <= GENERAL_BOUND
