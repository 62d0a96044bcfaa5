"""Cuts the token stream into sequences and orders them. The order depends on the seed, and not on the layout."""

import numpy as np
import torch

from megafp4.train.corpus import describe_source, read_tokens
from megafp4.train.schema import Config


class Sequences:
    """An endless series of sequences, shuffled anew for each pass over them."""

    def __init__(self, tokens: np.ndarray, starts: np.ndarray, length: int, seed: int) -> None:
        self._tokens = tokens
        self._starts = starts
        self._length = length
        self._seed = seed
        self._shuffled = (-1, starts)

    def __len__(self) -> int:
        """The sequences in one pass."""
        return len(self._starts)

    def batch(self, first: int, count: int) -> torch.Tensor:
        """Sequences `first` to `first + count` of the series, as [count, length + 1]: the extra token is a label."""
        starts = np.array([self._start(position) for position in range(first, first + count)])
        return torch.from_numpy(self._tokens[starts[:, None] + np.arange(self._length + 1)].astype(np.int64))

    def _start(self, position: int) -> int:
        epoch, index = divmod(position, len(self))
        if self._shuffled[0] != epoch:
            # RandomState's stream is frozen, so a run resumes in the same order under any NumPy version.
            generator = np.random.RandomState([*divmod(self._seed, 2**32), epoch])
            self._shuffled = (epoch, generator.permutation(self._starts))
        return int(self._shuffled[1][index])


def load_sequences(config: Config) -> tuple[Sequences, Sequences]:
    """The training and validation sequences. Validation's are spread over the corpus, and the same for every seed."""
    tokens = read_tokens(config.data)
    length, batch = config.data.sequence_length, config.train.global_batch_size
    starts = np.arange(0, len(tokens) - length, length)
    held_out = max(1, round(len(starts) * config.data.validation_share))
    if len(starts) - held_out < batch:
        raise ValueError(
            f"{describe_source(config.data)} has {len(tokens)} tokens: too few for a batch of {batch} sequences of "
            f"{length} and a held-out part. Lower train.global_batch_size or data.sequence_length"
        )
    is_held_out = np.zeros(len(starts), dtype=bool)
    is_held_out[np.arange(1, held_out + 1) * len(starts) // held_out - 1] = True
    return (
        Sequences(tokens, starts[~is_held_out], length, config.train.seed),
        Sequences(tokens, starts[is_held_out], length, seed=0),
    )
