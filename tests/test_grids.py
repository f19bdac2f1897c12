"""Formats with a grid: their weights, names, packing and files. The conformance suite has their kernels."""

import ctypes
import functools
import itertools
import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from kernel_cases import random_weights
from safetensors.numpy import load_file

from tmac_codegen import Format, Grid, QuantizedWeights, TmacError, quantize
from tmac_codegen.exporting import folder
from tmac_codegen.knobs import Knobs, Problem
from tmac_codegen.layouts.codes16 import codes16
from tmac_codegen.layouts.drawing import draw
from tmac_codegen.layouts.grids16 import grids16, wide_grids16
from tmac_codegen.library.linking import link
from tmac_codegen.planning import records
from tmac_codegen.planning.contents import Entry
from tmac_codegen.runtime import Library, store
from tmac_codegen.runtime.abi import CSource, address, aligned_bytes
from tmac_codegen.runtime.layout import Layout
from tmac_codegen.targets import find_target
from tmac_codegen.workloads import Workload

OWN = Grid([run for run in itertools.product(range(4), repeat=4) if sum(run) % 2], (1, 3, 6, 9, -1, -3, -6, -9), 2, 1)
TERNARY = Format.parse("w2g256-ternary")
FORMATS = [
    *map(Format.parse, ("w3g32-k256d3-iq1_s", "w3g16-k256d3-iq1_m", "w3g32-k256d4-iq2_xxs", "w3g16-k256d4-iq2_xs")),
    *map(Format.parse, ("w3g16-k256d4-iq2_s", "w4g32-k256d4-iq3_xxs", "w4g32-k256d4-iq3_s")),
    TERNARY,
    Format(3, 256, grid=OWN),
]
IQ1_S, IQ2_XXS = FORMATS[0], FORMATS[2]


@functools.cache
def files_of(layout_of):
    formats = [TERNARY] if layout_of is codes16 else FORMATS
    return link([Entry(find_target("host"), layout_of(format), []) for format in formats], "tmac", static=False)


@functools.cache
def packer(layout_of):
    """A library with no kernels."""
    return Library.in_memory(files_of(layout_of))


def arguments(weights, **changes):
    format = weights.format
    arrays = {name: np.copy(getattr(weights, name)) for name in ("codes", "scales", "sub_scales")}
    sizes = {"bits": format.bits, "group_size": format.group, "sub_bits": format.sub_bits}
    return arrays | sizes | {"sub_odd": True, "grid": format.grid} | changes


def test_a_weight_is_its_scales_times_its_value():
    codes = OWN.codes([[0, 1] * 32], [[0, 0, 0, 1] * 64], 3)
    assert codes[0, :8].tolist() == [0, 0, 0, 5, 0, 0, 0, 7]
    weights = QuantizedWeights(codes, [[2]], 3, 128, sub_scales=[[1, 7]], sub_bits=2, sub_odd=True, grid=OWN)
    assert str(weights.format) == f"w3g128-k256d2-{OWN.name}"
    assert weights.dequantize()[0, 124:132].tolist() == [1, 1, 1, -9, 7, 7, 7, -21]


@pytest.mark.parametrize("layout_of", [grids16, wide_grids16])
@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_weights_of_any_width_unpack_as_they_were(layout_of, format):
    for inputs in (1, 13, 512, 777):
        weights = random_weights(format, 21, inputs)
        again = packer(layout_of).packed(weights).unpack()
        assert again.format == format
        np.testing.assert_array_equal(again.codes, weights.codes)
        np.testing.assert_array_equal(again.take(slice(3, 9)).dequantize(), weights.dequantize()[3:9])
    layout = layout_of(format)
    assert Layout.from_json(json.loads(json.dumps(layout.to_json()))) == layout
    assert "levels of" in draw(layout)


def spoil_run(given):
    given["codes"][2, 8:16] = given["codes"][2, 8] & 4 | 2, *[given["codes"][2, 8] & 4 | 3] * 7


def spoil_flag(given):
    given["codes"][1, 37] ^= 4


def spoil_sub_scale(given):
    given["sub_scales"][0, 1] = 4


@pytest.mark.parametrize("layout_of", [grids16, wide_grids16])
@pytest.mark.parametrize(
    ("format", "spoil", "cause"),
    [
        (IQ2_XXS, spoil_run, r"output 2 has the levels \[2, 3.* from input 8"),
        (IQ1_S, spoil_flag, "output 1 changes at input 37"),
        (IQ1_S, spoil_sub_scale, "must be odd"),
    ],
)
def test_python_and_c_both_refuse_what_the_format_cannot_hold(layout_of, format, spoil, cause):
    given = arguments(random_weights(format, 3, 300))
    spoil(given)
    with pytest.raises(TmacError, match=cause):
        QuantizedWeights(**given)
    library = packer(layout_of)
    layer = ctypes.byref(library.find(format, (3, 300), (3, 300), 1))
    source = CSource(address(given["codes"]), address(given["scales"]), sub_scales=address(given["sub_scales"]))
    data = aligned_bytes(library.code.packed_size(layer))
    assert b"can't hold" in library.code.error_text(
        library.code.pack(layer, ctypes.byref(source), address(data), data.size)
    )


@pytest.mark.parametrize(
    ("cause", "make"),
    [
        ("equally long", lambda: Grid([[0, 1], [1]])),
        ("from 0 to 15", lambda: Grid([[0, 16]])),
        ("entries must be", lambda: Grid([])),
        ("not 3", lambda: Grid([[0, 1, 2]])),
        ("repeat", lambda: Grid([[0, 1], [0, 1]])),
        ("values must be", lambda: Grid([[0, 1]], (0.5, 1))),
        ("power of two", lambda: Grid([[0, 1]], flag_run=3)),
        ("can't name", lambda: Grid([[0, 1]], name='a"b')),
        ("can't hold the levels", lambda: Format(2, 256, grid=OWN)),
        ("need 16 values", lambda: Format(4, 256, grid=OWN)),
        ("no whole number", lambda: Format(3, 6, grid=OWN)),
        ("no grid is named", lambda: Format.parse("w3g256-unheard_of")),
        ("no zero points", lambda: QuantizedWeights(**arguments(random_weights(IQ1_S, 2, 256), zeros=1))),
        ("can't search a grid", lambda: quantize(np.ones((2, 256)), IQ1_S)),
        ("a layout for grids", lambda: codes16(IQ1_S)),
        ("a layout for grids", lambda: codes16(Format.parse("w4g32-k256d4"))),
    ],
)
def test_bad_grids_are_refused(cause, make):
    with pytest.raises(TmacError, match=cause):
        make()


def test_a_name_belongs_to_one_grid():
    named = replace(OWN, name="mine")
    others = [replace(named, divisor=4), replace(OWN, name="iq2_xs"), replace(IQ2_XXS.grid, divisor=4)]
    assert len({grid.name for grid in (OWN, named, *others, IQ2_XXS.grid, FORMATS[3].grid)}) == 7
    assert Format.parse(f"w3g256-{named.name}").grid.entries == OWN.entries


def test_a_grid_without_values_only_constrains_the_codes():
    ternary, plain = quantize(np.arange(-256, 256).reshape(2, 256), TERNARY), Format.parse("w2g256")
    assert (ternary.zeros, ternary.codes.max(), ternary.fits(plain)) == (1, 2, True)
    np.testing.assert_array_equal(packer(codes16).packed(ternary).unpack().codes, ternary.codes)
    assert random_weights(plain, 2, 256, codes=2).fits(TERNARY)
    assert not random_weights(plain, 2, 256, codes=3).fits(TERNARY)
    assert not random_weights(IQ2_XXS, 2, 256).fits(Format.parse("w3g32-k256u8"))


def test_a_grids_size_counts_places_and_flags():
    assert [format.nbytes(1, 256) for format in FORMATS] == [50, 56, 70, 78, 82, 102, 110, 58, 90]


def test_a_log_may_name_a_grid_that_is_unknown_here(tmp_path):
    problem = Problem(Workload(FORMATS[-1], 8, 256), 1)
    record = records.Record("cpu", "avx2", problem, "grids16", "mine", "", Knobs(tokens=1), "best")
    stranger = record.to_json() | {"format": "w3g256-grid_0123456789ab"}
    (path := tmp_path / "trials.jsonl").write_text(f"{json.dumps(stranger)}\n")
    records.append(path, record)
    first, second = records.read_log(path)
    assert (first.to_json(), stranger["version"], second) == (stranger, 2, record)


def test_a_file_of_version_two_opens_whole():
    """It is frozen, as the folders of test_stored_versions.py are."""
    frozen = Path(__file__).parent / "stored/grids"
    stored, expected = store.Stored(frozen / "version2.safetensors"), load_file(frozen / "expected.safetensors")
    assert stored.keys() == expected.keys() and len(stored) == 5
    for name, packed in stored.items():
        np.testing.assert_array_equal(packed.unpack().dequantize(), expected[name])


def test_a_bundles_runtime_needs_no_gguf_package(tmp_path):
    folder.write(tmp_path, files_of(grids16) | folder.companions("tmac", find_target("host")))
    layers = {str(format): random_weights(format, 5, 300) for format in (IQ2_XXS, FORMATS[-1])}
    with store.writing(tmp_path / "layers", [*layers], [wide_grids16(each.format) for each in layers.values()]) as out:
        for name, weights in layers.items():
            out.add(name, packer(wide_grids16).packed(weights))
    np.savez(tmp_path / "dense", **{name: weights.dequantize() for name, weights in layers.items()})
    program = """if True:
        import sys
        sys.modules["gguf"] = None
        import numpy, tmac_runtime
        library = tmac_runtime.Library(".")
        for name, packed in tmac_runtime.store.Stored("layers").items():
            weights = library.packed(packed.unpack()).unpack()
            assert weights.format == tmac_runtime.Format.parse(name)
            print(numpy.array_equal(weights.dequantize(), numpy.load("dense.npz")[name]))
    """
    assert subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path).split() == [b"True"] * 2
    assert out.version == packer(grids16).manifest["format_version"] == 2
