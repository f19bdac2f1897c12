"""Weighted planes, base 3 and small codebooks: which formats get them, and their files. Conformance has the kernels."""

import itertools
import json
import re
import sys
from pathlib import Path

import numpy as np
import pytest
from kernel_cases import BINARY_CODED, GENERAL_BOUND, error_against_terms, gaussian, random_weights
from safetensors.numpy import load_file
from tools import run

import tmac_codegen as tmac
from tmac_codegen import Format, Grid, TmacError
from tmac_codegen.knobs import Knobs, Problem
from tmac_codegen.layouts import ternary
from tmac_codegen.layouts.drawing import draw
from tmac_codegen.layouts.planes32 import planes32
from tmac_codegen.planning import choosing, records
from tmac_codegen.planning.records import Record
from tmac_codegen.planning.registry import Wanted, lineup
from tmac_codegen.runtime import store
from tmac_codegen.runtime.layout import Layout
from tmac_codegen.targets import TARGETS
from tmac_codegen.workloads import Workload
from tmac_codegen.workloads.reference import Sample

WEIGHTED = [*map(Format.parse, ("IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_S")), *BINARY_CODED]
FROZEN = Path(__file__).parent / "stored/planes"


@pytest.mark.parametrize("format", WEIGHTED, ids=str)
def test_a_codes_planes_add_up_to_its_value(format):
    layout = planes32(format)
    assert sorted(layout.planes.codes) == list(range(1 << format.bits))
    for code in np.unique(random_weights(format, 64, 256).codes):
        stored = layout.planes.codes.index(code)
        total = sum(weight for bit, weight in enumerate(layout.plane_weights) if stored >> bit & 1)
        assert layout.planes.least + total == format.grid.values[code]
    assert Layout.from_json(json.loads(json.dumps(layout.to_json()))) == layout
    assert f"{layout.plane_weights[-1]}·b{format.bits - 1}" in draw(layout)


@pytest.mark.parametrize(
    ("cause", "make"),
    [
        ("sums of 4 weighted bits", lambda: planes32(Format.parse("IQ3_XXS"))),  # its top level is 62, and not 60
        ("a shared flag", lambda: planes32(Format.parse("IQ1_S"))),
        ("within ±43", lambda: lineup(TARGETS["avx2"], Format(2, 32, grid=Grid.binary_coded((30, 14))))),
        ("must all differ", lambda: lineup(TARGETS["neon"], Format(2, 32, grid=Grid.binary_coded((3, 3))))),
        ("at most 4 weights", lambda: Grid.binary_coded((1, 2, 3, 4, 5))),
        ("weights must be a list of whole numbers", lambda: Grid.binary_coded((0.5, 1))),
        ("three evenly spaced values", lambda: ternary.ternary32(Format.parse("IQ2_XS"))),
    ],
)
def test_what_lookup_cannot_multiply_is_refused(cause, make):
    with pytest.raises(TmacError, match=cause):
        make()


def test_every_four_trits_have_one_symbol():
    meant = [entry for entry in ternary.TABLE.entries if entry != 0xFF]
    runs = itertools.product(range(3), repeat=4)
    assert sorted(meant) == sorted(sum(level << 2 * place for place, level in enumerate(each)) for each in runs)


@pytest.mark.parametrize("target", ["avx2", "avx-vnni", "avx512-vnni", "neon", "snapdragon-8-gen-3"])
def test_ternary_types_decode_by_lookup_within_the_default_limit_and_iq2_with_more(target):
    for names, memory in ((("IQ1_S", "IQ1_M", "TQ1_0", "w2g128-ternary"), None), (("IQ2_XXS", "IQ2_XS", "IQ2_S"), 1.6)):
        for name in names:
            rivals = lineup(TARGETS[target], Format.parse(name), Wanted(memory=memory))
            assert rivals.favourite(1).name.endswith("lookup" if memory else "ternary"), name


def test_the_example_of_binary_coded_weights():
    printed = run(sys.executable, Path(__file__).parents[1] / "examples/binary_coded.py")
    even, fitted, kernel = map(float, re.findall(r": (\S+)", printed))
    assert fitted < even < 0.04 and kernel < 1.2e-4
    assert "weights (12, 20, 26)" in printed


def test_a_file_of_version_four_opens_whole():
    """It is frozen, as the folders of test_stored_versions.py are."""
    stored, expected = store.Stored(FROZEN / "version4.safetensors"), load_file(FROZEN / "expected.safetensors")
    assert stored.keys() == expected.keys() and len(stored) == 5
    for name, packed in stored.items():
        np.testing.assert_array_equal(packed.unpack().dequantize(), expected[name])


def test_only_small_entries_get_the_small_codebooks_kernels():
    narrow, wide = (random_weights(Format.parse(name), 20, 64) for name in ("NVFP4", "w4g16c-e4m3"))
    for given in (narrow, wide):
        fields = {"codebook": given.codebook, "factors": given.factors}
        weights, x = tmac.QuantizedWeights(given.codes, given.scales, 4, 16, **fields), gaussian(1, 64)
        assert weights.format == given.format
    assert narrow.fits(wide.format) and not wide.fits(narrow.format)
    assert error_against_terms(tmac.linear(narrow)(x), narrow, x) <= GENERAL_BOUND
    wide.format = narrow.format  # which leaves it to the C packer to notice
    with pytest.raises(TmacError, match="can't hold"):
        tmac.linear(wide)


@pytest.mark.parametrize("name", ["IQ1_S", "IQ4_XS"])
def test_a_coarse_kernel_passes_its_check_with_any_token_and_a_wrong_one_with_none(name):
    sample = Sample(Workload.parse(f"{name}:256x256"))
    layer = tmac.linear(sample.weights)
    for x in (sample.activations(1) for _ in range(200)):
        judge, y = sample.judge(x), layer(x)
        assert judge(y).passed
        assert not judge(y * 1.02).passed


def test_results_for_any_codebook_apply_to_a_small_one():
    problem, rivals = Problem(Workload.parse("MXFP4:64x256"), 1), lineup(TARGETS["avx2"], Format.parse("MXFP4"))
    earlier, schedule = Problem(Workload.parse("w4g32c-e8m0:64x256"), 1), rivals.favourite(1)
    record = Record("cpu", "avx2", earlier, rivals.layout.name, schedule.name, "", schedule.plainest(), "best")
    assert choosing.choose(problem, rivals, [choosing.Winner(record, False)]).origin.startswith("your results")


def test_a_log_keeps_a_result_for_a_small_codebook(tmp_path):
    problem = Problem(Workload.parse("NVFP4:64x256"), 1)
    record = Record("cpu", "avx2", problem, "codes16", "avx2-dot", "", Knobs(tokens=1), "best")
    records.append(tmp_path / "trials.jsonl", record)
    assert list(records.read_log(tmp_path / "trials.jsonl")) == [record]
    assert record.to_json()["version"] == 4
