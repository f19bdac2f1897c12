"""The C library's CRC-32."""

import ctypes
import zlib

import numpy as np

from tmac_codegen.compiler import toolchain
from tmac_codegen.library.sources import c_source
from tmac_codegen.runtime import abi, cpu
from tmac_codegen.targets import plainest_target

CALLER = b"""#include "checksums.h"
uint32_t crc(uint32_t before, const void *data, size_t size) { return crc_add(before, data, size); }
"""


def test_it_equals_zlibs_at_every_boundary_of_its_loops():
    target, files = plainest_target(cpu.ARCH), {"crc.c": CALLER, "checksums.h": c_source("checksums.h", "tmac")}
    binary = toolchain.link_shared([toolchain.compile_c("crc.c", files, target)], target, "crc.so", exports=["crc"])
    signature = ctypes.CFUNCTYPE(ctypes.c_uint32, ctypes.c_uint32, ctypes.c_void_p, ctypes.c_size_t)
    crc = signature(("crc", abi.load_library(binary)))
    data = np.random.default_rng(0).integers(0, 256, 100_000, np.uint8)
    for words in (1, 300, 301, 445, 600, 300 + 2048, 600 + 2048, 300 + 2 * 2048, 12_345):
        for size in range(8 * words - 8, 8 * words + 9):
            for start, before in ((0, 0), (3, 0xDEADBEEF)):
                part = data[start : start + size]
                assert crc(before, part.ctypes.data, size) == zlib.crc32(part, before), (size, start)
