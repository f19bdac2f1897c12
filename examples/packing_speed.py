"""The CPU time of packing GGUF blocks in C, and of reading them back, in seconds for each GB of blocks.

    python examples/packing_speed.py [TARGET [MEMORY [TYPE...]]]

The packer is the same code on every target, so any target's layouts can be timed on this CPU.
"""

import ctypes
import sys
import time
from ctypes import c_int, c_int64, c_size_t, c_void_p

import numpy as np

from tmac_codegen.library.linking import link
from tmac_codegen.models.ggml_types import TYPES
from tmac_codegen.planning.contents import Entry
from tmac_codegen.planning.registry import Wanted, lineup
from tmac_codegen.runtime import Library
from tmac_codegen.runtime.abi import aligned_bytes, load_library
from tmac_codegen.runtime.manifest import shared_name
from tmac_codegen.targets import find_target

INPUTS, MATRIX_BYTES, MATRICES = 4096, 4 << 20, 32  # together more than a cache holds, so each comes from memory


def seconds_a_gigabyte(call, calls):
    """The least of many short calls, since a busy neighbour on the same core inflates CPU time too."""
    times = []
    for arguments in calls:
        start = time.process_time()
        assert not call(*arguments)
        times.append(time.process_time() - start)
    return min(times) * 1e9 / MATRIX_BYTES


def main(target="host", memory=None, *names):
    types, wanted = {name: TYPES[name] for name in names or TYPES}, Wanted(memory=memory and float(memory))
    layouts = {name: lineup(find_target(target), kind.format, wanted).layout for name, kind in types.items()}
    entries = [Entry(find_target("host"), layout, []) for layout in dict.fromkeys(layouts.values())]
    files = link(entries, "tmac", static=False)
    library = Library.in_memory(files)
    unpack = load_library(files[shared_name(library.manifest)]).tmac_unpack_gguf
    unpack.argtypes = c_void_p, c_int, c_void_p, c_size_t, c_int64, c_int64, c_void_p, c_size_t
    blocks = np.random.default_rng(0).integers(0, 0x40, (MATRICES, MATRIX_BYTES), np.uint8)  # every scale is finite
    packed = aligned_bytes(2 * blocks.size).reshape(MATRICES, -1)
    packed[:] = 0  # so that the system's time in supplying pages is left out
    raws, ours = ([(matrix.ctypes.data, matrix.size) for matrix in array] for array in (blocks, packed))

    print("| Type | Layout | Packing | Reading back |\n|---|---|---|---|")
    for name, kind in types.items():
        shape = MATRIX_BYTES // (INPUTS // kind.inputs * kind.bytes), INPUTS
        layer = ctypes.byref(library.find(kind.format, shape, shape, 1))
        packings = [(layer, kind.id, *raws[i], *ours[i], None) for i in range(MATRICES)]
        there = seconds_a_gigabyte(library.code.pack_gguf, packings * 3)
        back = seconds_a_gigabyte(unpack, [(layer, kind.id, *ours[i], 0, shape[0], *raws[i]) for i in range(8)])
        print(f"| {name} | `{layouts[name].name}` | {there:.2f} | {back:.2f} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
