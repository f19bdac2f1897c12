"""From GGUF blocks to packed weights and back, in C, for every block type in every layout that holds it."""

import ctypes
import functools
import mmap
from ctypes import c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from kernel_cases import random_weights, serves
from models.model_files import random_blocks

from tmac_codegen import TmacError
from tmac_codegen.layouts.codes16 import codes16
from tmac_codegen.layouts.grids16 import grids16, whole_grids16, wide_grids16
from tmac_codegen.library.linking import link
from tmac_codegen.models.ggml_blocks import decode, join, split
from tmac_codegen.models.ggml_types import TYPES, WIDENED
from tmac_codegen.planning import registry
from tmac_codegen.planning.contents import Entry
from tmac_codegen.runtime import Library
from tmac_codegen.runtime.abi import ALIGNMENT, load_library
from tmac_codegen.runtime.manifest import shared_name
from tmac_codegen.targets import find_target

BASE_THREE = registry.find_schedule(str(Path(__file__).parent / "base_three.py"))
FIVES = registry.find_schedule(str(Path(__file__).parent.parent / "examples/schedules/table_sizes.py:neon_5"))
LAYOUTS = {
    (layout.name, name): layout
    for schedule in (*registry.installed(), BASE_THREE, FIVES)
    for name, kind in TYPES.items()
    if serves(schedule, kind.format) and (layout := schedule.layout(kind.format))
}
LAYOUTS |= {
    (layout.name, name): layout
    for name, kind in TYPES.items()
    if kind.format.grid and kind.inputs == 256
    for layout in (grids16(kind.format), whole_grids16(kind.format), wide_grids16(kind.format))
}


@functools.cache
def packers(layout_name):
    """A library with no kernels, and its tmac_unpack_gguf. The packer is the same C on every target."""
    layouts = dict.fromkeys(layout for (name, _), layout in LAYOUTS.items() if name == layout_name)
    files = link([Entry(find_target("host"), layout, []) for layout in layouts], "tmac", static=False)
    library = Library.in_memory(files)
    unpack = load_library(files[shared_name(library.manifest)]).tmac_unpack_gguf
    unpack.argtypes = c_void_p, c_int, c_void_p, c_size_t, c_int64, c_int64, c_void_p, c_size_t
    return library, unpack


def guarded(size, alignment=1):
    """Dirty bytes that end at a page which can't be touched."""
    used = -(-size // alignment) * alignment
    room = -(-used // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, room + mmap.PAGESIZE), np.uint8)
    memory[:] = 0xA5
    assert not ctypes.CDLL(None).mprotect(c_void_p(memory.ctypes.data + room), c_size_t(mmap.PAGESIZE), 0)
    return memory[room - used :][:size]


class Matrix:
    def __init__(self, layout_name, type_name, outputs, blocks_in_a_row):
        self.library, self._unpack = packers(layout_name)
        self.name, self.kind = type_name, TYPES[type_name]
        self.shape = outputs, blocks_in_a_row * self.kind.inputs
        self.row_bytes = blocks_in_a_row * self.kind.bytes
        self.layer = ctypes.byref(self.library.find(self.kind.format, self.shape, self.shape, 2))

    def random_blocks(self):
        return random_blocks(self.name, *self.shape)

    def pack(self, blocks, type_id=None, pool=None):
        code, source = self.library.code, guarded(blocks.size)
        source[:] = blocks.ravel()
        packed = guarded(code.packed_size(self.layer), ALIGNMENT)
        buffers = source.ctypes.data, source.size, packed.ctypes.data, packed.size
        code.check(code.pack_gguf(self.layer, type_id or self.kind.id, *buffers, pool), self.name)
        return packed

    def unpack(self, packed, first=0, count=None, type_id=None, short=0):
        count = self.shape[0] if count is None else count
        blocks = guarded(max(count, 0) * self.row_bytes - short)
        arguments = packed.ctypes.data, packed.size, first, count, blocks.ctypes.data, blocks.size
        self.library.code.check(self._unpack(self.layer, type_id or self.kind.id, *arguments), self.name)
        return blocks.reshape(count, self.row_bytes)


@pytest.mark.parametrize(("layout_name", "type_name"), LAYOUTS)
@settings(max_examples=4)
@given(outputs=st.integers(1, 70), width=st.integers(1, 20), ends=st.tuples(st.floats(0, 1), st.floats(0, 1)))
@example(outputs=45, width=17, ends=(0.3, 0.9))  # whole vectors of records, one across two blocks, and a short one
def test_blocks_pack_as_their_weights_do_and_any_rows_come_back(layout_name, type_name, outputs, width, ends):
    matrix = Matrix(layout_name, type_name, outputs, width)
    blocks, kind = matrix.random_blocks(), matrix.kind
    arrays = split(kind, blocks.reshape(-1, kind.bytes))
    if LAYOUTS[layout_name, type_name].symbols:
        arrays["codes"] %= 3
    if LAYOUTS[layout_name, type_name].symbols or type_name in (
        "TQ1_0",
        "PTQ1_0",
        "NVFP4",
    ):  # as a quantiser would write them
        blocks = join(kind, arrays).reshape(blocks.shape)
    packed = matrix.pack(blocks)
    np.testing.assert_array_equal(packed, matrix.library.packed(decode(type_name, blocks)).data)
    np.testing.assert_array_equal(matrix.unpack(packed), blocks)
    start, stop = sorted(round(end * outputs) for end in ends)
    np.testing.assert_array_equal(matrix.unpack(packed, start, stop - start), blocks[start:stop])


@pytest.mark.parametrize(("type_name", "greatest"), [("Q4_0", 0x7BFF), ("Q1_0", 0x77FF), ("MXFP4", 0xFF)])
def test_every_scale_comes_back_with_its_bits(type_name, greatest):
    scales = np.arange(greatest + 1, dtype="<u2")
    if type_name != "MXFP4":
        scales = np.concatenate([scales, scales | 0x8000])
    matrix = Matrix("codes16", type_name, len(scales), 1)
    blocks = np.zeros((len(scales), matrix.row_bytes), np.uint8)
    blocks[:, :2] = scales.view(np.uint8).reshape(-1, 2)
    packed = matrix.pack(blocks)
    np.testing.assert_array_equal(packed, matrix.library.packed(decode(type_name, blocks)).data)
    np.testing.assert_array_equal(matrix.unpack(packed), blocks)


@pytest.mark.parametrize(("layout_name", "name"), [("planes16", "TQ1_0"), ("grids16", "TQ1_0"), ("codes16", "NVFP4")])
def test_bytes_that_no_quantiser_writes_come_back_as_the_same_weights(layout_name, name):
    matrix = Matrix(layout_name, name, 200, 2)
    blocks = matrix.random_blocks()
    again = matrix.unpack(matrix.pack(blocks))
    np.testing.assert_array_equal(decode(name, again).dequantize(), decode(name, blocks).dequantize())


def test_a_wider_format_stands_in_for_a_type_that_the_bundle_lacks():
    layouts = [codes16(kind.format) for kind in (*(kind for _, kind in WIDENED), TYPES["MXFP4"])]
    library = Library.in_memory(link([Entry(find_target("host"), each, []) for each in layouts], "tmac", static=False))
    for name, kind in WIDENED:
        blocks = random_blocks(name, 40, 512)
        expected = library.packed(decode(name, blocks), format=kind.format)
        np.testing.assert_array_equal(expected.unpack().dequantize(), decode(name, blocks).dequantize())
        layer, packed = library.find(kind.format, (40, 512), (40, 512), 1), guarded(expected.data.size, ALIGNMENT)
        buffers = blocks.ctypes.data, blocks.size, packed.ctypes.data, packed.size
        assert not library.code.pack_gguf(ctypes.byref(layer), kind.id, *buffers, None)
        np.testing.assert_array_equal(packed, expected.data)
    assert library.packed(decode("TQ1_0", random_blocks("TQ1_0", 4, 256))).layout == layouts[0]
    for name, layout in (("TQ1_0", layouts[0]), ("MXFP4", layouts[-1])):
        by_name, own = (library.find(each, (40, 512), (40, 512), 1) for each in (name, layout.format))
        assert by_name.internal[0] == own.internal[0]


def test_a_pool_packs_the_same_bytes():
    matrix, pool = Matrix("planes32", "Q3_K", 700, 9), c_void_p()
    assert not matrix.library.code.pool_create(2, ctypes.byref(pool))
    blocks = matrix.random_blocks()
    np.testing.assert_array_equal(matrix.pack(blocks, pool=pool), matrix.pack(blocks))


@pytest.mark.parametrize(
    ("layout_name", "type_name", "at", "value"),
    [
        ("codes16", "Q4_0", 1, 0x7C),  # a scale that is infinite, or not a number
        ("grouped-codes16", "Q4_K", 3, 0xFF),  # such an offset
        ("planes16", "Q1_0", 1, 0x78),  # a scale that overflows when it is doubled
        (BASE_THREE.name, "TQ2_0", 5, 0x30),  # a code of 3
    ],
)
def test_a_block_that_the_layout_cannot_hold_is_refused(layout_name, type_name, at, value):
    matrix = Matrix(layout_name, type_name, 40, 9)
    blocks = np.zeros((40, 9, matrix.kind.bytes), np.uint8)
    blocks[39, 8, at] = value
    with pytest.raises(TmacError, match="can't hold"):
        matrix.pack(blocks)


@pytest.mark.parametrize(
    ("type_name", "fixed"),
    [
        ("Q4_0", {"zeros": 7}),
        ("IQ4_NL", {}),  # another codebook
        ("NVFP4", {"codebook": TYPES["NVFP4"].codebook}),  # other factors
        ("IQ2_XXS", {}),  # odd numbers of flags
        ("Q1_0", {"scales": 2.0**-24}),
        ("TQ1_0", {"zeros": 2}),
    ],
)
def test_weights_that_the_type_cannot_hold_are_not_unpacked(type_name, fixed):
    matrix = Matrix("grids16" if TYPES[type_name].format.grid else "codes16", type_name, 3, 2)
    with pytest.raises(TmacError, match="can't hold"):
        matrix.unpack(matrix.library.packed(random_weights(matrix.kind.format, *matrix.shape, **fixed)).data)


def test_bad_arguments_are_errors():
    matrix = Matrix("codes16", "Q4_0", 20, 3)
    blocks = matrix.random_blocks()
    packed = matrix.pack(blocks)
    for cause, call in [
        ("too short", lambda: matrix.pack(blocks.ravel()[1:])),
        ("too short", lambda: matrix.unpack(packed[:-1])),
        ("too short", lambda: matrix.unpack(packed, short=1)),
        ("no such format", lambda: matrix.pack(blocks, type_id=TYPES["Q4_1"].id)),
        ("no such format", lambda: matrix.unpack(packed, type_id=1)),
        ("out of bounds", lambda: matrix.unpack(packed, 1, 20)),
        ("out of bounds", lambda: matrix.unpack(packed, -1, 1)),
        ("out of bounds", lambda: matrix.unpack(packed, 0, -1)),
        ("another layout", lambda: Matrix("planes16", "Q4_0", 20, 3).unpack(packed)),
        ("another layout", lambda: Matrix("codes16", "Q4_0", 19, 3).unpack(packed)),
    ]:
        with pytest.raises(TmacError, match=cause):
            call()
