"""Rows of text, for a terminal, a page or the manual. The figures are as `--json` gives them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

Rows = list[list[str]]  # the first is the heading


def model_rows(columns: Mapping[str, Mapping[str, Any]]) -> Rows:
    peers = [name for name in columns if name != "tmac"]
    rows = [["", *columns, *(f"tmac / {name}" for name in peers)]]

    def add(title: str, figures: Iterable[float | None], digits: int = 1, ratio_digits: int = 2) -> None:
        own = dict(zip(columns, figures, strict=True))
        cells = ["" if figure is None else f"{figure:.{digits}f}" for figure in own.values()]
        pairs = ((own["tmac"], own[peer]) for peer in peers)
        ratios = [
            f"{ours / theirs:.{ratio_digits}f}x" if ours and theirs and ratio_digits else "" for ours, theirs in pairs
        ]
        if any(cells):
            rows.append([title, *cells, *ratios])

    def each(key: str) -> list[Any]:
        return [column[key] for column in columns.values()]

    decoding, prompt = "decoding_tokens_per_second", "prompt_tokens_per_second"
    add("Decoding, tokens a second", each(decoding))
    add("Prompt, tokens a second", each(prompt))
    for context in columns["tmac"]["contexts"]:
        add(f"Decoding after {context} tokens", (own[context][decoding] for own in each("contexts")))
        add(f"Prompt of {context} tokens", (own[context][prompt] for own in each("contexts")))
    add("Decoding, joules a token", each("joules_per_token"), 3)
    add("Load time, seconds", each("load_seconds"), 2)
    add("Peak memory, GB", (size / 1e9 for size in each("peak_bytes")), 2)
    add("Perplexity", each("perplexity"), 3, 3)
    add("KL divergence from stock", each("kl_divergence"), 6, 0)
    return rows


def layer_rows(results: Sequence[Mapping[str, Any]]) -> Rows:
    """A share is of the read limit for one token, and of the peak for a batch."""
    rows = [["Layer", "Batch", "Threads", "µs", "× llama.cpp", "% of read limit", "% of peak"]]
    for result in results:
        ours, peer, is_one = result["ours"], result["peers"]["llama.cpp"], result["batch"] == 1
        shares = ours["share_of_limit"] if is_one else None, ours["share_of_peak"]
        rows.append(
            [
                f"{result['name']}:{result['workload'].rpartition(':')[2]}",
                *(str(result[key]) for key in ("batch", "threads")),
                f"{ours['seconds'] * 1e6:,.0f}",
                f"{peer['ratio']:.2f}" if peer else "–",
                *(f"{100 * share:.0f}" if share else "–" for share in shares),
            ]
        )
    return rows
