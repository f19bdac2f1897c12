"""The examples that no page of the manual runs. Most download a model."""

import functools
import re
import sys
from pathlib import Path

import numpy as np
import pytest
from kernel_cases import CASES, EVERY_CASE, library_of, random_weights
from tools import example, run

from tmac_codegen import Format, quantize
from tmac_codegen.workloads.reference import nmse, product

EXAMPLES = Path(__file__).parents[1] / "examples"


@functools.cache
def real_layers():
    """The first rows of every layer but the head, and its activations."""
    smollm = example("smollm")
    *layers, _head = smollm.layers_with_activations(smollm.download()).values()
    return [(dense[:32].copy(), x) for dense, x in layers]


@functools.lru_cache(1)
def real_products(format, stocks_span):
    """With the exact outputs, and stock's error. `quantize` makes no grid and few codebooks, so those are random."""
    found = []
    for seed, (dense, x) in enumerate(real_layers()):
        is_random = format.grid or format.codebook
        weights = random_weights(format, *dense.shape, seed) if is_random else quantize(dense, format, search=False)
        exact = product(weights, x)
        found.append((weights, x, exact, nmse(product(weights, example("smollm").as_int8(x, stocks_span)), exact)))
    return found


def assert_as_accurate_as_stock(case, stocks_span, bound):
    library, products = library_of(case), real_products(case.format, stocks_span)
    ours = [nmse(library.pack(weights)(x), exact) for weights, x, exact, _ in products]
    theirs = [error for *_, error in products]
    ratios = np.median(ours) / np.median(theirs), np.mean(ours) / np.mean(theirs)
    print(f"{case}: {ratios[0]:.3f} times stock's error in the median layer, and {ratios[1]:.3f} in the mean")
    assert max(ratios) <= bound


@pytest.mark.slow
@pytest.mark.parametrize("case", [case for case in CASES if case.target.runs_here], ids=str)
def test_real_activations_lose_no_more_than_in_llama_cpp(case):
    """A grid's span is as long as stock's, so the two can tie."""
    assert_as_accurate_as_stock(case, 256, 1.03 if case.format.grid else 1)


@pytest.mark.slow
@pytest.mark.parametrize("case", [case for case in EVERY_CASE if case.format == Format.parse("Q8_0")], ids=str)
def test_q8_0_rounds_real_activations_as_finely_as_llama_cpp(case):
    assert_as_accurate_as_stock(case, 32, 1.03)


def test_own_grid():
    printed = run(sys.executable, EXAMPLES / "own_grid.py")
    dense, rounded = map(float, re.findall(r"weights: (\S+)", printed))
    assert dense < 0.08 and rounded < 2e-4


@pytest.mark.slow
def test_quantize_model(tmp_path):
    printed = run(sys.executable, EXAMPLES / "quantize_model.py", "0.01", cwd=tmp_path)
    assert printed.count("211 layers") == 2
    medians = [float(value) for value in re.findall(r"median (\S+),", printed)]
    assert medians[0] < medians[1]
    assert medians[2] < medians[3]


@pytest.mark.oracle
def test_generate():
    pytest.importorskip("transformers")
    printed = run(sys.executable, EXAMPLES / "generate.py")
    assert abs(float(re.search(r"\(([-+.\d]+)%\)", printed)[1])) < 0.5
