"""Cuts the token stream into sequences and orders them. The order depends on the seed, and not on the layout."""

import contextlib
import dataclasses
import math
import re
import zlib
from collections.abc import Callable, Iterator

import numpy as np
import torch

from megafp4.train.config.schema import Config, DataConfig
from megafp4.train.data.blend import Series, blended
from megafp4.train.data.conflicts import refuse_bytes_beside_other_tokens, refuse_shared_files
from megafp4.train.data.permutation import permute
from megafp4.train.data.sources import describe_source, files_of, open_on_all_ranks, patient_group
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
        return self._stack(self._tokens.read, first, count)

    def positions(self, first: int, count: int) -> torch.Tensor:
        """Return the position of each token of `batch(first, count)`: 0 where a sequence or a document starts."""
        return self._stack(self._tokens.positions, first, count)

    def _stack(self, read: Callable[[int, int], np.ndarray], first: int, count: int) -> torch.Tensor:
        epochs, indices = np.divmod(np.arange(first, first + count), self._size)
        for epoch in set(epochs.tolist()):
            indices[epochs == epoch] = permute(indices[epochs == epoch], self._size, key=f"{self._seed}/{epoch}")
        rows = [read(self._locate(index) * self._length, self._length + 1) for index in indices.tolist()]
        return torch.from_numpy(np.stack(rows))


def load_sequences(config: Config) -> tuple[Series, Series]:
    """Open the corpora that `config` names, and return the training sequences and the validation sequences.

    Validation's are the same for every seed. If there is a process group, all of its ranks must call this.
    """
    data, length = config.data, config.data.sequence_length
    corpora = _open_corpora(config)
    parts = [_split(config, path, corpora[path]) for path in data.corpora]
    if data.document_masks and not any(corpora[path].has_several_documents() for path in data.corpora):
        raise ValueError(
            f"data.document_masks: {describe_source(data)} is not divided into documents. "
            "Give each its own file or JSON line, or its own entry in the .idx"
        )
    weights = list(data.corpora.values())
    training = blended([kept for kept, _ in parts], weights)
    if data.validation_path is None:
        return training, blended([held_out for _, held_out in parts], weights)
    tokens = corpora[data.validation_path]
    if len(tokens) <= length:
        raise ValueError(
            f"data.validation_path: {data.validation_path} has {len(tokens)} tokens, too few for a sequence of {length}"
        )
    return training, Sequences(tokens, (len(tokens) - 1) // length, lambda index: index, length, seed=0)


def fingerprint(config: DataConfig, training: Series, validation: Series) -> int:
    """Return a checksum that changes with the corpora of `config`, their weights and their cut into sequences."""
    if config.validation_path is None:  # held-out sequences stand for the corpora that they come from
        return validation.fingerprint()
    return zlib.crc32(f"{training.fingerprint()} {validation.fingerprint()}".encode())


def _open_corpora(config: Config) -> dict[str | None, TokenFile]:
    """Open the training corpora and the validation corpus, and return them by path."""
    data = config.data
    named = [("data.blend" if data.blend else "data.path", path) for path in data.corpora]
    if data.validation_path is not None:
        named.append(("data.validation_path", data.validation_path))
    files = []
    for setting, path in named if len(named) > 1 else ():
        with _errors_naming(setting):
            files += [(setting, file) for file in files_of(path)]
    refuse_shared_files(files)  # before any tokenizing, which may take hours

    corpora = {}
    with patient_group() as group:
        for setting, path in named:
            with _errors_naming(setting):
                alone = dataclasses.replace(data, path=path, blend=None)
                corpora[path] = open_on_all_ranks(alone, config.model.vocab_size, group)
    if data.tokenizer is None:
        refuse_bytes_beside_other_tokens(corpora)
    return corpora


@contextlib.contextmanager
def _errors_naming(setting: str) -> Iterator[None]:
    """Have errors about a corpus name the `setting` that gave its path. The readers know it as `data.path`."""
    try:
        yield
    except ValueError as error:
        raise ValueError(re.sub(r"\bdata\.path\b", setting, str(error))) from None


def _split(config: Config, path: str | None, tokens: TokenFile) -> tuple[Sequences, Sequences]:
    """Return the training sequences and the held-out sequences of the corpus `tokens`, which is at `path`."""
    data, length = config.data, config.data.sequence_length
    total = (len(tokens) - 1) // length
    held_out = 0 if data.validation_path else max(1, round(total * data.validation_share))
    kept = total - held_out
    # A corpus in a blend gives only its share of each batch.
    batch = math.ceil(config.train.global_batch_size * data.corpora[path] / sum(data.corpora.values()))
    if kept < batch:
        raise ValueError(
            f"{path if data.blend else describe_source(data)} has {len(tokens)} tokens: too few for a batch of {batch} "
            f"sequences of {length}{' and a held-out part' * bool(held_out)}. "
            "Lower train.global_batch_size or data.sequence_length"
        )

    # The corpus is cut into `held_out` even stretches, and the last sequence of each is held out.
    def locate_held_out(index: int) -> int:
        return (index + 1) * total // held_out - 1

    def locate_kept(index: int) -> int:
        stretches_before = ((index + 1) * held_out - 1) // kept if held_out else 0
        return index + stretches_before

    return (
        Sequences(tokens, kept, locate_kept, length, config.train.seed),
        Sequences(tokens, held_out, locate_held_out, length, seed=0),
    )
