"""Loads a bundle and runs its kernels. It needs numpy alone, and every bundle carries a copy."""

from .errors import TmacError
from .formats import Format
from .grids import Grid
from .group import Group
from .layer import Layer
from .library import Library
from .weights import QuantizedWeights

__all__ = ["Format", "Grid", "Group", "Layer", "Library", "QuantizedWeights", "TmacError"]
