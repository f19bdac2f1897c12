"""GGUF blocks at their true size, in C: finding the format, packing in each layout that holds it, and reading back."""

import ctypes
import functools
from ctypes import c_char_p, c_int, c_int64, c_size_t, c_void_p

import numpy as np
import pytest
from kernel_cases import serves
from models.model_files import random_blocks
from models.wide_blocks import CASES, OUTPUTS, wide_blocks
from test_gguf_packing import guarded

from tmac_codegen import Format
from tmac_codegen.library.linking import link
from tmac_codegen.models.ggml_blocks import decode
from tmac_codegen.models.ggml_types import TYPES
from tmac_codegen.models.true_formats import WIDE_TYPES, narrowed, true_format
from tmac_codegen.planning import registry
from tmac_codegen.planning.contents import Entry
from tmac_codegen.runtime import Library
from tmac_codegen.runtime.abi import ALIGNMENT, load_library
from tmac_codegen.runtime.manifest import shared_name
from tmac_codegen.targets import find_target

FORMAT_ERROR, SIZE_ERROR, VALUE_ERROR = 2, 4, 7
LAYOUTS = {
    (layout.name, found): layout
    for schedule in registry.installed()
    for *_, found in CASES
    if serves(schedule, Format.parse(found)) and (layout := schedule.layout(Format.parse(found)))
}


@functools.cache
def packers(layout_name):
    """A library with no kernels, and its C functions."""
    layouts = [layout for (name, _), layout in LAYOUTS.items() if name == layout_name]
    files = link([Entry(find_target("host"), layout, []) for layout in layouts], "tmac", static=False)
    library = Library.in_memory(files)
    c = load_library(files[shared_name(library.manifest)])
    c.tmac_true_format.argtypes = c_int, c_void_p, c_size_t, c_int64, c_int64, c_char_p
    c.tmac_pack_narrowed.argtypes = c_void_p, c_int, c_void_p, c_size_t, c_void_p, c_size_t, c_void_p
    c.tmac_unpack_narrowed.argtypes = c_void_p, c_int, c_void_p, c_size_t, c_int64, c_int64, c_void_p, c_size_t
    return library, c


def buffer(array):
    return array.ctypes.data, array.size


def guarded_copy(blocks):
    copy = guarded(blocks.size)
    copy[:] = blocks.ravel()
    return copy


def found_in_c(type_name, blocks, outputs=None):
    """With more `outputs` than it has, `blocks` claims to go on past a page that can't be read."""
    kind, name, outputs = TYPES[type_name], ctypes.create_string_buffer(32), outputs or len(blocks)
    source, inputs = guarded_copy(blocks), blocks.shape[1] // kind.bytes * kind.inputs
    arguments = source.ctypes.data, outputs * blocks.shape[1], outputs, inputs, name
    error = packers("codes16")[1].tmac_true_format(kind.id, *arguments)
    assert error in (0, FORMAT_ERROR)
    return None if error else Format.parse(name.value.decode())


@pytest.mark.parametrize(("type_name", "name", "inputs", "found"), CASES)
def test_c_and_python_find_the_same_format_whichever_byte_changes(type_name, name, inputs, found):
    blocks, random = wide_blocks(type_name, name, inputs), np.random.default_rng(0)
    assert found_in_c(type_name, blocks) == Format.parse(found)
    for place in (*random.integers(blocks.size, size=12), *range(-TYPES[type_name].bytes, 0, 3)):
        changed = blocks.copy()
        changed.flat[place] ^= 1 << random.integers(6)
        assert found_in_c(type_name, changed) == true_format(type_name, changed)


@pytest.mark.parametrize("type_name", [*WIDE_TYPES, "IQ4_NL", "Q4_K"])
def test_an_ordinary_tensor_is_given_up_within_its_first_row(type_name):
    assert found_in_c(type_name, random_blocks(type_name, 1, 512), outputs=4096) is None


@pytest.mark.parametrize(
    ("layout_name", "type_name", "name", "inputs", "found"),
    [(layout, *case) for case in CASES for layout, found in LAYOUTS if found == case[-1]],
)
def test_it_packs_as_python_does_and_reads_back(layout_name, type_name, name, inputs, found):
    (library, c), format, type_id = packers(layout_name), Format.parse(found), TYPES[type_name].id
    layer = ctypes.byref(library.find(format, (OUTPUTS, inputs), (OUTPUTS, inputs), 1))
    blocks = wide_blocks(type_name, name, inputs)
    source, packed = guarded_copy(blocks), guarded(library.code.packed_size(layer), ALIGNMENT)
    assert not c.tmac_pack_narrowed(layer, type_id, *buffer(source), *buffer(packed), None)
    np.testing.assert_array_equal(packed, library.packed(narrowed(decode(type_name, blocks), format)).data)
    back = guarded(blocks[3:].size)
    assert not c.tmac_unpack_narrowed(layer, type_id, *buffer(packed), 3, OUTPUTS - 3, *buffer(back))
    np.testing.assert_array_equal(back, blocks[3:].ravel())

    assert c.tmac_unpack_narrowed(layer, type_id, *buffer(packed), 0, OUTPUTS, *buffer(back)) == SIZE_ERROR
    source[-blocks.shape[1] :] = random_blocks(type_name, 1, inputs)[0]
    assert c.tmac_pack_narrowed(layer, type_id, *buffer(source), *buffer(packed), None) == VALUE_ERROR
