"""Brings binary-coded weights: each is a sum of three terms ±α, whose sizes needn't halve as those of plain codes do.

Lookup multiplies them as it does any planes. Uneven sizes suit a bell curve, so three bits lose less than evenly.
"""

import numpy as np

import tmac_codegen as tmac

GROUP = 32
grids = {
    "even steps": tmac.Grid.binary_coded((2, 4, 8), divisor=7),  # in standard deviations of a group
    "fitted sizes": tmac.Grid.binary_coded((6, 10, 13), divisor=14),
}


def rounded(dense: np.ndarray, grid: tmac.Grid) -> tmac.QuantizedWeights:
    """Each weight becomes the nearest value."""
    scales = np.sqrt(np.square(dense).reshape(len(dense), -1, GROUP).mean(2)).astype(np.float16)
    values = np.array(grid.values) / grid.divisor
    codes = np.abs((dense / scales.repeat(GROUP, 1))[..., None] - values).argmin(2)
    return tmac.QuantizedWeights(codes, scales, bits=3, group_size=GROUP, grid=grid)


def nmse(y: np.ndarray, exact: np.ndarray) -> float:
    return np.square(y - exact).sum() / np.square(exact).sum()


random = np.random.default_rng(0)
dense, x = random.normal(0, 0.02, (256, 1024)), random.standard_normal((4, 1024), np.float32)
for name, grid in grids.items():
    print(f"NMSE of the weights with {name}: {nmse(rounded(dense, grid).dequantize(), dense):.4f}")

weights = rounded(dense, grids["fitted sizes"])
layer = tmac.linear(weights)
print(f"NMSE of the kernel: {nmse(layer(x), x @ weights.dequantize().T):.1e}")
print(f"{weights.format} lies in {layer.packed.layout.name}, with the weights {layer.packed.layout.plane_weights}")
