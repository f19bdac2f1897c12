"""Files of packed weights, opened by a bundle's C library."""

import ctypes
import functools
import itertools
import json
import sys
from ctypes import byref, c_int64, c_size_t, c_void_p
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from kernel_cases import BINARY_CODED, FORMATS, random_weights, serves
from safetensors.numpy import load_file, save_file
from tools import attempt, require, run

import tmac_codegen as tmac
from tmac_codegen.devices import checking
from tmac_codegen.library.catalogue import Catalogue
from tmac_codegen.library.linking import link
from tmac_codegen.library.sources import c_sources
from tmac_codegen.planning import registry
from tmac_codegen.planning.contents import Entry
from tmac_codegen.runtime import Library, abi, cpu, manifest, store
from tmac_codegen.targets import plainest_target

TESTS = Path(__file__).parent
EXAMPLES, VERSION_2 = TESTS.parent / "examples", TESTS / "stored/grids/version2.safetensors"
ARGUMENT, SIZE, ALIGNMENT, LAYOUT, VALUE, DAMAGED, VERSION, NO_LAYER = 1, 4, 5, 6, 7, 10, 11, 12
NAMES = ["up", "up/bias", 'a "name" \\ */ ../é\n\t\x7f中🙂', "x" * 300]


class RefusedError(Exception):
    pass


@functools.cache
def layouts():
    """Every layout that a schedule gives each format, with one that has `symbols` and one for tables of 6."""
    brought = TESTS / "base_three.py", EXAMPLES / "schedules/table_sizes.py:avx512_6"
    schedules = [*registry.installed(), *map(registry.find_schedule, brought)]
    own = store.Stored(VERSION_2)["own"].layout.format, *BINARY_CODED
    formats = dict.fromkeys([*map(tmac.Format.parse, FORMATS), *own])
    found = {
        format: list(dict.fromkeys(layout for s in schedules if serves(s, format) for layout in s.layouts(format)))
        for format in formats
    }
    return {format: own for format, own in found.items() if own}


def entries(rank):
    """They have no kernels, which would take minutes to build."""
    return [Entry(plainest_target(cpu.ARCH), own[rank % len(own)], []) for own in layouts().values()]


class Bundle:
    def __init__(self, entries):
        files = link(entries, "tmac")
        self.library = Library.in_memory(files)
        self.c = abi.load_library(files[manifest.shared_name(self.library.manifest)])
        self.c.tmac_load_size.restype = self.c.tmac_stored_name.restype = c_size_t

    def call(self, name, *arguments):
        def to_c(value):
            if isinstance(value, np.ndarray):
                return c_void_p(value.ctypes.data)
            return c_int64(value) if isinstance(value, int) else byref(value) if hasattr(value, "_fields_") else value

        return getattr(self.c, f"tmac_{name}")(*map(to_c, arguments))

    def must(self, name, *arguments):
        if error := self.call(name, *arguments):
            raise RefusedError(error)

    def open(self, data, misaligned=0):
        file = abi.CFile()
        file.data = abi.aligned_bytes(len(data) + misaligned)[misaligned:]
        file.data[:] = np.frombuffer(data, np.uint8)
        self.must("file_open", file.data, len(data), file)
        return file

    def listed(self, file):
        found, previous = {}, None
        for _ in range(file.layers):
            stored, name = abi.CStored(), ctypes.create_string_buffer(400)
            self.must("file_next", file, previous, stored)
            length = self.call("stored_name", stored, name, len(name))
            found[name.raw[:length].decode(errors="replace")] = previous = stored
        return found

    def find(self, stored, threads=1):
        layer = abi.CLayer()
        self.must("find", stored.format, stored.outputs, stored.inputs, threads, layer)
        return layer

    def load(self, stored, threads=1, pool=None):
        layer = self.find(stored, threads)
        size = self.call("load_size", layer, stored)
        room = abi.aligned_bytes(size + 64)
        room[:] = 0xA5
        self.must("load", layer, stored, room, size, pool)
        assert (room[size:] == 0xA5).all()
        layer.room = room[:size]
        return layer

    def rows(self, layer, rows=None):
        rows = np.arange(layer.outputs) if rows is None else np.array(rows, np.int64)
        values = np.empty((len(rows), layer.inputs), np.float32)
        self.must("read_rows", layer, rows, len(rows), values)
        return values

    def everything(self, data):
        file = self.open(data)
        return {name: self.rows(self.load(stored)).tobytes() for name, stored in self.listed(file).items()}


@functools.cache
def bundle(rank):
    return Bundle(entries(rank))


def refusal(action, *arguments):
    with pytest.raises(RefusedError) as caught:
        action(*arguments)
    return caught.value.args[0]


def small_file(format="w2g128z", names=NAMES, rank=0):
    order, bias = np.random.default_rng(0).permutation(130), np.arange(3.0)
    weights = [
        random_weights(tmac.Format.parse(format), 3, 130, seed, **({"order": order} if seed % 2 else {}))
        for seed in range(len(names))
    ]
    packed = [bundle(rank).library.packed(each, bias if place < 2 else None) for place, each in enumerate(weights)]
    return store.encode(dict(zip(names, packed, strict=True))), weights


def test_every_layout_is_read_and_becomes_every_other():
    ranks, pool, pairs = range(max(map(len, layouts().values()))), c_void_p(), set()
    bundle(0).must("pool_create", 3, byref(pool))
    for format, own in layouts().items():
        weights = random_weights(format, 70, 1100)
        if any(layout.top_code < weights.codes.max() for layout in own) and not format.grid:
            weights.codes[:] = weights.codes.clip(0, min(layout.top_code for layout in own))
        packed = [bundle(rank).library.packed(weights, format=format) for rank in ranks[: len(own)]]
        for source, target in itertools.product(range(len(own)), repeat=2):
            c = bundle(target)
            file = c.open(store.encode({"layer": packed[source]}))
            layer = c.load(c.listed(file)["layer"], 3, pool if source % 2 else None)
            if source == target:
                assert layer.room.size == 0
                np.testing.assert_array_equal(c.rows(layer), weights.dequantize(), f"{format} in {own[source].name}")
            else:
                assert np.array_equal(layer.room[: packed[target].data.size], packed[target].data), (format, own)
                pairs.add((own[source].name, own[target].name))
    bundle(0).call("pool_destroy", pool)
    assert pairs >= {("grids16", "wide-grids16"), ("wide-grids16", "grids16"), ("planes32", "codes16")}
    assert pairs >= {("whole-grids16", "ternary32"), ("ternary16", "grids16"), ("planes32", "grids16")}
    assert any("three" in source for source, _ in pairs)


@pytest.mark.parametrize(("rank", "misaligned"), [(0, 0), (0, 4), (1, 0), (1, 4)])
def test_layers_are_listed_and_found_by_name(rank, misaligned):
    c, (data, weights) = bundle(rank), small_file()
    file, stored = c.open(data, misaligned), abi.CStored()
    listed = c.listed(file)
    assert list(listed) == NAMES
    assert c.call("file_next", file, listed[NAMES[-1]], stored) == NO_LAYER
    for name, expected in zip(NAMES, weights, strict=True):
        c.must("file_find", file, name.encode(), stored)
        assert (stored.format, stored.outputs, stored.inputs) == (b"w2g128z", 3, 130)
        layer = c.load(stored)
        assert bool(layer.room.size) == bool(rank or misaligned)
        np.testing.assert_array_equal(c.rows(layer, [2, 0, 2]), expected.dequantize()[[2, 0, 2]])
    short = ctypes.create_string_buffer(b"......")
    assert (c.call("stored_name", stored, short, 4), short.raw) == (300, b"xxx\0..\0")
    assert [c.call("file_find", file, name, stored) for name in (b"", b"u", b"up/", b"up/packed")] == [NO_LAYER] * 4
    assert c.listed(c.open(store.encode({}))) == {}


def test_a_callers_mistakes_are_errors():
    c, (data, _) = bundle(1), small_file()
    assert refusal(c.open, data, 1) == ALIGNMENT
    assert c.call("file_open", None, 0, closed := abi.CFile()) == ARGUMENT
    assert c.call("file_next", closed, None, abi.CStored()) == ARGUMENT
    file = c.open(data)
    stored = c.listed(file)["up"]
    layer = c.find(stored)
    room = abi.aligned_bytes(size := c.call("load_size", layer, stored))
    assert [c.call("load", layer, stored, *each, None) for each in ((None, 0), (room, size - 1), (room[4:], size))] == [
        ARGUMENT,
        SIZE,
        ALIGNMENT,
    ]
    assert refusal(c.rows, layer) == ARGUMENT  # it is not bound
    assert [refusal(c.rows, c.load(stored), [row]) for row in (-1, 3)] == [ARGUMENT] * 2
    for format, outputs in ((b"w2g128z", 4), (b"w3g128z", 3)):
        c.must("find", format, outputs, 130, 1, other := abi.CLayer())
        assert c.call("load", other, stored, room, size, None) == LAYOUT
    assert c.call("file_find", file, b"none", stored) == NO_LAYER
    assert c.call("load", layer, stored, room, size, None) == ARGUMENT


@pytest.mark.parametrize("rank", [0, 1])
def test_a_changed_bit_is_an_error_or_changes_no_weight_or_name(rank):
    c, (data, _) = bundle(rank), small_file(names=NAMES[:2])
    whole, harmless = c.everything(data), bytearray()
    for place in range(len(data)):
        changed = bytearray(data)
        changed[place] ^= 1 << place % 7
        try:
            assert c.everything(changed) == whole
            harmless.append(data[place])
        except RefusedError:
            pass
    assert len(harmless.replace(b"\0", b"")) <= 64 + len("planes32")  # padding, the index's seal and the layout's name
    assert {refusal(c.open, data[:size]) for size in range(0, len(data), 7)} == {DAMAGED}
    assert refusal(c.open, data + bytes(64)) == DAMAGED
    assert refusal(c.open, data.replace(b'version\\": 1', b'version\\": %d' % (store.VERSION + 1))) == VERSION
    assert c.everything(data.replace(b'version\\": 1', b'version\\": %d' % store.VERSION)) == whole


@pytest.mark.parametrize("rank", [0, 1])
def test_the_files_of_earlier_versions_open(rank):
    folder, c = TESTS / "stored", bundle(rank)
    expected = load_file(folder / "version1/expected.safetensors")
    for name in ("w2g128z", "Q4_K"):
        found = c.everything((folder / f"version1/{name}.safetensors").read_bytes())
        np.testing.assert_array_equal(np.frombuffer(found["layer"], np.float32), expected[name].ravel())
    found = c.everything(VERSION_2.read_bytes())
    for name, packed in store.Stored(VERSION_2).items():
        np.testing.assert_array_equal(np.frombuffer(found[name], np.float32), packed.unpack().dequantize().ravel())


def fuzzer(folder, *compiler):
    """Without the checksums, which anyone can forge, and which would keep a fuzzer out of the code behind them."""
    formats = [tmac.Format.parse(name) for name in ("w2g128z", "w4growzo", "Q4_K", "IQ4_XS", "IQ2_XXS", "TQ2_0")]
    own = [entry for entry in entries(0) if entry.layout.format in formats]
    sources = c_sources(cpu.ARCH, "tmac") | {"all.c": Catalogue(own, "tmac").source}
    sources["features.c"] = b"unsigned tmac_cpu_features(unsigned wanted) { return wanted; }"  # no kernel runs
    for name, check, instead in (
        ("file.c", b"sha256_finish(&hash) != id", b"!id"),
        ("load.c", b"crc == at->crc", b"1"),
    ):
        assert sources[name].count(check) == 1
        sources[name] = sources[name].replace(check, instead)
    for name, source in sources.items():
        (folder / name).write_bytes(source)
    names = "file.c", "load.c", "rows.c", "pack.c", "layer.c", "features.c", "all.c", TESTS / "c/fuzz_files.c"
    run(*compiler, "-g", "-I.", "-fno-sanitize-recover=all", *names, "-o", "fuzz", cwd=folder)
    (seeds := folder / "seeds").mkdir()
    for format in formats:
        for rank, layout in enumerate(layouts()[format]):
            weights = random_weights(format, 2, 256, order=np.arange(256))
            weights.codes[:] = weights.codes.clip(0, 255 if format.grid else layout.top_code)
            packed = bundle(rank).library.packed(weights, np.ones(2), format)
            (seeds / f"{format}-{rank}").write_bytes(store.encode({"é": packed}))
    return folder / "fuzz", seeds


def test_forged_files_cause_no_bad_read_or_write(tmp_path):
    require("cc")
    program, seeds = fuzzer(tmp_path, "cc", "-fsanitize=address,undefined")
    opened, repacked = map(int, run(program, "150", *sorted(seeds.iterdir())).split())
    assert opened > 300
    assert repacked > 50


@pytest.mark.oracle
def test_libfuzzer_finds_nothing(tmp_path):
    program, seeds = fuzzer(tmp_path, "clang-22", "-O1", "-DLIBFUZZER", "-fsanitize=fuzzer,address,undefined")
    done = attempt(program, "-seed=1", "-runs=300000", "-timeout=20", seeds, cwd=tmp_path)
    assert done.returncode == 0, done.stderr[-4000:]


@pytest.fixture(scope="module")
def for_phones(tmp_path_factory):
    """Of a model with one block. At four bits, CPUs with the dot product and those without want different layouts."""
    require("qemu-aarch64")
    folder, random = tmp_path_factory.mktemp("phones"), np.random.default_rng(0)
    shapes = {"embed_tokens": (100, 256), "layers.0.mlp.down_proj": (256, 100)}
    shapes |= {f"layers.0.mlp.{part}_proj": (100, 256) for part in ("gate", "up")}
    tensors = {f"model.{name}.weight": random.normal(0, 0.1, shape).astype("f4") for name, shape in shapes.items()}
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"architectures": ["LlamaForCausalLM"]}))
    return tmac.export(f"w4g32:{folder}", folder / "out", "snapdragon-8-gen-3,neon-dotprod", weights=True).path


def test_the_example_runs_on_the_bundles_oldest_cpu(for_phones, tmp_path):
    sources = EXAMPLES / "feed_forward.c", for_phones / "libtmac.a"
    flags = "-static", "-Wall", "-Werror", f"-I{for_phones}"
    run("aarch64-linux-gnu-gcc", *flags, *sources, "-lm", "-o", tmp_path / "block")
    for model, said in (("cortex-a53", "neon kernels, repacked"), ("max,sve=off", "8-gen-3 kernels, in place")):
        program = "qemu-aarch64", "-cpu", model, tmp_path / "block"
        done = attempt(sys.executable, EXAMPLES / "feed_forward.py", for_phones, *program)
        assert (done.returncode, done.stderr.count(said)) == (0, 4), done
    assert "model.embed_tokens.weight w4g32:100x256\n" in run(*program, for_phones / "weights.safetensors")


def test_a_device_is_checked_with_the_bundles_own_repacking(for_phones, monkeypatch):
    results = [result for result in checking.check(for_phones, "qemu:cortex-a53") if result.weights]
    assert [result.passed for result in results] == [True, True]
    encode = store.encode  # what reaches the device's C library is what counts

    def with_other_weights(layers):
        return encode({name: replace(p, data=np.r_[p.data[:64], p.data[64:] & 0x33]) for name, p in layers.items()})

    monkeypatch.setattr(store, "encode", with_other_weights)
    monkeypatch.setattr(checking, "_kernels", lambda library: [])
    assert [result.passed for result in checking.check(for_phones, "qemu:cortex-a53")] == [False, False]


def test_a_file_of_version_four_loads_in_any_layout():
    frozen = TESTS / "stored/planes"
    for rank in range(3):
        found = bundle(rank).everything((frozen / "version4.safetensors").read_bytes())
        for name, values in load_file(frozen / "expected.safetensors").items():
            np.testing.assert_array_equal(np.frombuffer(found[name], np.float32), values.ravel())


def test_fp4_that_was_stored_with_any_codebook_loads_where_only_small_ones_have_kernels():
    narrow = random_weights(tmac.Format.parse("MXFP4"), 3, 64)
    wide = random_weights(narrow.format.with_any_codebook, 3, 64)
    c = Bundle([each for each in entries(0) if each.layout.format != wide.format])
    files = [store.encode({"a": bundle(0).library.packed(each, format=wide.format)}) for each in (narrow, wide)]
    np.testing.assert_array_equal(np.frombuffer(c.everything(files[0])["a"], np.float32), narrow.dequantize().ravel())
    assert refusal(c.everything, files[1]) == VALUE
