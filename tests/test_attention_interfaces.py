"""Attention through a bundle, C, the tuner and the commands. test_attention.py proves its answers."""

import json
from pathlib import Path

import gguf
import numpy as np
import pytest
from stored.making import shipped  # noqa: F401
from tools import require, run

import tmac_codegen as tmac
from tmac_codegen import TmacError
from tmac_codegen.cli import main
from tmac_codegen.compiler import estimating
from tmac_codegen.definitions.attention.operands import Tile
from tmac_codegen.devices import checking
from tmac_codegen.knobs import AttentionProblem
from tmac_codegen.planning import records
from tmac_codegen.planning.attention import attention_lineup, kernels_of
from tmac_codegen.planning.selection import select
from tmac_codegen.runtime import Library, manifest
from tmac_codegen.targets import TARGETS, find_target
from tmac_codegen.workloads.attention import Attention
from tmac_codegen.workloads.attention_reference import exact, judge, sample
from tmac_schedules.attention import FewRows

TESTS, TEXT = Path(__file__).parent, "attention:8/2:64:F16"
HEADS, HOST = Attention.parse(TEXT), find_target("host")


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return tmac.export(TEXT, tmp_path_factory.mktemp("bundle")).path


def is_right(library):
    calls = (sample(HEADS, tokens, 100) for tokens in (1, 20))
    return all(judge(library.attend(call), exact(call)).passed for call in calls)


def test_a_bundle_of_attention_alone(bundle):
    assert is_right(Library(bundle))
    assert {result.passed for result in checking.check(bundle)} == {True}
    with pytest.raises(TmacError, match="no attention for this cache: export attention:1/1:64:Q8_0 too"):
        Library(bundle).attend(sample(HEADS.in_type("Q8_0"), 1, 5))


def test_c(bundle):
    source, program = TESTS / "c/attention.c", bundle / "attention"
    run("cc", "-O1", "-Wall", "-Werror", f"-I{bundle}", source, bundle / "libtmac.a", "-pthread", "-lm", "-o", program)
    assert run(program) == f"{HOST.name}\n"


def test_a_wrong_kernel_is_not_exported(monkeypatch, tmp_path):
    monkeypatch.setattr(FewRows, "rows_last", True)
    monkeypatch.setattr(FewRows, "tile", lambda self, cache, knobs: Tile(cache, knobs["rows"], knobs["keys"], False))
    with pytest.raises(TmacError, match=r"attention-few .* is wrong"):
        tmac.export(TEXT, tmp_path / "out")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("attention:8:", "is not attention:HEADS"),
        ("attention:8/3:64", "can't be shared equally"),
        ("attention:8/2:72:Q8_0", "multiple of 32"),
        ("attention:8/2:64:Q5_1", "not of Q5_1"),
    ],
)
def test_a_bad_workload_is_named(text, cause):
    with pytest.raises(TmacError, match=cause):
        select(text, [HOST])


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"head_count": 4}, {"4/4:64:F16": 3}),
        ({"head_count": 16, "head_count_kv": 1, "key_length": 576, "value_length": 512}, {"16/1:576/512:F16": 3}),
        ({"head_count": 8, "head_count_kv": [2, 0, 4]}, {"8/2:32:F16": 1, "8/4:32:F16": 1}),
        ({"head_count": 2, "key_length_swa": 64, "value_length_swa": 64}, {"2/2:128:F16": 3, "2/2:64:F16": 3}),
        ({"head_count": 4, "key_length": 100}, {}),
        ({}, {}),
    ],
)
def test_a_models_heads(settings, expected, tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "model.gguf", "llama")
    writer.add_block_count(3)
    writer.add_embedding_length(256)
    for key, value in settings.items():
        (writer.add_array if isinstance(value, list) else writer.add_uint32)(f"llama.attention.{key}", value)
    kind = gguf.GGMLQuantizationType.Q4_0
    writer.add_tensor("output.weight", gguf.quantize(np.ones((32, 256), np.float32), kind), raw_dtype=kind)
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close):
        step()
    found = select(tmp_path / "model.gguf", [HOST]).attention
    assert {str(heads).removeprefix("attention:"): count for heads, count in found.items()} == expected


@pytest.mark.usefixtures("shipped")
def test_a_winner_is_logged_and_exported(tmp_path):
    (winner,) = tmac.tune(TEXT, minutes=0.01, threads=1, context=300, knobs={"keys": 32})
    assert (winner.problem.context, winner.status, winner.knobs["keys"]) == (300, "best", 32)
    assert winner in records.read_log(records.log_path(winner.cpu))
    (entry,) = tmac.export(TEXT, tmp_path / "out", knobs={"keys": 32}).attention
    assert (entry.choices[0].knobs, entry.choices[0].origin) == (winner.knobs, f"your results for {winner.cpu}")
    assert entry.choices[-1].origin.startswith("heuristic")
    assert main(["report", str(records.log_path(winner.cpu)), "-o", str(tmp_path / "report.html")]) == 0
    assert TEXT in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(("stage", "shown"), [("te", "weights"), ("asm", "_attend_"), ("cycles", "attend: ")])
def test_show(stage, shown, capsys):
    if stage == "cycles":
        require("llvm-mca-22")
    assert main(["show", TEXT, "--stage", stage, "--target", "neon"]) == 0
    assert shown in capsys.readouterr().out


@pytest.mark.parametrize("cache_type", ["F16", "Q8_0"])
def test_an_estimate_counts_each_product_once(cache_type, monkeypatch):
    require("opt-22")
    monkeypatch.setattr(estimating, "cycles", lambda lines, *_, **__: sum("fmla" in line for line in lines))
    target, workload = TARGETS["neon"], Attention.parse(f"attention:4/1:128:{cache_type}")
    choice = attention_lineup(target, workload.cache).choose(AttentionProblem(workload, 1), [])
    (kernel,) = kernels_of(target, workload.cache, choice.schedule, choice.knobs).values()
    vectors = 4 * choice.knobs["keys"] * 2 * 128 / 4
    assert vectors <= kernel.cycles() <= 1.05 * vectors  # the rest are the softmax's


def test_bench(capsys):
    assert main(["bench", TEXT, "--context", "3000", "--threads", "1", "--rounds", "1", "--json"]) == 0
    (result,) = json.loads(capsys.readouterr().out)["results"]
    assert (result["workload"], result["context"], result["ours"]["bytes"]) == (TEXT, 3000, 3000 * 2 * 2 * 64 * 2)
    assert 0 < result["ours"]["nmse"] < 1e-9


def test_a_stored_log():
    (record,) = records.read_log(TESTS / "stored/attention/trials.jsonl")
    assert (record.problem.workload, record.problem.context, record.knobs["rows"]) == (HEADS, 4096, 4)


@pytest.mark.skipif(not TARGETS["avx2"].runs_here, reason="the bundle is for AVX2")
def test_a_stored_bundle():
    assert manifest.read_manifest(TESTS / "stored/attention")["format_version"] == 3
    assert is_right(Library(TESTS / "stored/attention"))
