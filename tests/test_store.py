import errno
import json
import os
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import save_file
from stored.making import WORKLOAD, assert_right, contents, python, weights

import tmac_codegen as tmac
from tmac_codegen.runtime import Library, store
from tmac_codegen.runtime.files import replacing
from tmac_schedules.x86 import Avx2Lookup

BIAS = np.arange(250, dtype=np.float32)


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return Library(tmac.export(WORKLOAD, tmp_path_factory.mktemp("bundle")))


@pytest.fixture
def quantized():
    w = weights(shape=(250, 300))
    return tmac.QuantizedWeights(w.codes, w.scales, 2, 128, w.zeros, order=np.random.default_rng(0).permutation(300))


@pytest.fixture
def saved(library, quantized, tmp_path):
    library.pack(quantized, BIAS).save(path := tmp_path / "a läyer")
    return path


def test_a_saved_layer_keeps_its_bias_and_order_and_may_replace_its_own_file(library, quantized, saved):
    layer = library.load(saved)
    layer.save(saved)
    assert_right(library.load(saved), quantized, BIAS)
    library.pack(weights(shape=(1, 128))).save(saved)
    assert_right(layer, quantized, BIAS)


def test_the_safetensors_package_opens_it(library, saved):
    with safe_open(saved, "numpy") as file:
        assert np.array_equal(file.get_tensor("layer/bias")[:250], BIAS)
        assert file.get_tensor("layer/packed").tobytes().startswith(library.load(saved).packed.data.tobytes())
        assert json.loads(file.metadata()["tmac"])["format_version"] == 1


def test_a_file_of_any_other_length_is_refused(library, saved):
    data = saved.read_bytes()
    for length in (*range(12), *range(12, len(data), 499), len(data) - 1, len(data) + 1):
        saved.write_bytes((data + b"\0")[:length])
        with pytest.raises(tmac.TmacError, match=saved.name):
            library.load(saved)


def test_no_changed_byte_changes_an_answer(library, saved):
    data, x, refused = saved.read_bytes(), np.linspace(-1, 1, 300), 0
    expected = library.load(saved)(x)
    places = [*range(data.index(b"   ")), *range(0, len(data), 101)]
    for place in places:
        saved.write_bytes(data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :])
        try:
            assert np.array_equal(library.load(saved)(x), expected), place
        except tmac.TmacError:
            refused += 1
    assert refused > 0.8 * len(places)


def test_a_later_version_and_other_files_are_refused(library, saved):
    saved.write_bytes(saved.read_bytes().replace(b'format_version\\": 1', b'format_version\\": 9'))
    with pytest.raises(tmac.TmacError, match=r"version 9.*upgrade"):
        library.load(saved)
    save_file({"weight": BIAS}, saved)
    for path in (saved, saved.parent, saved.parent / "missing"):
        with pytest.raises(tmac.TmacError, match="packed weights"):
            library.load(path)


class PiecesReversed(Avx2Lookup):
    def layout(self, format):
        layout = super().layout(format)
        return replace(layout, pieces=layout.pieces[::-1])


@pytest.mark.usefixtures("unverified")  # only the other bundle's packer is used
def test_weights_in_another_layout_are_repacked(library, quantized, tmp_path):
    other = Library(tmac.export(WORKLOAD, tmp_path, schedule=PiecesReversed())).pack(quantized, BIAS)
    other.save(tmp_path / "layer")
    layer = library.load(tmp_path / "layer")
    assert not np.array_equal(layer.packed.data[64:], other.packed.data[64:])
    assert_right(layer, quantized, BIAS)


def test_any_name_is_kept(library, quantized, tmp_path):
    names = ["", "a", "a/packed", "a/bias", "__metadata__", '"*/', "../../up", "模型\n\0😀", '\\"' * 3000]
    packed, path = library.packed(quantized, BIAS), tmp_path / "model"
    with store.writing(path, names, [packed.layout]) as writer:
        for number, name in enumerate(names):
            writer.add(name, replace(packed, bias=BIAS + number))
    assert list(library.load_model(path)) == names
    for number, name in enumerate(names):
        assert_right(library.load(path, name), quantized, BIAS + number)
    with safe_open(path, "numpy") as file:
        assert len(file.keys()) == 3 * len(names)
    for name, problem in ((None, "name one"), ("b", "none is named 'b'")):
        with pytest.raises(tmac.TmacError, match=problem):
            library.load(path, name)


@pytest.mark.parametrize(("count", "written"), [(300, 300), (500, 500), (5000, 0)])
def test_an_index_is_written_only_if_it_can_be_read(library, tmp_path, monkeypatch, count, written):
    """At a thousandth of the limit. The first fits, though its estimate doesn't. The last is refused at once."""
    monkeypatch.setattr(store, "LONGEST_INDEX", 100_000)
    packed, added = library.packed(weights(shape=(1, 128))), []
    names = [f"blk.0.ffn_up_exps.weight.{number}" for number in range(count)]
    refusal = pytest.raises(tmac.TmacError, match=f"{count:,} layers") if count > 300 else nullcontext()
    with refusal, store.writing(tmp_path / "model", names, [packed.layout]) as writer:
        for name in names:
            writer.add(name, packed)
            added.append(name)
    assert len(added) == written
    assert [list(library.load_model(path)) for path in tmp_path.iterdir()] == [names] * (count == 300)


def test_a_save_removes_the_drafts_of_killed_saves_and_no_others(library, saved):
    killed = """
        import os, sys
        from tmac_codegen.runtime.files import replacing
        with replacing(sys.argv[1]) as file:
            file.write(bytes(100_000))
            os._exit(0)
    """
    python(killed, saved)
    assert len(contents(saved.parent)) == 2
    with replacing(saved.with_name("other")) as file:
        file.write(bytes(100_000))
        library.load(saved).save(saved)
    assert contents(saved.parent).keys() == {saved.name, "other"}


@pytest.mark.parametrize("failure", [KeyboardInterrupt(), OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))])
def test_a_failed_save_leaves_the_earlier_file(saved, failure):
    before = contents(saved.parent)
    with pytest.raises(type(failure)), store.writing(saved, [], []):
        raise failure
    assert contents(saved.parent) == before
