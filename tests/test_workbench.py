"""Schedules from files, pinned knobs, and the research examples."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from stored.faulty import Panels
from stored.making import WORKLOAD, assert_right, logged, shipped, weights  # noqa: F401

import tmac_codegen as tmac
from tmac_codegen.cli import main
from tmac_codegen.devices import checking
from tmac_codegen.exporting.jit import library_for
from tmac_codegen.planning import registry
from tmac_codegen.runtime import Library
from tmac_codegen.workloads import Workload

pytestmark = pytest.mark.usefixtures("shipped")
ROOT = Path(__file__).parents[1]
EXAMPLE = ROOT / "examples/schedules/whole_spans.py"


def kernels(folder):
    return json.loads((folder / "kernels.json").read_text())["entries"][0]["kernels"]


def edited(tmp_path, old, new):
    assert old in EXAMPLE.read_text()
    (path := tmp_path / "my idea.py").write_text(EXAMPLE.read_text().replace(old, new))
    return path


INSTRUCTION, PLACE = "AVX2.lookup.instruction(layout, 1, 1)", r" \(my idea.py, line \d+\)"
WRONG = (
    "    def heuristic(",
    (
        "    def define_accumulate(self, layout, knobs):\n"
        "        return super().define_accumulate(layout, knobs.but(streams=1))\n\n    def heuristic("
    ),
)


def test_a_file_is_tuned_exported_shown_and_benched(tmp_path, capsys):
    assert len(EXAMPLE.read_text().splitlines()) < 60
    given = WORKLOAD, "--schedule", str(EXAMPLE)
    assert main(["tune", *given, "--threads", "1", "--minutes", "0.001", "-o", str(tmp_path)]) == 0
    assert {record.schedule for record in logged()} == {"whole-spans"}
    assert kernels(tmp_path)[0]["origin"].startswith("your results")
    assert_right(Library(tmp_path).pack(weights()), weights())
    assert main(["show", *given, "--stage", "asm"]) == 0
    assert "vpshufb" in capsys.readouterr().out
    assert main(["bench", *given, "--set", "prefetch=0,512", "--rounds", "1", "--threads", "1", "--json"]) == 0
    (result,) = json.loads(capsys.readouterr().out)["results"]
    assert [each["name"].split()[-1] for each in (result["ours"], *result["variants"])] == [
        "prefetch=0",
        "prefetch=512",
    ]


def test_output_calls_a_format_what_the_user_did(tmp_path, capsys):
    for name in ("Q4_K", "w4g32o-k256u6"):
        assert main(["show", f"{name}:64x256", "--stage", "layout"]) == 0
        assert capsys.readouterr().out.startswith(f"# {name}:64x256,")
    assert main(["export", "q4_0:64x256", "-o", str(tmp_path)]) == 0
    assert capsys.readouterr().out.startswith("Q4_0:64x256,")
    assert json.loads((tmp_path / "kernels.json").read_text())["entries"][0]["format"] == "w4g32"
    assert main(["check", str(tmp_path)]) == 0
    assert capsys.readouterr().out.startswith("Q4_0 (w4g32):64x256,")


def test_a_heuristic_may_ask_for_a_wider_tile_than_the_batch(tmp_path):
    greedy = edited(tmp_path, "min(problem.batch, 2)", "4")
    assert_right(Library(tmac.export(WORKLOAD, tmp_path / "out", schedule=greedy)).pack(weights()), weights())


def test_an_edited_file_gets_no_stale_kernel(tmp_path):
    for distance in (512, 8192):
        wanted = registry.Wanted(str(edited(tmp_path, "prefetch=2048", f"prefetch={distance}")))
        manifest = library_for(Workload.parse(WORKLOAD), "avx2", wanted).manifest
        assert manifest["entries"][0]["kernels"][0]["knobs"]["prefetch"] == distance


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (*WRONG, r"w2g128z:256x256, batch 1, 1 thread, by whole-spans with .*streams=2.* is wrong \(NMSE"),
        (INSTRUCTION, "AVX2.dot.instruction", r"can't build the accumulate with .* for w2g128z: .*" + PLACE),
        (INSTRUCTION, '"dot_16x4_vnni"', rf"'dot_16x4_vnni' is no Instruction.* take one from a machine.*{PLACE}"),
        ("self.widen(sch, layout)", 'sch.tensorize(token, "dot_16x4_vnni")', rf"is no Instruction.*{PLACE}"),
        ("self.widen(sch, layout)", "sch.parallel(stream)", rf"starts no threads.*: leave out `parallel`{PLACE}"),
        ("self.widen(sch, layout)", 'sch.use_instruction("product")', rf"call `sch.tile` on it first{PLACE}"),
        ('place("product"', 'place("wide"', rf"no stage 'wide': choose from .*product.*{PLACE}"),
        ("found.row)", "found.slot)", rf"no loop 'slot': it has .*row.*{PLACE}"),
        ("return Knobs(", "return dict(", rf"`heuristic` returned dict .*{PLACE}: return Knobs\("),
        ("Knobs(streams=2, ", "Knobs(", rf"`heuristic` returned Knobs .*{PLACE}: return Knobs\(streams=1"),
        ("problem.batch, 2", "problem.tokens, 2", rf"`heuristic` failed: AttributeError: .*{PLACE}"),
        (
            "return super().layout(format)",
            "super().layout(format)",
            rf"`layout` returned NoneType.*{PLACE}: return a L",
        ),
        ("class WholeSpans(", "class WholeSpans((", "can't be loaded: SyntaxError"),
        ("schedule = WholeSpans()", "", "must set `schedule`"),
        ('        "panel": (4, 16, 48),\n', "", "must give `panel`"),
        ('with_feature("avx2")', '"avx2"', "must be a tuple"),
    ],
)
def test_a_faulty_file_gets_one_clear_error(tmp_path, old, new, cause):
    with pytest.raises(tmac.TmacError, match=cause):
        tmac.export(WORKLOAD, tmp_path / "out", schedule=edited(tmp_path, old, new))
    assert not (tmp_path / "out").exists()


def test_a_kernel_that_crashes_is_named_and_spares_the_process(tmp_path):
    overrun = (
        WRONG[1]
        .replace("layout, knobs.but(streams=1)", "layout, knobs")
        .replace(
            "        return super().define_accumulate(layout, knobs)",
            "        from dataclasses import replace\n"
            "        right = super().define_accumulate(layout, knobs)\n"
            "        return replace(right, views=[replace(view, offset=1 << 30) for view in right.views])",
        )
    )
    with pytest.raises(tmac.TmacError, match=r"batch 1, .* (died \(SIG|is wrong)"):
        tmac.export(WORKLOAD, tmp_path / "out", schedule=edited(tmp_path, WRONG[0], overrun))


@pytest.mark.parametrize("right", [True, False])
def test_the_conformance_suite_takes_a_file(tmp_path, right):
    path = EXAMPLE if right else edited(tmp_path, *WRONG)
    options = "tests/test_conformance.py", "--schedule", path, "-k", "w2g128z", "-xq", "-p", "no:cacheprovider"
    done = subprocess.run([sys.executable, "-m", "pytest", *options], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == (0 if right else 1), done.stdout
    assert ("FAILED tests/test_conformance.py::test_gaussian_accuracy[1-whole-spans" in done.stdout) != right


def test_a_file_that_extends_a_built_in_schedule_has_its_own_name(tmp_path):
    source = "from tmac_schedules.x86 import Avx2Lookup\nclass Mine(Avx2Lookup): pass\nschedule = Mine()\n"
    (path := tmp_path / "mine.py").write_text(source, "utf-8-sig", newline="\r\n")
    assert registry.find_schedule(path).name == "mine.py"


def test_pins_hold_wherever_the_batch_allows(tmp_path):
    tmac.export(WORKLOAD, tmp_path, knobs={"prefetch": 256, "tokens": 3})
    pinned = {(k["knobs"]["tokens"], k["knobs"]["prefetch"]) for k in kernels(tmp_path) if k["from_batch"] >= 3}
    assert pinned == {(3, 256)}
    assert kernels(tmp_path)[0]["knobs"]["tokens"] == 1


def test_a_pinned_search_keeps_to_its_pins_and_displaces_no_free_result(tmp_path):
    pins = {"prefetch": 256, "streams": (2, 3), "held": 1, "unroll": 1, "panel": 16}
    tmac.tune(WORKLOAD, threads=1, knobs=pins, minutes=5)
    trials = [record.knobs for record in logged() if record.status == "ok"]
    assert {knobs["streams"] for knobs in trials} == {2, 3}
    assert all(knobs.but(**pins | {"streams": 0}) == knobs.but(streams=0) for knobs in trials)
    assert logged()[-1].read_limit > 0
    assert kernels(tmac.export(WORKLOAD, tmp_path, knobs=pins).path)[0]["origin"].startswith("your results")
    assert kernels(tmac.export(WORKLOAD, tmp_path).path)[0]["origin"] == "heuristic"


@pytest.mark.parametrize(
    ("setting", "cause"),
    [("depth=1", "has no knob 'depth'"), ("unroll=3", "choose from 1, 2, 4, 8"), ("tokens=4", "rule out")],
)
@pytest.mark.parametrize("command", [["tune"], ["bench"], ["show", "--stage", "tir"]], ids=lambda words: words[0])
def test_a_bad_setting(capsys, command, setting, cause):
    assert main([*command, WORKLOAD, "--set", setting]) == 1
    assert cause in capsys.readouterr().err


def test_a_lossy_schedule_is_chosen_only_by_name(monkeypatch):
    class Lossy(Panels):
        name, lossy = "lossy", 1e-2

        def first_batch(self, layout):
            return 1

    monkeypatch.setattr(registry, "installed", lambda real=registry.installed: [Lossy(), *real()])
    rivals = registry.lineup(tmac.targets.TARGETS["avx2"], tmac.Format.parse("w2g128z"))
    assert [schedule.name for schedule in rivals.schedules] == ["avx2-dot", "avx2-lookup"]


STEPS = ["plain", "quantised", "tiled", "permuted", "interleaved", "mirror", "fast_aggregation"]


@pytest.mark.parametrize("name", [*(f"ablation_steps.py:{step}" for step in STEPS), "across_tokens.py"])
def test_the_research_schedules_are_right(tmp_path, name):
    bundle = tmac.export(WORKLOAD, tmp_path, schedule=f"{EXAMPLE.parent}/{name}")
    worst = max(result.nmse for result in checking.check(bundle))
    assert 5e-4 < worst < 5e-3 if "fast" in name else worst < 2e-4


def test_a_layout_of_symbols_holds_ternary_weights_in_less_and_refuses_others(tmp_path):
    library = Library(tmac.export("TQ2_0:70x1000", tmp_path, schedule=Path(__file__).with_name("base_three.py")))
    ternary = weights("TQ2_0", (64, 1000))
    layer = library.pack(ternary)
    assert_right(layer, ternary)
    assert layer.packed.data.size * 8 / (64 * 1024) < 1.8
    np.testing.assert_array_equal(layer.packed.unpack().codes, ternary.codes)
    with pytest.raises(tmac.TmacError, match="can't hold"):
        library.pack(weights("w2g256"))


def test_a_layout_is_drawn(capsys):
    assert main(["show", WORKLOAD, "--stage", "layout"]) == 0
    assert "  high nibble | r0 i4-7 b0 | r0 i4-7 b1 | r1 i4-7 b0 |" in capsys.readouterr().out
