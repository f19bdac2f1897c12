"""The types on which `tmac run` can spend free memory. c/spending.c chooses among their tensors."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..layouts.ternary import is_in_base_3
from ..planning.memory import growth
from ..planning.registry import Wanted, lineup
from ..runtime.formats import Format
from ..targets import Target

COMPACT, WIDE = 1.1, 2.0  # the limits on memory for the two kinds of library
_SHARE_IN_BASE_3 = 0.02  # of the usual saving, since such a layout decodes by lookup already


class Widening(NamedTuple):
    type: str
    size: float  # as a multiple of the file's
    wide_size: float
    gain: float  # for each byte that is added


def widenings(types: Sequence[str], target: Target) -> Iterator[Widening]:
    """Decoding in place takes about the same time for each entry that it looks up, and a wide layout saves that."""
    for name in types:
        compact, wide = (lineup(target, Format.parse(name), Wanted(memory=each)).layout for each in (COMPACT, WIDE))
        added = (wide.record_bytes / wide.rows - compact.record_bytes / compact.rows) / compact.inputs
        if compact.table and added > 0:
            saved = (_SHARE_IN_BASE_3 if is_in_base_3(compact) else 1) / compact.table.run
            yield Widening(name, growth(compact), growth(wide), saved / added)
