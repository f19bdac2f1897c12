"""Generates and tunes table-lookup CPU kernels for 1- to 4-bit LLM weights."""

from .runtime import Format, QuantizedWeights, TmacError, quantize

__all__ = ["Format", "QuantizedWeights", "TmacError", "quantize"]
