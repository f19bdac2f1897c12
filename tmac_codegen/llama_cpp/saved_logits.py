"""Compares the files of logits that llama-perplexity saves. It can too, but may exit before it prints the result."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ..runtime.errors import TmacError

_HEAD = np.dtype([("magic", "S8"), ("window", "<i4"), ("vocabulary", "<i4"), ("windows", "<i4")])


@dataclass(frozen=True)
class SavedLogits:
    tokens: NDArray[np.int32]  # (windows, tokens in each)
    scales: NDArray[np.float32]  # of each position
    # A log-probability is the scale times its level, plus the constant. Levels far below the top are 0.
    levels: NDArray[np.uint16]
    constants: NDArray[np.float32]

    @staticmethod
    def parse(content: bytes) -> "SavedLogits":
        data = np.frombuffer(content, np.uint8)
        if len(data) <= _HEAD.itemsize:
            raise TmacError("llama-perplexity saved no logits: the text needs 512 tokens, and the model a vocabulary")
        magic, window, vocabulary, windows = data[: _HEAD.itemsize].view(_HEAD)[0].item()
        row = np.dtype([("scale", "<f4"), ("constant", "<f4"), ("levels", "<u2", vocabulary + vocabulary % 2)])
        tokens, rows = np.split(data[_HEAD.itemsize :], [4 * window * windows])
        if magic != b"_logits_" or not len(rows) or len(rows) % row.itemsize:
            raise TmacError("llama-perplexity saved its logits in a form that this release doesn't know")
        if len(saved := rows.view(row)) != windows * (window - 1 - window // 2):
            raise TmacError("llama-perplexity saved only some of its logits")
        in_windows = tokens.view("<i4").reshape(windows, window)
        return SavedLogits(in_windows, saved["scale"], saved["levels"][:, :vocabulary], saved["constant"])

    @property
    def perplexity(self) -> float:
        """Of the tokens that follow the positions. None counts as less likely than e**-16 times the likeliest."""
        following = self.tokens[:, self.tokens.shape[1] // 2 + 1 :].ravel()
        levels = self.levels[np.arange(len(following)), following]
        return float(np.exp(-np.mean(levels * self.scales.astype(np.float64) + self.constants)))

    def divergence_of(self, other: "SavedLogits") -> float:
        """The mean of KL(self, other), over the tokens whose logits were not clipped here."""
        if not np.array_equal(self.tokens, other.tokens) or self.levels.shape != other.levels.shape:
            raise TmacError("the two programs cut the text into different tokens")
        total = 0.0
        for position, levels in enumerate(self.levels):
            kept = levels > 0
            own, theirs = (each._log_probabilities(position, kept) for each in (self, other))
            total += float(np.exp(own) @ (own - theirs))
        return total / len(self.levels)

    def _log_probabilities(self, position: int, kept: NDArray[np.bool_]) -> NDArray[np.float64]:
        logits = self.levels[position][kept] * np.float64(self.scales[position])  # at most 16, so exp is safe
        return np.asarray(logits - np.log(np.exp(logits).sum()))
