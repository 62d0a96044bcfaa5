"""Interleaves several corpora, so that each gives its share of the sequences."""

import zlib
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
import torch

# Megatron's `BlendedDataset` has a table of turns as long as the run, and its corpora are .bin/.idx pairs shuffled for
# that length. We fill a table with its function and repeat it, so a longer run has the same order, over text too.
_PERIOD = 1 << 20


class Series(Protocol):
    """An endless series of token sequences: one corpus's `Sequences`, or a `Blend` of those."""

    def __len__(self) -> int:
        """Return the number of different sequences."""

    def fingerprint(self) -> int:
        """Return a checksum that changes with the data."""

    def batch(self, first: int, count: int) -> torch.Tensor:
        """Return `count` sequences from position `first` of the series, as int64 ids of shape [count, length + 1]."""

    def positions(self, first: int, count: int) -> torch.Tensor:
        """Return the position of each token of `batch(first, count)`: 0 where a sequence or a document starts."""


class Blend:
    """A `Series` whose corpora take turns by Megatron's rule: the one furthest behind its share goes next.

    Each corpus keeps its own order, and starts a new pass whenever it runs out.

    Args:
        corpora: The series to draw from.
        weights: Their shares of the sequences, in any unit.
    """

    def __init__(self, corpora: Sequence[Series], weights: Sequence[float]) -> None:
        # Imported only now, since Megatron takes seconds to import and the rest of this package does without it.
        from megatron.core.datasets.helpers import build_blending_indices

        self._corpora = corpora
        shares = np.array(weights, dtype=np.float64) / sum(weights)
        # For each turn: whose it is, and how many turns that corpus has had before.
        self._corpus_at, self._earlier_turns = np.zeros(_PERIOD, np.int16), np.zeros(_PERIOD, np.int64)
        build_blending_indices(self._corpus_at, self._earlier_turns, shares, len(corpora), _PERIOD, False)
        self._turns_in_period = np.bincount(self._corpus_at, minlength=len(corpora))
        if shares.min() * _PERIOD < 1 or not self._turns_in_period.all():
            raise ValueError(
                f"data.blend: a weight of {min(weights)} is too small; the least share is 1 in {_PERIOD:,}"
            )

    def __len__(self) -> int:
        """Return the number of different sequences in all corpora."""
        return sum(map(len, self._corpora))

    def fingerprint(self) -> int:
        """Return a checksum of the corpora's own fingerprints and of their shares."""
        parts = [corpus.fingerprint() for corpus in self._corpora], self._turns_in_period.tolist()
        return zlib.crc32(repr(parts).encode())

    def batch(self, first: int, count: int) -> torch.Tensor:
        """Return `count` sequences from position `first` of the series, as int64 ids of shape [count, length + 1]."""
        return self._interleave([corpus.batch for corpus in self._corpora], first, count)

    def positions(self, first: int, count: int) -> torch.Tensor:
        """Return the position of each token of `batch(first, count)`: 0 where a sequence or a document starts."""
        return self._interleave([corpus.positions for corpus in self._corpora], first, count)

    def _interleave(self, readers: list[Callable[[int, int], torch.Tensor]], first: int, count: int) -> torch.Tensor:
        periods, turns = np.divmod(np.arange(first, first + count), _PERIOD)
        owners = self._corpus_at[turns]
        places = periods * self._turns_in_period[owners] + self._earlier_turns[turns]
        # A corpus's turns within a batch are consecutive in its own series, so one read serves them all.
        rows = {
            owner: iter(readers[owner](int(places[first_turn]), int(size)))
            for owner, first_turn, size in zip(*np.unique(owners, return_index=True, return_counts=True), strict=True)
        }
        return torch.stack([next(rows[owner]) for owner in owners])


def blended(corpora: Sequence[Series], weights: Sequence[float]) -> Series:
    """Return the `Blend` of `corpora` with `weights`, or the corpus itself if there is only one."""
    return corpora[0] if len(corpora) == 1 else Blend(corpora, weights)
