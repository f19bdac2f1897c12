"""GGUF blocks whose true format is narrower than their type's."""

import numpy as np

import tmac_codegen as tmac
from tmac_codegen.converting.blocks import encode

# The type, the format that fills it, the inputs, and the format that is then found.
CASES = [
    ("Q4_0", "w2g128z", 1152, "w2g128z"),
    ("Q4_0", "w2g128", 2240, "w2g128"),  # a short last group
    ("Q4_0", "w2g128", 320, "w2g64"),  # which is too much padding here
    ("Q4_0", "w3g32z", 96, "w3g32z"),
    ("Q4_0", "w4g64", 192, "w4g64"),
    ("Q5_0", "w4g128z", 256, "w4g128z"),
    ("Q8_0", "w6grow", 768, "w6g256"),
    ("Q4_1", "w3g64o", 640, "w3g64o"),
    ("Q5_1", "w4g32o", 64, "w4g32o"),
    ("Q8_0", "ternary", 512, "w2g256-f32"),
]
OUTPUTS = 37


def wide_blocks(type_name, name, inputs, outputs=OUTPUTS):
    random = np.random.default_rng(inputs)
    if name == "ternary":  # as llama-quantize writes them
        codes = random.integers(3, size=(outputs, inputs)) * 127
        return encode(
            tmac.QuantizedWeights(codes, np.full((outputs, 1), np.float16(0.0007)), 8, -1, 127), type_name, 1
        )[0]
    format = tmac.Format.parse(name)
    levels, per_group = 1 << format.bits, (outputs, format.groups(inputs))
    scales, offsets = random.normal(0, 0.02, (2, *per_group)).astype(np.float16)
    zeros = random.integers(levels, size=per_group) if format.zeros == "integer" else levels // 2 * (not format.offsets)
    codes = random.integers(levels, size=(outputs, inputs))
    weights = tmac.QuantizedWeights(
        codes, scales, format.bits, format.group or -1, zeros, offsets if format.offsets else None
    )
    return encode(weights, type_name, 1)[0]
