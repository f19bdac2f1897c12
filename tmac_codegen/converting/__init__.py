"""Writes a safetensors checkpoint as a GGUF model, in which every weight keeps its value."""

from .writing import Converted, convert

__all__ = ["Converted", "convert"]
