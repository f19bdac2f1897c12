"""The shapes of a GGUF model's attention, from its settings."""

from collections import Counter
from pathlib import Path
from typing import NamedTuple

from .gguf_header import open_gguf


class Heads(NamedTuple):
    heads: int
    key_heads: int
    key_size: int
    value_size: int


def heads_of(file: Path) -> Counter[Heads]:
    """With the number of layers that have each. There are none for another kind of file.

    Some models have another size in their sliding-window layers. Each grouping is then listed in both sizes.
    """
    with file.open("rb") as stream:
        settings = open_gguf(file).settings if stream.read(4) == b"GGUF" else {}
    (layers, *_), (width, *_) = settings.get("block_count", [0]), settings.get("embedding_length", [0])
    heads = settings.get("attention.head_count", [0])
    key_heads = settings.get("attention.head_count_kv", heads)
    found: Counter[Heads] = Counter()
    for layer in range(min(layers, 4096)):
        own, shared = heads[layer % len(heads)], key_heads[layer % len(key_heads)]
        if not (own and shared):  # a recurrent layer
            continue
        usual = [settings.get(f"attention.{part}_length", [width // own])[0] for part in ("key", "value")]
        sliding = [
            settings.get(f"attention.{part}_length_swa", [size])[0]
            for part, size in zip(("key", "value"), usual, strict=True)
        ]
        found.update({Heads(own, shared, *usual), Heads(own, shared, *sliding)})
    return found
