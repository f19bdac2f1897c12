"""Attention against float64, on every set of instructions, with the hard inputs."""

import functools
import itertools
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from kernel_cases import gaussian, loaded
from tools import needs_qemu, require_to_run

import tmac_codegen as tmac
from tmac_codegen import TmacError
from tmac_codegen.knobs import AttentionProblem
from tmac_codegen.library.linking import link
from tmac_codegen.planning.attention import AttentionChoice, AttentionEntry, attention_entries, attention_lineup
from tmac_codegen.runtime.attention import Call
from tmac_codegen.targets import TARGETS, find_target
from tmac_codegen.workloads.attention import Attention
from tmac_codegen.workloads.attention_reference import TOLERANCE, causal, exact, sample, slopes, stored
from tmac_codegen.workloads.reference import nmse

HOST = find_target("host")
# One target for each set of kernels. The others have the same vectors and products as one of these.
NAMES = dict.fromkeys([HOST.name, "avx2", "avx-vnni", "avx512", "snapdragon-8-gen-3", "riscv-v"])
every_target = pytest.mark.parametrize("target", NAMES)
few_and_many = pytest.mark.parametrize(
    "tokens", [1, 3, 21]
)  # with 4 heads on a key head: few rows, twice, and a prompt


def runnable(name):
    require_to_run(target := TARGETS[name])
    return target if target.runs_here or needs_qemu(target) else target.emulation()


@functools.cache
def library(target, text):
    target = runnable(target)
    return loaded(target, link(attention_entries([workload(text)], target, []), "tmac", static=False))


def workload(text):
    return Attention.parse(f"attention:{text}")


def operands(tokens, keys, heads=8, key_heads=2, size=64):
    k, v = (gaussian(keys, key_heads, size, seed=seed).astype(np.float16) for seed in (1, 2))
    return 2 * gaussian(tokens, heads, size), k, v


def attend(target, *arrays, threads=2, **options):
    return library(target, "8/2:64").attend(Call.of(*arrays, **options), threads)


def assert_right(target, *arrays, **options):
    assert nmse(attend(target, *arrays, **options), exact(Call.of(*arrays, **options))) <= TOLERANCE


def test_the_reference_by_hand():
    """Two keys with logits of 0 and log 3, and a sink as heavy as both."""
    q, k, v = np.zeros((1, 1, 8)), np.zeros((2, 1, 8), np.float16), np.zeros((2, 1, 8), np.float16)
    q[..., 0], k[1, 0, 0], v[:, 0, 0] = np.log(3), 1, (8, 16)
    assert exact(Call.of(q, k, v, scale=1))[0, 0, 0] == pytest.approx(14)
    assert exact(Call.of(q, k, v, scale=1, sinks=[np.log(4)]))[0, 0, 0] == pytest.approx(7)
    np.testing.assert_allclose(slopes(6, 8), 2.0 ** -np.array([2, 4, 6, 8, 1, 3]))


SHAPES = (
    "6/2:72:BF16",
    "7/1:80",
    "8/1:96:Q8_0",
    "2/2:128:Q4_0",
    "16/1:256:F16/Q8_0",
    "4/2:192/128:Q4_0/BF16",
    "16/1:576/512",
)


def shapes_by_target():
    """On the other targets, the first has a size that fills no wide vector, and the knobs' test has the other types."""
    for target, text in itertools.product(NAMES, SHAPES):
        yield pytest.param(target, text, marks=[pytest.mark.slow] * (target != HOST.name and text != SHAPES[0]))


@pytest.mark.parametrize(("target", "text"), list(shapes_by_target()))
def test_every_size_grouping_and_type(target, text):
    for tokens, keys in ((1, 1), (1, 255), (2, 70), (5, 130), (17, 90)):
        call = sample(workload(text), tokens, keys)
        assert nmse(library(target, text).attend(call, 2), exact(call)) <= TOLERANCE, (tokens, keys)


@pytest.mark.parametrize(("tokens", "keys"), [(1, 40_000), (5, 40_000), (63, 255), (64, 255), (512, 700)])
def test_long_contexts_and_prompts(tokens, keys):
    assert_right(HOST.name, *operands(tokens, keys), causal(tokens, keys))


def test_values_that_are_a_view_of_the_keys():
    q, k, _ = operands(2, 100, heads=16, key_heads=1, size=576)
    call = Call.of(q, k, k[..., :512])
    assert np.shares_memory(call.k, call.v)
    assert nmse(library(HOST.name, "16/1:576/512").attend(call, 2), exact(call)) <= TOLERANCE


def distances(tokens, keys):
    return np.arange(keys) - np.arange(keys - tokens, keys)[:, None]


MASKS = {
    "none": lambda tokens, keys: None,
    "causal": causal,
    "a sliding window": lambda tokens, keys: causal(tokens, keys) & (distances(tokens, keys) > -50),
    "sequences in runs": lambda tokens, keys: np.arange(keys) // 100 == np.arange(tokens)[:, None] % 3,
    "sequences in turn": lambda tokens, keys: np.arange(keys) % 3 == np.arange(tokens)[:, None] % 3,
    "finite values": lambda tokens, keys: 3 * gaussian(tokens, keys),
    "a float's lowest": lambda tokens, keys: np.where(causal(tokens, keys), 0, np.finfo(np.float32).min),
    "one for each head": lambda tokens, keys: gaussian(8, tokens, keys) > 0,
}


@every_target
@few_and_many
@pytest.mark.parametrize("kind", MASKS)
def test_masks(target, tokens, kind):
    assert_right(target, *operands(tokens, 300), MASKS[kind](tokens, 300))


@every_target
@few_and_many
def test_a_token_that_sees_no_key_gives_zeros(target, tokens):
    mask = causal(tokens, 200)
    mask[0] = False
    for sinks in (None, np.ones(8)):
        y = attend(target, *operands(tokens, 200), mask, sinks=sinks)
        assert not y[0].any()
        np.testing.assert_allclose(y, exact(Call.of(*operands(tokens, 200), mask, sinks=sinks)), atol=0.01)


@every_target
@few_and_many
@pytest.mark.parametrize("poison", [np.nan, np.inf, 60_000])
def test_what_no_token_sees_changes_no_bit(target, tokens, poison):
    (q, k, v), hidden = operands(tokens, 200), [0, 5, 63, 64, *range(120, 199)]
    mask = causal(tokens, 200)
    mask[:, hidden] = False
    clean = attend(target, q, k, v, mask)
    k[hidden] = v[hidden] = poison
    np.testing.assert_array_equal(attend(target, q, k, v, mask), clean)


@every_target
@pytest.mark.parametrize("tokens", [3, 21])
@pytest.mark.parametrize("spoilt", [1, 2])
def test_nan_spoils_only_the_tokens_that_see_it(target, tokens, spoilt):
    arrays, mask = operands(tokens, 200), causal(tokens, 200)
    right = exact(Call.of(*arrays, mask))
    arrays[spoilt][-1] = np.nan
    y = attend(target, *arrays, mask)
    assert nmse(y[:-1], right[:-1]) <= TOLERANCE
    assert np.isnan(y[-1]).all() or not TARGETS[target].has_float16  # such a CPU reads NaN as a large number


@every_target
@few_and_many
@pytest.mark.parametrize(
    "options", [{"soft_cap": 1.5}, {"soft_cap": 50}, {"max_bias": 8}, {"sinks": np.linspace(-20, 20, 8)}], ids=str
)
def test_soft_caps_alibi_and_sinks(target, tokens, options):
    mask = np.where(causal(tokens, 200), distances(tokens, 200) * bool(options.get("max_bias")), -np.inf)
    assert_right(target, *operands(tokens, 200), mask, **options)


@every_target
@few_and_many
@pytest.mark.parametrize("loudness", [1e-30, 5, 8, 11, 14, 20, 50, 500])
def test_scores_of_any_size(target, tokens, loudness):
    """Up to ±1000 and more. Between 5 and 14, a prompt's tiles go over from integers to floats."""
    q, k, v = operands(tokens, 200)
    assert_right(target, q * loudness, k, v)


@every_target
@few_and_many
@pytest.mark.parametrize("which", [0, 1, 2])
def test_one_channel_100_times_the_rest(target, tokens, which):
    arrays = operands(tokens, 200)
    arrays[which][..., 7] *= 100
    assert_right(target, *arrays)


@every_target
@few_and_many
def test_a_large_channel_that_the_queries_ignore(target, tokens):
    """As a bias in real keys does, it coarsens any rounding and adds nothing to the scores' spread."""
    q, k, v = operands(tokens, 200)
    q[..., 7] = 0
    for size in (30, 100, 3000):
        k[..., 7] = size
        assert_right(target, q, k, v)


@every_target
@few_and_many
def test_a_heavy_key_whose_value_is_small(target, tokens):
    """Real models put most of their weight on such a first token."""
    q, k, v = operands(tokens, 200)
    q[..., 0], k[0, :, 0], v[0] = 8, 9, v[0] / 1000
    assert_right(target, q, k, v)


@pytest.mark.parametrize("size", [1e-25, 1e25])
@pytest.mark.parametrize("tokens", [1, 21])
def test_values_that_only_bfloat16_holds(tokens, size):
    q, k, v = operands(tokens, 100, heads=6, size=72)
    call = Call.of(q, stored(k, "BF16"), stored(v.astype(np.float64) * size, "BF16"))
    assert nmse(library(HOST.name, "6/2:72:BF16").attend(call, 2), exact(call)) <= TOLERANCE


@settings(max_examples=60)
@given(st.integers(0, 40), st.integers(0, 400), st.integers(1, 9), st.integers(1, 5), st.integers(1, 3))
def test_any_shape(tokens, keys, sharing, key_heads, sequences):
    """The library was made for another grouping."""
    q, k, v = (
        each.reshape(sequences, len(each) // sequences, *each.shape[1:])
        for each in operands(sequences * tokens, sequences * keys, sharing * key_heads, key_heads)
    )
    mask = gaussian(sequences, 1, tokens, keys) > -1
    np.testing.assert_allclose(attend(HOST.name, q, k, v, mask), exact(Call.of(q, k, v, mask)), atol=5e-3, strict=False)


@every_target
@pytest.mark.parametrize("schedule", [0, 1])
@pytest.mark.parametrize("text", ["8/1:80", "8/1:96:Q8_0/Q4_0"])
def test_a_sample_of_the_knobs(target, schedule, text):
    problem = AttentionProblem(workload(text), 5)
    rivals = attention_lineup(runnable(target), problem.workload.cache)
    schedule = rivals.schedules[schedule]
    (knobs,) = schedule.points(problem).sample(1, random.Random(target + text))
    files = link(
        [AttentionEntry(rivals.target, rivals.cache, [AttentionChoice(1, schedule, knobs, "")])], "tmac", False
    )
    for loudness in (2, 60):
        call = sample(problem.workload, 5, 150, loudness)
        assert nmse(loaded(rivals.target, files).attend(call, 2), exact(call)) <= TOLERANCE, knobs


# ---- From Python ----


def test_a_cache_is_read_as_it_lies():
    q, k, v = operands(3, 150)
    by_heads = np.ascontiguousarray(k.swapaxes(0, 1)).swapaxes(0, 1)
    wider = np.repeat(v, 2, 1)[:, ::2]
    by_heads.flags.writeable = False
    call = Call.of(q, by_heads, wider)
    assert np.shares_memory(call.k, by_heads) and np.shares_memory(call.v, wider)
    np.testing.assert_array_equal(tmac.attention(q, by_heads, wider), tmac.attention(q, k, v))


def test_arrays_that_need_a_copy():
    q, k, v = operands(3, 150)
    odd = np.empty(k.nbytes + 1, np.uint8)[1:].view(np.float16).reshape(k.shape)
    odd[...] = k
    gapped = np.repeat(v, 2, 2)[..., ::2]
    np.testing.assert_array_equal(tmac.attention(q.astype(np.float64).T.T, odd, gapped), tmac.attention(q, k, v))
    np.testing.assert_allclose(tmac.attention(q, k[::-1], v[::-1]), tmac.attention(q, k, v), atol=1e-5)


def test_the_same_threads_give_the_same_bits():
    for tokens, threads in itertools.product((1, 21), (1, 2)):
        first, *rest = (tmac.attention(*operands(tokens, 3000), threads=threads) for _ in range(8))
        assert all(np.array_equal(first, each) for each in rest)


Q, K, V = operands(2, 10)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"k": K.astype(np.float32)}, "k is float32: a cache is float16 or bfloat16"),
        ({"k": K.view(np.uint8)}, "k is uint8: .* with `key_type`"),
        ({"k": K.view(np.uint8), "key_type": "Q8_0"}, "rows of 128 bytes, which is no whole number of Q8_0 blocks"),
        ({"v": V[:9]}, r"shapes \(2, 8, 64\), \(10, 2, 64\) and \(9, 2, 64\)"),
        ({"q": Q[..., :32]}, "the queries have 32 channels, and the keys 64"),
        ({"q": Q[:, :7]}, "7 query heads can't be shared equally among 2"),
        ({"v": V[..., :60]}, "a multiple of 8 up to 1024, not 60"),
        ({"mask": np.zeros((3, 10))}, r"mask has shape \(3, 10\)"),
        ({"sinks": [1, 2]}, "one logit for each of 8 heads"),
        ({"soft_cap": -1}, "not negative"),
        ({"max_bias": 8}, "needs a mask"),
        ({"threads": 0}, "threads must be a whole number"),
    ],
)
def test_bad_input_is_named(arguments, cause):
    with pytest.raises(TmacError, match=cause):
        tmac.attention(**{"q": Q, "k": K, "v": V} | arguments)
