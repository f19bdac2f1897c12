"""Reads model files into QuantizedWeights, exactly and one tensor at a time."""

from .model import LayerInfo, Model, Uncovered
from .reading import read_model

__all__ = ["LayerInfo", "Model", "Uncovered", "read_model"]
