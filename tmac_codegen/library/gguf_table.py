"""Writes the table of GGUF's block types that `c/gguf.h` declares."""

from ..models.ggml_types import TYPES, WIDENED, BlockType, Part, Scattered, Trits
from .initialisers import braces, struct


def gguf_table(prefix: str) -> bytes:
    lines = ['#include "gguf.h"']
    for name, kind in TYPES.items():
        lines += [
            f"static const {prefix}_gguf_part {name}[] = {braces(*map(_part, kind.parts))};",
            f'_Static_assert(LANES <= {kind.bytes} && {kind.bytes} <= MAX_BLOCK_BYTES, "the size of {name}");',
        ]
    rows = [_type(name, kind) for name, kind in (*TYPES.items(), *WIDENED)]
    lines += [
        f"const {prefix}_gguf_type {prefix}_gguf_types[] = {braces(*rows)};",
        f"const int {prefix}_gguf_type_count = {len(rows)};",
    ]
    return "\n".join([*lines, ""]).encode()


def _type(name: str, kind: BlockType) -> str:
    return struct(
        id=kind.id,
        format=f'"{kind.format}"',
        inputs=kind.inputs,
        bytes=kind.bytes,
        zero=kind.zero,
        scale_coding=f"SCALE_{kind.scale_coding.upper()}",
        codebook=braces(*kind.codebook or [0]),
        has_places=bool(kind.items("places")),
        even_flags=kind.even_flags,
        factor=kind.factor,
        part_count=len(kind.parts),
        parts=name,
    )


def _part(part: Part) -> str:
    if isinstance(part, Scattered):
        starts = f"(const uint16_t[]){braces(*part.starts)}"
        return struct(starts=starts, size=len(part.starts), first_item=f"AT_{part.field.upper()}", width=part.width)
    place = {"at": part.at, "size": part.size, "first_item": f"AT_{part.field.upper()} + {part.first_item}"}
    if isinstance(part, Trits):
        return struct(**place, is_trits=1, per_byte=part.digits)
    return struct(
        **place,
        run=part.run,
        per_byte=len(part.shifts),
        width=part.width,
        shift=part.shifts.start,
        first_bit=part.first_bit,
        flip=part.flip,
    )
