import json
import subprocess
import sys

import huggingface_hub.constants
import numpy as np
import pytest
from model_files import check_layer, gptq_tensors, known, write_checkpoint, write_gguf
from safetensors.numpy import save_file

from tmac_codegen import TmacError
from tmac_codegen.models import read_model
from tmac_codegen.planning.selection import select
from tmac_codegen.targets import TARGETS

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
    """Serves tmp_path as owner/repo, with its other revisions in `revisions`, and records what is fetched."""
    fetched = set()

    def root(revision):
        return tmp_path / "revisions" / revision if revision else tmp_path

    def list_repo_files(repo, *, revision):
        if repo != "owner/repo" or not root(revision).exists():
            raise OSError("404\nnot found")
        return [file.relative_to(root(revision)).as_posix() for file in root(revision).rglob("*") if file.is_file()]

    def hf_hub_download(repo, name, *, revision):
        fetched.add(name)
        return str(root(revision) / name)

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


def write_files(folder, *names):
    """Each holds one layer, which is named after it."""
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        tensors = {f"{name}.weight": DENSE["a.weight"]}
        write_gguf(folder / name, tensors) if name.endswith(".gguf") else save_file(tensors, folder / name)


def files_read(source):
    return [name.removesuffix(".weight") for name in read_model(source, "w4g32")]


ONE, EXTRA = "model.safetensors", "mtp.safetensors"
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
OTHER_SHARDS = ["model-00001-of-00005.safetensors", "model-00004-of-00005.safetensors"]


@pytest.mark.parametrize(
    ("present", "indexed", "read"),
    [
        ([ONE], SHARDS, [ONE]),
        (["weights.safetensors"], SHARDS, ["weights.safetensors"]),
        ([*SHARDS, EXTRA], OTHER_SHARDS, SHARDS),
        (SHARDS, [ONE], SHARDS),
        ([*SHARDS, "consolidated.safetensors"], SHARDS, SHARDS),
        ([ONE, EXTRA], [ONE], [ONE]),
        ([ONE, EXTRA], [ONE, EXTRA], [ONE, EXTRA]),
        ([ONE, "adapter_model.safetensors"], [], [ONE]),
        (["m.gguf", "mmproj-F16.gguf", "m-imatrix.gguf", "mtp-m.gguf"], SHARDS, ["m.gguf"]),
        (["mmproj-F16.gguf"], [], ["mmproj-F16.gguf"]),
    ],
)
def test_a_stale_index_or_an_extra_file_beside_the_model(tmp_path, downloads, present, indexed, read):
    write_files(tmp_path, *present)
    if indexed:
        (tmp_path / INDEX).write_text(json.dumps({"weight_map": {f"{name}.weight": name for name in indexed}}))
    assert files_read(tmp_path) == files_read("owner/repo") == read
    assert downloads - {INDEX} == set(read)


def test_a_stale_index_that_names_the_same_shards(tmp_path, sharded):
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": {"proj.weight": SHARDS[0], "gone.weight": SHARDS[1]}}))
    check_layer(read_model(tmp_path), "proj.weight", sharded.dense)


@pytest.mark.parametrize("missing", [SHARDS[:1], SHARDS])
def test_an_unfinished_download_is_not_taken_for_a_stale_index(tmp_path, sharded, missing):
    for name in missing:
        (tmp_path / name).unlink()
    with pytest.raises(TmacError, match=r"00001-of-00002.*missing"):
        read_model(tmp_path)


def test_a_repository_in_the_hugging_face_cache(tmp_path):
    cached = tmp_path / "models--owner--repo"
    write_files(cached / "snapshots" / "aa", "old.gguf")
    assert files_read(cached) == ["old.gguf"]
    write_files(cached / "blobs", "new.gguf")
    (cached / "snapshots" / "bb").mkdir()
    (cached / "snapshots" / "bb" / "m-Q4_0.gguf").symlink_to("../../blobs/new.gguf")
    with pytest.raises(TmacError, match=r"snapshots/aa\n.*snapshots/bb"):
        read_model(cached)
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text("bb")
    assert files_read(cached) == files_read(f"{cached}:Q4_0") == ["new.gguf"]


@pytest.mark.parametrize(
    ("written", "revision"), [("v1.0", "v1.0"), ("refs/pr/7", "refs/pr/7"), ("gptq%2F4bit", "gptq/4bit")]
)
def test_a_revision(tmp_path, downloads, written, revision):
    write_files(tmp_path, "main.gguf")
    write_files(tmp_path / "revisions" / revision, "top.gguf", "sub/m-Q8_0.gguf")
    assert files_read(f"owner/repo@{written}") == ["top.gguf"]
    for rest in ("/sub", "/sub/m-Q8_0.gguf", ":Q8_0"):
        assert files_read(f"owner/repo@{written}{rest}") == ["sub/m-Q8_0.gguf"]
    with pytest.raises(TmacError, match=r"owner/repo@gone.*404"):
        read_model("owner/repo@gone")


def test_a_tag_names_a_gguf_file_as_in_llama_cpp(tmp_path, downloads, monkeypatch):
    write_files(tmp_path, "m-BF16.gguf", "m.f16.gguf", "a-mmproj-F16.gguf", "m-Q4_K_M.gguf", "big/m-UD-Q2_K_XL.gguf")
    for tag, name in [("F16", "m.f16.gguf"), ("q4_k_m", "m-Q4_K_M.gguf"), ("Q2_K_XL", "big/m-UD-Q2_K_XL.gguf")]:
        assert files_read(f"owner/repo:{tag}") == files_read(f"{tmp_path}:{tag}") == [name]
    with pytest.raises(TmacError, match=r"no GGUF file with Q4_K in its name(.*\n)+.*Q2_K_XL"):
        read_model("owner/repo:Q4_K")

    monkeypatch.chdir(tmp_path)
    for workload, name in [("w4g32:owner/repo:F16", "m.f16.gguf"), ("w4g32:big:Q2_K_XL", "m-UD-Q2_K_XL.gguf")]:
        assert select(workload, [TARGETS["avx2"]]).models[0][0].file.name == name
    with pytest.raises(TmacError, match="give a format to quantise it"):  # so it was opened
        select("owner/repo:Q4_K_M", [TARGETS["avx2"]])


@pytest.mark.parametrize(
    "model", ["tiny-Q8_0.gguf", "tiny-MTP-Q8_0.gguf", "tiny-imatrix-Q8_0.gguf", "z/tiny-Q8_0.gguf"]
)
@pytest.mark.parametrize(
    "companion",
    ["MTP/a-Q8_0.gguf", "mtp-a-Q8_0.gguf", "Draft-Q8_0.gguf", "a-MMPROJ-Q8_0.gguf", "a-projector-Q8_0.gguf"],
)
def test_a_tag_never_opens_a_draft_head_or_a_projector(tmp_path, downloads, model, companion):
    write_files(tmp_path, companion)
    with pytest.raises(TmacError, match=f"no GGUF file with Q8_0.*\n.*{companion}"):
        read_model("owner/repo:Q8_0")
    write_files(tmp_path, model)
    assert files_read("owner/repo:Q8_0") == files_read(f"{tmp_path}:Q8_0") == files_read("owner/repo") == [model]


def test_a_tag_that_only_the_draft_head_has_is_refused(tmp_path):
    write_files(tmp_path, "tiny-Q4_0.gguf", "tiny-Q4_0-EAGLE3.gguf", "tiny-Q8_0-EAGLE3.gguf", "old/tiny-Q4_0.gguf")
    assert files_read(f"{tmp_path}:Q4_0") == ["tiny-Q4_0.gguf"]
    with pytest.raises(TmacError, match="no GGUF file with Q8_0"):
        read_model(f"{tmp_path}:Q8_0")


def test_offline_a_repository_is_read_from_the_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    cached = tmp_path / "models--owner--repo"
    (cached / "refs").mkdir(parents=True)
    for branch, commit, names in [("main", "a" * 40, [ONE, "sub/m-Q8_0.gguf"]), ("v1", "b" * 40, ["old.gguf"])]:
        (cached / "refs" / branch).write_text(commit)
        write_files(cached / "snapshots" / commit, *names)
    assert files_read("owner/repo") == [ONE]
    assert files_read("owner/repo:Q8_0") == files_read("owner/repo/sub") == ["sub/m-Q8_0.gguf"]
    assert files_read("owner/repo@v1") == files_read(f"owner/repo@{'b' * 40}") == ["old.gguf"]
    with pytest.raises(TmacError, match=r"owner/other.*HF_HUB_OFFLINE"):
        read_model("owner/other")


@pytest.mark.parametrize("name", ["m.gguf", ONE, "m.onnx", INDEX])
def test_a_git_lfs_pointer_is_named_as_one(tmp_path, name):
    (tmp_path / name).write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 123456\n")
    for source in (tmp_path, tmp_path / name):
        with pytest.raises(TmacError, match=f"{name}: this is a Git LFS pointer.*git lfs pull"):
            read_model(source)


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
        read_model(write_checkpoint(tmp_path, DENSE), "MXFP4")


def test_importing_is_light():
    code = "import sys, tmac_codegen.models; print(*{'tvm', 'torch', 'onnx', 'huggingface_hub'} & sys.modules.keys())"
    assert not subprocess.check_output([sys.executable, "-c", code]).strip()
