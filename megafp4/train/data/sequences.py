"""Cuts the token stream into sequences and orders them. The order depends on the seed, and not on the layout."""

import zlib
from collections.abc import Callable

import numpy as np
import torch

from megafp4.train.config.schema import Config
from megafp4.train.data.permutation import permute
from megafp4.train.data.sources import describe_source, open_on_all_ranks
from megafp4.train.data.tokens.token_file import TokenFile


class Sequences:
    """An endless series of token sequences, which goes through a part of the corpus in a new order on each pass.

    Args:
        tokens: The whole corpus.
        size: The number of sequences in this part.
        locate: Maps a sequence's number in this part to its number in the corpus.
        length: The tokens in one sequence.
        seed: Chooses the order.
    """

    def __init__(self, tokens: TokenFile, size: int, locate: Callable[[int], int], length: int, seed: int) -> None:
        self._tokens = tokens
        self._size = size
        self._locate = locate
        self._length = length
        self._seed = seed

    def __len__(self) -> int:
        """Return the number of sequences in one pass."""
        return self._size

    def fingerprint(self) -> int:
        """Return a checksum of the corpus's size, its cut into sequences and a sample of its tokens."""
        sizes = f"{len(self._tokens)} {self._size} {self._length}".encode()
        return zlib.crc32(self.batch(0, 16).numpy().astype("<i8").tobytes(), zlib.crc32(sizes))

    def batch(self, first: int, count: int) -> torch.Tensor:
        """Return `count` sequences from position `first` of the series, as int64 ids of shape [count, length + 1].

        The extra token is the label of the last one.
        """
        epochs, indices = np.divmod(np.arange(first, first + count), self._size)
        for epoch in set(epochs.tolist()):
            indices[epochs == epoch] = permute(indices[epochs == epoch], self._size, key=f"{self._seed}/{epoch}")
        rows = [self._tokens.read(self._locate(index) * self._length, self._length + 1) for index in indices.tolist()]
        return torch.from_numpy(np.stack(rows))


def load_sequences(config: Config) -> tuple[Sequences, Sequences]:
    """Open the corpus that `config` names, and return its training sequences and its validation sequences.

    Validation's are spread over the corpus, and the same for every seed. If there is a process group, all of its ranks
    must call this.
    """
    tokens = open_on_all_ranks(config.data, config.model.vocab_size)
    length, batch = config.data.sequence_length, config.train.global_batch_size
    total = (len(tokens) - 1) // length
    held_out = max(1, round(total * config.data.validation_share))
    kept = total - held_out
    if kept < batch:
        raise ValueError(
            f"{describe_source(config.data)} has {len(tokens)} tokens: too few for a batch of {batch} sequences of "
            f"{length} and a held-out part. Lower train.global_batch_size or data.sequence_length"
        )

    # The corpus is cut into `held_out` even stretches, and the last sequence of each is held out.
    def locate_held_out(index: int) -> int:
        return (index + 1) * total // held_out - 1

    def locate_kept(index: int) -> int:
        stretches_before = ((index + 1) * held_out - 1) // kept
        return index + stretches_before

    return (
        Sequences(tokens, kept, locate_kept, length, config.train.seed),
        Sequences(tokens, held_out, locate_held_out, length, seed=0),
    )
