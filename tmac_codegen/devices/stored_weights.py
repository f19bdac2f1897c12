"""Runs a bundle's packed weights, and compares the answers with those of the same weights unpacked."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ..runtime.abi import HEADER_BYTES, aligned_bytes
from ..runtime.packed import Packed
from ..workloads import Workload
from ..workloads.reference import SMALL_TOLERANCE, Verdict
from .remote_library import Loaded


def run_layers(library: Loaded, layers: Mapping[str, Packed]) -> dict[Workload, dict[str, Verdict]]:
    """The first layer of each shape runs whole. Of the others, only the first and last blocks of rows run, since
    sending a whole model to a phone, or repacking it for a fallback target, would take many minutes."""
    verdicts: dict[Workload, dict[str, Verdict]] = {}
    for name, packed in layers.items():  # which also verifies each layer's checksum
        workload = Workload(packed.layout.format, packed.outputs, packed.inputs)
        if workload.format in library.layouts:  # weights that an earlier export left may have no kernel
            alike = verdicts.setdefault(workload, {})
            alike[name] = _run(library, packed, whole=not alike)
    return verdicts


def _run(library: Loaded, packed: Packed, whole: bool) -> Verdict:
    rows, ends = _ends(packed)
    x = np.random.default_rng(0).standard_normal((1, packed.inputs), np.float32)
    y = library.layer(packed if whole else ends, tuned_as=(packed.outputs, packed.inputs))(x, 1)
    dense = ends.unpack().dequantize().astype(np.float64)
    bias = np.zeros(len(rows)) if ends.bias is None else ends.bias.astype(np.float64)
    # The outputs' expected size, with room for float32's rounding where the weights are all but zero.
    expected = np.sum(dense**2) + 1e-8 * np.sum(bias**2) + 1e-60
    error = float(np.sum(((y[:, rows] if whole else y) - x @ dense.T - bias) ** 2) / expected)
    return Verdict(error, error <= SMALL_TOLERANCE) if np.isfinite(y).all() else Verdict(math.inf, False)


def _ends(packed: Packed) -> tuple[list[int], Packed]:
    """The rows of the first block and the last, and a layer of them alone."""
    layout, body = packed.layout, packed.data[HEADER_BYTES:].reshape(-1, packed.layout.block_bytes(packed.inputs))
    blocks = sorted({0, len(body) - 1})
    rows = [row for b in blocks for row in range(b * layout.rows, min((b + 1) * layout.rows, packed.outputs))]
    data = aligned_bytes(HEADER_BYTES + body[blocks].size)
    data[:HEADER_BYTES], data[HEADER_BYTES:] = packed.header_for(len(rows)), body[blocks].ravel()
    bias = None if packed.bias is None else packed.bias[rows]
    return rows, replace(packed, outputs=len(rows), data=data, bias=bias)
