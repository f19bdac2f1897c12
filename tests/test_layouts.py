import ctypes

import numpy as np
import pytest
from kernel_cases import CASES, gaussian, library_of, random_weights

from tmac_codegen.exporting.model_weights import packer
from tmac_codegen.runtime import reals

BY_LAYOUT = list({case.layout: case for case in CASES[::-1]}.values())


@pytest.mark.parametrize("case", BY_LAYOUT, ids=str)
def test_unpacking_gives_back_what_was_packed(case):
    weights = random_weights(case.format, 45, 777)
    packed = packer(case.target, [case.layout]).packed(weights)
    np.testing.assert_array_equal(packed.unpack().dequantize(), weights.dequantize())


@pytest.mark.parametrize(
    "case", [case for case in BY_LAYOUT if case.format.group % 16 == 0 and not case.format.grid], ids=str
)
def test_packed_weights_are_at_most_three_percent_larger(case):
    assert case.layout.block_bytes(4096) <= 1.03 * case.format.nbytes(case.layout.rows, 4096)


@pytest.mark.parametrize("case", list({case.format.real: case for case in BY_LAYOUT}.values()), ids=str)
def test_c_rounds_a_scale_as_numpy_does(case):
    library = packer(case.target, [case.layout])
    layer = ctypes.byref(library.find(case.format, (1, 1), (1, 1), 1))
    values = gaussian(2000) * np.exp2(np.arange(2000, dtype=np.float32) % 42 - 29)
    np.testing.assert_array_equal(
        [library.code.round_scale(layer, v) for v in values], reals.rounded(values, case.format.real)
    )


@pytest.mark.parametrize("case", [case for case in CASES if case.format.real_bits == 8], ids=str)
def test_kernels_decode_every_scale_of_one_byte(case):
    scales = reals.from_bits(np.arange(128 if case.format.factors else 256), case.format.real)[:, None]
    weights = random_weights(case.format, len(scales), case.format.group, codes=1, codebook=1)
    weights.scales, x = scales, np.eye(1, case.format.group, dtype=np.float32)
    x *= np.float32(2.0**-20 if case.format.factors else 1)
    weights.codes[scales[:, 0] > 2.0**110], weights.codebook[0] = (
        0,
        0,
    )  # their sums would overflow before rounding's unit
    np.testing.assert_allclose(library_of(case).pack(weights)(x), x @ weights.dequantize().T, rtol=1e-5)
