from dataclasses import replace

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import save_file
from stored.making import assert_right, contents, write_gguf

import tmac_codegen as tmac
from tmac_codegen.cli import main
from tmac_codegen.devices import checking
from tmac_codegen.exporting import model_weights
from tmac_codegen.runtime import Library, manifest
from tmac_codegen.workloads import reference


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setattr(model_weights, "_WEIGHTS_AT_ONCE", 1)


@pytest.fixture
def dense(tmp_path):
    random = np.random.default_rng(0)
    shapes = {"up.weight": (200, 300), "up.bias": (200,), "down.weight": (70, 200)}
    tensors = {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    save_file(tensors, tmp_path / "weights.safetensors")
    return tmp_path / "weights.safetensors", tensors


def test_a_ggufs_layers_equal_its_own_librarys(tmp_path):
    values, steps = write_gguf(tmp_path / "m.gguf"), []
    bundle = tmac.export(tmp_path / "m.gguf", tmp_path / "out", weights=True, progress=lambda *step: steps.append(step))
    layers = Library(bundle).load_model(bundle.path / "weights.safetensors")
    assert layers.keys() == values.keys()
    x = np.random.default_rng(0).standard_normal((3, 256))
    for name, layer in layers.items():
        assert np.array_equal(layer.packed.unpack().dequantize(), values[name])
        assert reference.nmse(layer(x), x @ values[name].T) < 1.2e-4
    assert [name for name, _ in bundle.selection.uncovered] == ["output.weight"]
    assert bundle.rounding is None
    assert steps == [(28800, 57600)] * 2
    with safe_open(bundle.path / "weights.safetensors", "numpy") as file:
        assert sorted(file.keys()) == sorted(f"{name}/packed" for name in values)


def test_dense_weights_are_quantised_on_request_with_their_biases(tmp_path, dense):
    path, tensors = dense
    with pytest.raises(tmac.TmacError, match="give a format"):
        tmac.export(path, tmp_path / "out")
    for _ in range(2):
        bundle = tmac.export(f"w2g128z:{path}", tmp_path / "out", weights=True)
    layers = Library(bundle).load_model(bundle.path / "weights.safetensors")
    for name in ("up", "down"):
        quantized = tmac.quantize(tensors[f"{name}.weight"], "w2g128z")
        assert_right(layers[f"{name}.weight"], quantized, tensors.get(f"{name}.bias", 0))


@pytest.mark.parametrize("target", ["avx2", "avx512"])
def test_check_runs_the_packed_weights(tmp_path, dense, monkeypatch, target):
    bundle = tmac.export(f"w2g128z:{dense[0]}", tmp_path / "out", target, weights=True)

    def verdicts():
        return {r.weights.split()[-1]: r.passed for r in checking.check(bundle) if r.weights}

    assert verdicts() == {"'up.weight'": True, "'down.weight'": True}
    real = Library.layer  # a loader that drops the bias, which only `up` has
    monkeypatch.setattr(Library, "layer", lambda self, packed, *_, **__: real(self, replace(packed, bias=None)))
    assert verdicts() == {"'up.weight'": False, "'down.weight'": True}


def test_weights_that_the_manifest_does_not_list_are_checked_by_their_own_checksums(tmp_path, dense):
    tmac.export(f"w2g128z:{dense[0]}", out := tmp_path / "out", weights=True)
    tmac.export("w4g32:64x256", out)
    assert "weights.safetensors" not in manifest.read_manifest(out)["files"]
    assert {(result.passed, result.weights) for result in checking.check(out)} == {(True, "")}
    data = (out / "weights.safetensors").read_bytes()
    (out / "weights.safetensors").write_bytes(data[:-100] + bytes([data[-100] ^ 1]) + data[-99:])
    with pytest.raises(tmac.TmacError, match=r"weights\.safetensors is damaged"):
        list(checking.check(out))


def test_the_command_prints_what_rounding_lost(tmp_path, dense, capsys, monkeypatch):
    monkeypatch.setattr("tmac_codegen.exporting.model_weights._WEIGHTS_AT_ONCE", 1)
    path, tensors = dense
    main(["export", f"w2g128z:{path}", "-o", str(tmp_path / "out"), "--weights"])
    exact = [tensors[name] for name in ("up.weight", "down.weight")]
    rounded = [tmac.quantize(matrix, "w2g128z").dequantize() for matrix in exact]
    overall = reference.nmse(np.concatenate(rounded, None), np.concatenate(exact, None))
    worst = max(map(reference.nmse, rounded, exact))
    assert f"NMSE {overall:.2g} overall, and {worst:.2g} at worst" in capsys.readouterr().out


def test_a_model_named_like_the_packed_weights_is_not_replaced(tmp_path, dense):
    tmac.export(f"w2g128z:{dense[0]}", tmp_path)
    before = contents(tmp_path)
    with pytest.raises(tmac.TmacError, match=r"weights\.safetensors is not from an export"):
        tmac.export(f"w2g128z:{dense[0]}", tmp_path, weights=True, progress=lambda *step: pytest.fail("refused late"))
    assert contents(tmp_path) == before


def test_ctrl_c_while_packing_leaves_the_earlier_export(tmp_path, dense):
    def interrupt(more, total):
        raise KeyboardInterrupt

    write_gguf(tmp_path / "m.gguf")
    before = contents(tmac.export(f"w2g128z:{dense[0]}", tmp_path / "out", weights=True).path)
    with pytest.raises(KeyboardInterrupt):
        tmac.export(tmp_path / "m.gguf", tmp_path / "out", weights=True, progress=interrupt)
    assert contents(tmp_path / "out") == before
