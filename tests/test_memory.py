"""The limit on how much larger than their file packed weights may be."""

import os

import pytest
from kernel_cases import GENERAL_BOUND, error_against_terms, gaussian, random_weights

import tmac_codegen as tmac
from tmac_codegen import Format, TmacError
from tmac_codegen.exporting.jit import library_for
from tmac_codegen.knobs import Problem
from tmac_codegen.llama_cpp import running
from tmac_codegen.llama_cpp.launching import context_asked_for
from tmac_codegen.llama_cpp.widening import widenings
from tmac_codegen.models.ggml_types import TYPES
from tmac_codegen.planning import choosing
from tmac_codegen.planning.records import Record
from tmac_codegen.planning.registry import Wanted, lineup
from tmac_codegen.runtime import Library
from tmac_codegen.runtime.formats import GGUF_TYPES
from tmac_codegen.targets import TARGETS, find_target
from tmac_codegen.workloads import Workload

AVX2 = TARGETS["avx2"]
GRID_TYPES = [name for name in GGUF_TYPES if TYPES[name].format.grid]


def times_the_file(target, name, memory):
    layout, kind = lineup(target, Format.parse(name), Wanted(memory=memory)).layout, TYPES[name]
    return layout.block_bytes(2048) / (layout.rows * 2048 // kind.inputs * kind.bytes)


@pytest.mark.parametrize("target", {each.features: each for each in TARGETS.values()}.values(), ids=lambda t: t.name)
def test_every_target_keeps_to_the_limit(target):
    for name in GRID_TYPES:
        assert times_the_file(target, name, None) <= (1.25 if "IQ1" in name else 1.1), name
        assert times_the_file(target, name, 1.4) <= 1.4, name
    for name in ("MXFP4", "NVFP4"):
        assert times_the_file(target, name, None) <= 1.01


def test_more_memory_gives_a_wider_layout_and_too_little_the_smallest():
    sizes = [times_the_file(AVX2, "IQ2_XXS", memory) for memory in (1, None, 1.5, 1.6)]
    assert sizes == [70 / 66, 70 / 66, 70 / 66, 102 / 66]
    assert times_the_file(AVX2, "TQ1_0", 1.3) == 66 / 54
    assert times_the_file(AVX2, "Q4_K", 1) == times_the_file(AVX2, "Q4_K", 2)


@pytest.mark.parametrize("memory", [0, 0.6, float("nan"), float("inf"), "1.6"])
def test_a_limit_that_is_no_multiple_is_refused(memory, tmp_path):
    for call in (
        lambda: tmac.export("Q4_0:8x32", tmp_path, memory=memory),
        lambda: running.environment(memory=memory),
    ):
        with pytest.raises(TmacError, match="at least 1"):
            call()


def test_a_winner_holds_only_for_its_own_layout():
    problem = Problem(Workload.parse("IQ2_XXS:64x256"), 1)
    compact, wide = (lineup(AVX2, problem.workload.format, Wanted(memory=memory)) for memory in (None, 1.6))
    schedule = wide.favourite(1)
    record = Record("cpu", "avx2", problem, wide.layout.name, schedule.name, "", schedule.plainest(), "best")
    assert choosing.choose(problem, compact, [choosing.Winner(record, False)]).origin == "heuristic"
    assert choosing.choose(problem, wide, [choosing.Winner(record, False)]).origin.startswith("your results")


@pytest.mark.skipif(not AVX2.runs_here, reason="only some CPUs prefer a wide layout")
def test_weights_that_were_stored_under_one_limit_load_under_another(tmp_path):
    weights, x = random_weights(Format.parse("TQ1_0"), 40, 512), gaussian(3, 512)
    libraries = [Library(tmac.export("TQ1_0:40x512", tmp_path / f"{m}", "avx2", memory=m)) for m in (None, 1.6)]
    sizes = [library.packed(weights).data.size for library in libraries]
    assert sizes[0] < sizes[1]
    for saving, loading in (libraries, libraries[::-1]):
        saving.pack(weights).save(tmp_path / "layer")
        assert error_against_terms(loading.load(tmp_path / "layer")(x), weights, x) <= GENERAL_BOUND


def test_the_cache_keeps_a_library_for_each_limit():
    target = "avx2" if AVX2.runs_here else "host"
    for memory in (None, 1.6):
        workload, wanted = Workload.parse("TQ1_0:40x512"), Wanted(memory=memory)
        (layout,) = library_for(workload, target, wanted).layouts.values()
        assert layout == lineup(find_target(target), workload.format, wanted).layout


def test_run_keeps_the_kernels_of_each_limit_apart(monkeypatch):
    wide = running.environment(memory=1.6)
    monkeypatch.setattr(os, "environ", wide)  # as in a program that starts another
    plain = running.environment()
    assert wide["TMAC_RUN_FOLDER"] != plain["TMAC_RUN_FOLDER"]
    assert [each["TMAC_RUN_BUILDER_TMAC_RUN_MEMORY"] for each in (wide, plain)] == ["1.6", ""]


def test_the_types_that_gain_most_for_a_byte_are_widened_first():
    found = sorted(widenings(GGUF_TYPES, AVX2), key=lambda each: -each.gain)
    assert {each.type for each in found[:3]} == {"IQ1_S", "IQ1_M", "IQ3_S"}
    assert [each.type for each in found[3:]] == ["IQ3_XXS", "IQ2_S", "IQ2_XS", "IQ2_XXS", "TQ1_0"]
    assert all(each.size <= 1.1 < each.wide_size for each in found)


@pytest.mark.parametrize(
    ("command", "variable", "tokens"),
    [
        ("llama-server -m a.gguf", None, ""),
        ("llama-server -c 4096 -m a.gguf", "512", "4096"),
        ("llama-server -c 1 --ctx-size 8192", None, "8192"),
        ("llama-server", "512", "512"),
        ("sh -c ls", None, ""),
    ],
)
def test_run_finds_the_context_that_a_command_asks_for(command, variable, tokens):
    assert context_asked_for(command.split(), {"LLAMA_ARG_CTX_SIZE": variable} if variable else {}) == tokens
