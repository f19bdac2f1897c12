"""Decoders: how stored bits become bytes for the dot and matrix schedules. There is a file for each kind of storage."""

from ..machines.machine import Machine
from ..runtime.formats import Format
from ..runtime.layout import Layout
from .codebook import Codebook
from .decoder import Decoder
from .grids import Grids
from .plain import Plain
from .planes import NarrowPlanes, Planes
from .ternary import Ternary

KINDS: tuple[type[Decoder], ...] = (Ternary, Grids, NarrowPlanes, Planes, Plain)  # the first that applies is taken


def decoder_for(layout: Layout) -> Decoder:
    return Codebook.around(next(kind for kind in KINDS if kind.reads(layout))(layout))


def layouts_for(format: Format, machine: Machine) -> list[Layout]:
    """Those in which a machine's dot product would store a format, the fastest first."""
    return next(layouts for kind in KINDS if (layouts := kind.layouts(format, machine)))
