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
from megafp4.train.data.tokens.files import Listing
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
        self.has_conversations = tokens.has_conversations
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

    def answers(self, first: int, count: int) -> torch.Tensor:
        """Return whether each token of `batch(first, count)` is plain text, or an assistant's in a conversation."""
        return self._stack(self._tokens.answers, first, count)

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
    return split_corpora(config.data, config.model.vocab_size, config.train.global_batch_size, config.train.seed)


def split_corpora(data: DataConfig, vocab_size: int, batch_size: int, seed: int) -> tuple[Series, Series]:
    """Return what `load_sequences` does, from the few settings that it needs."""
    corpora = _open_corpora(data, vocab_size)
    parts = [_split(data, path, corpora[path], batch_size, seed) for path in data.corpora]
    if data.document_masks and not any(corpora[path].has_several_documents() for path in data.corpora):
        raise ValueError(
            f"data.document_masks: {describe_source(data)} is not divided into documents. "
            "Give each its own file or record, or its own entry in the .idx"
        )
    weights = list(data.corpora.values())
    training = blended([kept for kept, _ in parts], weights)
    if data.validation_path is None:
        return training, blended([held_out for _, held_out in parts], weights)
    name = f"data.validation_path: {data.validation_path}"
    return training, whole_corpus(corpora[data.validation_path], data.sequence_length, name)


def whole_corpus(tokens: TokenFile, length: int, name: str) -> Sequences:
    """Return all sequences of `length` in the corpus `tokens`, in an order that no seed changes. Errors use `name`."""
    if len(tokens) <= length:
        raise ValueError(f"{name} has {len(tokens)} tokens, too few for a sequence of {length}")
    return Sequences(tokens, (len(tokens) - 1) // length, lambda index: index, length, seed=0)


def fingerprint(config: DataConfig, training: Series, validation: Series) -> int:
    """Return a checksum that changes with the corpora of `config`, their weights and their cut into sequences."""
    if config.validation_path is None:  # held-out sequences stand for the corpora that they come from
        return validation.fingerprint()
    return zlib.crc32(f"{training.fingerprint()} {validation.fingerprint()}".encode())


def list_corpora(data: DataConfig) -> list[tuple[str, str | None, Listing]]:
    """Return the setting, the path and the files of each training corpus, and of the validation corpus."""
    named = [("data.blend" if data.blend else "data.path", path) for path in data.corpora]
    if data.validation_path is not None:
        named.append(("data.validation_path", data.validation_path))
    corpora = []
    for setting, path in named:
        with _errors_naming(setting):
            corpora.append((setting, path, files_of(dataclasses.replace(data, path=path, blend=None))))
    return corpora


def _open_corpora(data: DataConfig, vocab_size: int) -> dict[str | None, TokenFile]:
    """Open the training corpora and the validation corpus, and return them by path."""
    named = list_corpora(data)
    # Before any tokenizing, which may take hours.
    refuse_shared_files(
        (setting, file) for setting, _, listing in named for file in sorted({each.resolve() for each in listing.files})
    )
    corpora = {}
    with patient_group() as group:
        for setting, path, _ in named:
            with _errors_naming(setting):
                alone = dataclasses.replace(data, path=path, blend=None)
                corpora[path] = open_on_all_ranks(alone, vocab_size, group)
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


def _split(
    data: DataConfig, path: str | None, tokens: TokenFile, batch_size: int, seed: int
) -> tuple[Sequences, Sequences]:
    """Return the training sequences and the held-out sequences of the corpus `tokens`, which is at `path`."""
    length = data.sequence_length
    total = (len(tokens) - 1) // length
    held_out = 0 if data.validation_path else max(1, round(total * data.validation_share))
    kept = total - held_out
    # A corpus in a blend gives only its share of each batch.
    batch = math.ceil(batch_size * data.corpora[path] / sum(data.corpora.values()))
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
        Sequences(tokens, kept, locate_kept, length, seed),
        Sequences(tokens, held_out, locate_held_out, length, seed=0),
    )
