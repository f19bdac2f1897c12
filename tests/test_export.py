import errno
import json
import os
import resource
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from stored.making import WORKLOAD, assert_right, contents, log, problem, python, shipped, weights, winner, write_gguf  # noqa: F401
from tools import attempt

import tmac_codegen as tmac
from tmac_codegen.devices import checking
from tmac_codegen.exporting import folder
from tmac_codegen.planning import records
from tmac_codegen.runtime import Library, cpu
from tmac_codegen.targets import TARGETS
from tmac_codegen.workloads.reference import nmse, product
from tmac_schedules.x86 import Avx2Lookup, Avx512Dot

pytestmark = pytest.mark.usefixtures("shipped")
OTHER = "w2g128z:512x512"


def kernel(bundle, batch=1, threads=1):
    (entry,) = Library(bundle).manifest["entries"]
    return [k for k in entry["kernels"] if k["threads"] == threads and k["from_batch"] <= batch][-1]


@pytest.mark.parametrize("name", ["tmac", "Other_2"])
def test_a_bundle_has_its_files_and_passes_its_check(tmp_path, name):
    bundle = tmac.export([WORKLOAD], tmp_path / "new" / "my bündle 模型 'x' $y", name=name)
    files = {
        "kernels.json",
        f"{name}-LICENSE.txt",
        f"lib{name}.a",
        f"lib{name}.so",
        f"{name}.h",
        f"{name}.pc",
        f"{name}-config.cmake",
    }
    assert {path.name for path in bundle.path.iterdir()} == {*files, f"{name}_runtime"}
    assert {result.passed for result in checking.check(bundle)} == {True}
    assert kernel(bundle)["origin"] == "heuristic"
    assert_right(Library(bundle).pack(weights(shape=(33, 700))), weights(shape=(33, 700)))


def test_the_runtime_copy_needs_numpy_alone(tmp_path):
    bundle, site = tmac.export(WORKLOAD, tmp_path / "out"), tmp_path / "site"
    site.mkdir()
    for path in Path(np.__file__).parents[1].glob("numpy*"):
        (site / path.name).symlink_to(path)
    code = """
        import importlib.util, sys
        sys.path += sys.argv[1:]
        assert not any(map(importlib.util.find_spec, ["tmac_codegen", "tvm", "ml_dtypes", "safetensors"]))
        import numpy as np
        from tmac_runtime import Library, QuantizedWeights
        random, library = np.random.default_rng(0), Library(sys.argv[1])
        codes, zeros = random.integers(0, 4, (256, 256)), random.integers(0, 4, (256, 2))
        w, x = QuantizedWeights(codes, np.full((256, 2), 0.5), 2, 128, zeros), random.standard_normal((3, 256))
        library.pack(w).save("layer")
        exact = x @ w.dequantize().T
        print(((library.load("layer")(x) - exact) ** 2).sum() / (exact**2).sum())
    """
    assert float(python(code, bundle.path, site, flags=["-I", "-S"], cwd=tmp_path)) < 1.2e-4


def test_exporting_again_while_loaded_keeps_each_library_with_its_own_code(tmp_path):
    old = Library(tmac.export(WORKLOAD, tmp_path))
    layer = old.pack(weights())
    new = Library(tmac.export("w1g128:256x256", tmp_path))
    assert_right(layer, weights())
    assert_right(old.pack(weights()), weights())
    assert_right(new.pack(weights("w1g128")), weights("w1g128"))


def test_the_users_files_survive(tmp_path):
    (tmp_path / "tmac_runtime").mkdir()
    own = {"notes.txt": b"1", "tmac_runtime/mine.py": b"2", "weights.safetensors": b"3"}
    folder.write(tmp_path, own)
    for workload in (WORKLOAD, OTHER):
        tmac.export(workload, tmp_path)
    assert own.items() <= contents(tmp_path).items()


@pytest.mark.parametrize("name", ["kernels.json", "tmac.h", "tmac_runtime/layer.py"])
def test_a_users_file_with_one_of_our_names_is_not_replaced(tmp_path, name):
    folder.write(tmp_path, {name: b"{}"})
    before = contents(tmp_path)
    with pytest.raises(tmac.TmacError, match=name):
        tmac.export(WORKLOAD, tmp_path)
    assert contents(tmp_path) == before


def test_every_exported_file_is_checked(tmp_path):
    write_gguf(tmp_path / "m.gguf")
    out = tmac.export(tmp_path / "m.gguf", tmp_path / "out", weights=True, ggml=True).path
    files = {name: data for name, data in contents(out).items() if data}
    assert {"libggml-tmac.so", "weights.safetensors", "tmac.h", "tmac_runtime/layer.py"} < files.keys()
    for name, data in files.items():
        (out / name).write_bytes(data[: len(data) // 2])
        with pytest.raises(tmac.TmacError, match=name):
            list(checking.check(out))
        (out / name).write_bytes(data)
    (out / "tmac.h").write_text(files["tmac.h"].decode(), "utf-8-sig", newline="\r\n")
    assert {result.passed for result in checking.check(out)} == {True}


def test_a_killed_export_leaves_nothing_after_the_next(tmp_path):
    killed = """
        import os, pathlib, sys
        from tmac_codegen.exporting import folder
        from tmac_codegen.runtime import manifest

        files = {"kernels.json": manifest.encode({"format_version": 1}), "libtmac.a": b"1", "tmac.h": b"2"}
        files["tmac_runtime/manifest.py"] = b"3"
        real = pathlib.Path.replace
        pathlib.Path.replace = lambda path, to: os._exit(0) if path.name == "tmac.h" else real(path, to)
        with folder.staging(pathlib.Path(sys.argv[1]), "tmac", list(files)) as draft:
            folder.write(draft, files)
    """
    python(killed, tmp_path / "out")
    assert list(tmp_path.glob("out/.*/tmac.h"))
    after, clean = (contents(tmac.export(WORKLOAD, tmp_path / name).path) for name in ("out", "clean"))
    assert after == clean


def test_exports_to_one_folder_take_turns(tmp_path):
    workloads = [WORKLOAD, OTHER]
    alone = [contents(tmac.export(workload, tmp_path / "alone").path) for workload in workloads]

    def stage(files):
        files = {name: data for name, data in files.items() if data}
        with folder.staging(tmp_path / "out", "tmac", list(files)) as draft:
            folder.write(draft, files)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(stage, alone * 4))
    assert contents(tmp_path / "out") in alone


def test_an_export_that_lands_while_the_folder_is_checked_is_no_stranger(tmp_path, monkeypatch):
    def exists(path):
        if path.name == "tmac.h":
            patch.undo()
            tmac.export(WORKLOAD, tmp_path)
        return os.path.lexists(path)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "exists", exists)
        folder.check_destination(tmp_path, "tmac", ["tmac.h"])
    assert (tmp_path / "tmac.h").is_file()


@pytest.mark.parametrize("name", ["kernels.json", "libtmac.so", "libtmac.a"])
@pytest.mark.parametrize("damage", ["emptied", "halved", "edited", "deleted"])
def test_damage_is_reported_and_exporting_again_mends_it(tmp_path, name, damage):
    path = tmac.export(WORKLOAD, tmp_path).path / name
    data = path.read_bytes()
    path.unlink()
    if damage != "deleted":
        path.write_bytes({"emptied": b"", "halved": data[: len(data) // 2], "edited": data.replace(b"2", b"3")}[damage])
    with pytest.raises(tmac.TmacError, match=name):
        list(checking.check(tmp_path))
    tmac.export(WORKLOAD, tmp_path)
    assert path.read_bytes() == data


def test_a_reformatted_manifest_is_read_and_a_later_version_is_refused(tmp_path):
    path = tmac.export(WORKLOAD, tmp_path).path / "kernels.json"
    content = json.loads(path.read_text())
    path.write_text(json.dumps(content, indent=4, sort_keys=True), encoding="utf-8-sig", newline="\r\n")
    assert_right(Library(tmp_path).pack(weights()), weights())
    path.write_text(json.dumps(content | {"format_version": 9}))
    with pytest.raises(tmac.TmacError, match=r"version 9.*upgrade"):
        Library(tmp_path)


@pytest.mark.parametrize("step", ["write_bytes", "replace"])
def test_ctrl_c_leaves_the_old_bundle_or_the_new_one(tmp_path, monkeypatch, step):
    out = tmp_path / "out"
    new, old = (contents(tmac.export(workload, out).path) for workload in (OTHER, WORKLOAD))
    real, calls = getattr(Path, step), []

    def interrupted(path, argument):
        calls.extend([path] * (out in path.parents))
        if len(calls) == 3:
            raise KeyboardInterrupt
        return real(path, argument)

    monkeypatch.setattr(Path, step, interrupted)
    with pytest.raises(KeyboardInterrupt):
        tmac.export(OTHER, out)
    assert contents(out) == (new if step == "replace" else old)


def test_a_full_disk_leaves_the_old_bundle(tmp_path, monkeypatch):
    before, write = contents(tmac.export(WORKLOAD, tmp_path).path), folder.write

    def limited(*arguments):
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
        try:
            write(*arguments)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    monkeypatch.setattr(folder, "write", limited)
    with pytest.raises(OSError, match=tmp_path.name) as raised:
        tmac.export(OTHER, tmp_path)
    assert raised.value.errno == errno.EFBIG
    assert contents(tmp_path) == before


class WrongForPrompts(Avx2Lookup):
    """Its kernel for two tokens walks fewer streams than the driver is told."""

    def define_accumulate(self, layout, knobs):
        return super().define_accumulate(layout, knobs.but(streams=1) if knobs["tokens"] == 2 else knobs)


def test_a_wrong_kernel_is_never_written(tmp_path):
    with pytest.raises(tmac.TmacError, match=r"batch 2.*is wrong"):
        tmac.export(WORKLOAD, tmp_path / "out", schedule=WrongForPrompts())
    assert not contents(tmp_path)


def test_a_cpu_without_the_features_exports_but_does_not_load(tmp_path, monkeypatch):
    assert tmac.export(WORKLOAD, tmp_path, "avx512-vnni").unchecked == ["avx512-vnni"]
    code = "import sys; sys.path.append(sys.argv[1]); from tmac_runtime import Library; Library(sys.argv[1])"
    older = "qemu-x86_64", "-cpu", "Haswell", sys.executable
    assert "TmacError" in (last := attempt(*older, "-c", code, tmp_path).stderr.splitlines()[-1])
    assert "exported for avx512-vnni, and this CPU lacks" in last
    monkeypatch.setattr(cpu, "features", lambda: TARGETS["avx2"].features - {"fma"})
    with pytest.raises(tmac.TmacError, match="no target runs"):
        tmac.export(WORKLOAD, tmp_path)


def test_the_family_is_chosen_by_batch_on_one_layout(tmp_path):
    def schedules():
        entry = Library(tmac.export(WORKLOAD, tmp_path, TARGETS["amx"].emulation())).manifest["entries"][0]
        serving = {batch: [k for k in entry["kernels"] if k["from_batch"] <= batch][-1] for batch in (1, 2, 4, 8, 16)}
        return entry["layout"]["name"], {batch: found["schedule"] for batch, found in serving.items()}

    lookup = dict.fromkeys((1, 2, 4, 8), "avx512-lookup")
    assert schedules() == ("planes16", lookup | {16: "amx-dot"})
    dot = {"target": "amx", "schedule": Avx512Dot.name, "knobs": Avx512Dot().heuristic(problem(batch=4))}
    log(winner(batch=4, layout="planes16", **dot), winner(batch=8, layout="codes16", **dot))
    assert schedules() == ("planes16", lookup | {4: "avx512-dot", 16: "amx-dot"})
    x = np.random.default_rng(0).standard_normal((16 + 4 + 2 + 1, 256))
    assert nmse(Library(tmp_path).pack(weights())(x), product(weights(), x)) < 1.2e-4


def test_records_apply_in_order_of_precedence(tmp_path, shipped):  # noqa: F811
    def chosen():
        found = kernel(tmac.export(WORKLOAD, tmp_path, "avx2"))
        return found["knobs"]["panel"], found["origin"]

    log(winner("w2g128z:4096x4096", panel=48), winner(OTHER, panel=8))
    assert chosen() == (8, f"your results for {cpu.name()}, borrowed from {OTHER}, batch 1, 1 thread")
    records.append(shipped, winner(panel=4096, time="2030"))
    assert chosen() == (4096, f"shipped results for {cpu.name()}")
    log(winner(panel=48, time="2021"), winner(panel=8, time="2020"))
    assert chosen() == (48, f"your results for {cpu.name()}")


def test_records_for_anything_else_are_not_applied(tmp_path):
    log(winner("w2g64z:256x256"), winner("w2g128:256x256"), winner(target="neon"), winner(cpu="other"))
    log(winner(schedule="other"), winner(status="ok"), winner(status="wrong"), winner(panel=7), winner(batch=16))
    assert kernel(tmac.export(WORKLOAD, tmp_path))["origin"] == "heuristic"


def test_a_named_target_takes_the_cpu_that_the_user_tuned(tmp_path, shipped):  # noqa: F811
    records.append(shipped, winner(cpu="theirs"))
    log(winner(cpu="mine"))
    assert kernel(tmac.export(WORKLOAD, tmp_path, "avx2"))["origin"] == "your results for mine"
    assert kernel(tmac.export(WORKLOAD, tmp_path, tuned_for="theirs"))["origin"] == "shipped results for theirs"
    with pytest.raises(tmac.TmacError, match="there are for mine, theirs"):
        tmac.export(WORKLOAD, tmp_path, tuned_for="third")


def test_knobs_from_an_edited_schedule_are_borrowed_and_say_so(tmp_path):
    log(winner(source="earlier"))
    assert "earlier version" in kernel(tmac.export(WORKLOAD, tmp_path))["origin"]


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
@pytest.mark.usefixtures("unverified")
def test_each_batch_thread_count_and_shape_reaches_its_own_kernel(tmp_path):
    """One kernel is made wrong, so the answers show which calls reach it."""
    plain = winner(batch=2)
    marked = replace(winner(batch=3, threads=2), knobs=plain.knobs.but(streams=4))
    right = plain.knobs.but(streams=1)
    log(marked, *(winner(w, b, t, knobs=right) for w, b, t in [(WORKLOAD, 2, 2), (WORKLOAD, 2, 1), (OTHER, 2, 2)]))
    library = Library(tmac.export([WORKLOAD, OTHER], tmp_path, schedule=WrongForPrompts()))
    reached = set()
    for size, batch, threads in [(s, b, t) for s in (256, 512) for b in (1, 2, 3, 4) for t in (1, 2)]:
        w = weights(shape=(size, size))
        x = np.random.default_rng([batch, threads]).standard_normal((batch, size), np.float32)
        if not np.allclose(library.pack(w)(x, threads), x @ w.dequantize().T, atol=3):
            reached.add((size, batch, threads))
    assert reached == {(256, 3, 2)}
