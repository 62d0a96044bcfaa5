"""Finds where documents start in a stream of tokens: after each end token, or where a Megatron index says."""

import bisect
from typing import Protocol

import numpy as np

_TOKENS_TO_SCAN = 1 << 20


class Boundaries(Protocol):
    """Where the documents of one corpus start. `tokens` is always the whole corpus, mapped into memory."""

    def starts(self, tokens: np.ndarray, first: int, stop: int) -> np.ndarray:
        """Return the positions above `first` and below `stop` at which a document starts."""


class AfterEndToken:
    """The `Boundaries` of tokenized text, in which `end_token` follows each document, and perhaps `also_starts` it."""

    def __init__(self, end_token: int, also_starts: bool) -> None:
        self._end_token, self._also_starts = end_token, also_starts

    def starts(self, tokens: np.ndarray, first: int, stop: int) -> np.ndarray:
        """Return the positions above `first` and below `stop` at which a document starts."""
        is_end = tokens[first:stop] == self._end_token
        return first + 1 + np.flatnonzero(is_end[:-1] & is_end[1:] if self._also_starts else is_end[:-1])


class FromIndex:
    """The `Boundaries` that a Megatron .idx file records, whether or not its documents have an end token.

    Args:
        byte_offsets: Where each of the index's sequences starts in the .bin, [sequences].
        first_sequences: The first sequence of each document, [documents].
    """

    def __init__(self, byte_offsets: np.ndarray, first_sequences: np.ndarray) -> None:
        self._byte_offsets = byte_offsets
        self._first_sequences = first_sequences

    def starts(self, tokens: np.ndarray, first: int, stop: int) -> np.ndarray:
        """Return the positions above `first` and below `stop` at which a document starts."""

        def start_of(sequence: int) -> int:
            # An index ends its list with the number of sequences.
            past_end = sequence >= len(self._byte_offsets)
            return len(tokens) if past_end else int(self._byte_offsets[sequence]) // tokens.itemsize

        # NumPy's own search would copy these arrays whole, since they are not aligned in the file.
        low = bisect.bisect_right(self._first_sequences, first, key=start_of)
        high = bisect.bisect_left(self._first_sequences, stop, key=start_of)
        return np.array([start_of(sequence) for sequence in self._first_sequences[low:high].tolist()], dtype=np.int64)


def has_several_documents(boundaries: Boundaries, tokens: np.ndarray) -> bool:
    """Return whether a second document starts anywhere in `tokens`. It reads no further than to that one."""
    return any(
        len(boundaries.starts(tokens, first, min(first + _TOKENS_TO_SCAN + 1, len(tokens))))
        for first in range(0, len(tokens), _TOKENS_TO_SCAN)
    )
