import json
import subprocess
import sys

import huggingface_hub
import numpy as np
import pytest
from model_files import check_layer, gptq_tensors, known, write_checkpoint, write_gguf
from safetensors.numpy import save_file

from tmac_codegen import TmacError
from tmac_codegen.models import read_model

DENSE = {"a.weight": np.ones((2, 32), np.float32)}
INDEX = "model.safetensors.index.json"


@pytest.fixture
def sharded(tmp_path):
    """A layer whose tensors straddle two shards."""
    layer = known(4, 32)
    tensors = {name: np.ascontiguousarray(tensor) for name, tensor in gptq_tensors(layer).items()}
    shards = {name: f"model-0000{1 + at % 2}-of-00002.safetensors" for at, name in enumerate(tensors)}
    for shard in set(shards.values()):
        save_file({name: tensors[name] for name in tensors if shards[name] == shard}, tmp_path / shard)
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": shards}))
    (tmp_path / "quantize_config.json").write_text('{"bits": 4, "group_size": 32}')
    return layer


@pytest.fixture
def downloads(tmp_path, monkeypatch):
    """Serves tmp_path as owner/repo, and records what is fetched."""
    fetched = set()

    def list_repo_files(repo):
        if repo != "owner/repo":
            raise OSError("404\nnot found")
        return [file.relative_to(tmp_path).as_posix() for file in tmp_path.rglob("*") if file.is_file()]

    def hf_hub_download(repo, name):
        fetched.add(name)
        return str(tmp_path / name)

    monkeypatch.setattr(huggingface_hub, "list_repo_files", list_repo_files)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", hf_hub_download)
    return fetched


@pytest.mark.parametrize("name", ["", INDEX, "model-00002-of-00002.safetensors"])
def test_shards(tmp_path, sharded, name):
    check_layer(read_model(tmp_path / name), "proj.weight", sharded.dense)


@pytest.mark.parametrize(
    ("shard", "cause"),
    [
        ("../x.safetensors", "outside its folder"),
        ("/x.safetensors", "outside its folder"),
        ("..\\x.safetensors", "outside its folder"),
        ("gone.safetensors", "gone.safetensors.*missing"),
        ("model-00001-of-00002.safetensors", "tensor 'w'.*not there"),
        (7, "weight_map"),
    ],
)
def test_a_bad_index(tmp_path, sharded, shard, cause):
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": {"w": shard}}))
    with pytest.raises(TmacError, match=cause):
        read_model(tmp_path / INDEX)


def test_only_the_needed_files_are_downloaded(tmp_path, sharded, downloads):
    needed = {file.name for file in tmp_path.iterdir()}
    (tmp_path / "onnx").mkdir()
    for name in ("pytorch_model.bin", "tokenizer.json", "onnx/model.onnx"):
        (tmp_path / name).touch()
    check_layer(read_model("owner/repo"), "proj.weight", sharded.dense)
    assert downloads == needed


def test_several_models_are_listed_and_one_can_be_named(tmp_path, downloads):
    for name in ("q2.gguf", "q4.gguf"):
        write_gguf(tmp_path / name, DENSE)
    (tmp_path / "dense").mkdir()
    write_checkpoint(tmp_path / "dense", DENSE)
    for source in ("owner/repo", tmp_path, "owner/repo/q3.gguf"):
        with pytest.raises(TmacError, match=r"/q2\.gguf\n.*/q4\.gguf"):
            read_model(source)
    assert not downloads
    assert list(read_model("owner/repo/q4.gguf", "w2g32")) == ["a.weight"] and downloads == {"q4.gguf"}
    assert list(read_model("owner/repo/dense", "w2g32")) == ["a.weight"]


def test_sources_that_hold_no_model(tmp_path, downloads):
    (tmp_path / "pytorch_model.bin").touch()
    for source, cause in [
        (tmp_path, "pickled"),
        (tmp_path / "pytorch_model.bin", "not a GGUF file"),
        (tmp_path / "gone", "not a file"),
        ("models/typo.gguf", "not a file"),
        ("", "not a file"),
        ("owner/other", "owner/other.*404 not found"),
    ]:
        with pytest.raises(TmacError, match=cause):
            read_model(source)


def test_a_bad_format_is_refused_at_once(tmp_path):
    with pytest.raises(TmacError, match="codebook"):
        read_model(write_checkpoint(tmp_path, DENSE), "IQ4_NL")


def test_importing_is_light():
    code = "import sys, tmac_codegen.models; print(*{'tvm', 'torch', 'onnx', 'huggingface_hub'} & sys.modules.keys())"
    assert not subprocess.check_output([sys.executable, "-c", code]).strip()
