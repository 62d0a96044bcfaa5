"""A memory-mapped run of token ids."""

from pathlib import Path

import numpy as np

from megafp4.train.data.tokens.boundaries import Boundaries, has_several_documents

# A conversation's token is stored as its id, shifted left, over these two flags.
FLAG_BITS = 2
START = 1  # a conversation or some padding starts here
ANSWER = 2  # the assistant wrote it


class TokenFile:
    """A file of token ids, mapped into memory.

    Args:
        path: The file.
        dtype: The integer type of its ids.
        count: How many ids it holds.
        vocab_size: The model's vocabulary size, which every id that is read must be below.
        boundaries: Where its documents start.
        offset: The bytes before the first id.
    """

    has_conversations = False

    def __init__(
        self, path: Path, dtype: np.dtype, count: int, vocab_size: int, boundaries: Boundaries, offset: int = 0
    ) -> None:
        self._boundaries = boundaries
        self._path = path
        self._vocab_size = vocab_size
        # An empty file cannot be mapped.
        self._tokens = np.memmap(path, dtype, "r", offset, (count,)) if count else np.empty(0, dtype)

    def __len__(self) -> int:
        return len(self._tokens)

    def read(self, start: int, count: int) -> np.ndarray:
        """Return `count` ids from position `start`, or fewer at the file's end, as int64 of shape [count].

        They are checked against the vocabulary here, because a check of them all would read the whole corpus.
        """
        tokens = self._ids(np.array(self._tokens[start : start + count], dtype=np.int64))
        outside = (tokens < 0) | (tokens >= self._vocab_size)
        if outside.any():
            index = int(outside.argmax())
            raise ValueError(
                f"{self._path}, token {start + index}: id {tokens[index]} is outside the vocabulary "
                f"(model.vocab_size is {self._vocab_size})"
            )
        return tokens

    def positions(self, start: int, count: int) -> np.ndarray:
        """Return the positions of `count` tokens from `start`, as int64 of shape [count].

        They count from 0 at the first of these tokens, and again at the start of each document.
        """
        starts = self._boundaries.starts(self._tokens, start, start + count) - start
        latest_start = np.zeros(count, dtype=np.int64)
        latest_start[starts] = starts
        return np.arange(count) - np.maximum.accumulate(latest_start)

    def answers(self, start: int, count: int) -> np.ndarray:
        """Return whether each of `count` tokens from `start` is one to learn. In plain text, all are."""
        return np.ones(count, dtype=bool)

    def has_several_documents(self) -> bool:
        """Return whether the file holds more than one document."""
        return has_several_documents(self._boundaries, self._tokens)

    def _ids(self, stored: np.ndarray) -> np.ndarray:
        return stored


class AtStartFlag:
    """The `Boundaries` of a `ChatFile`."""

    def starts(self, tokens: np.ndarray, first: int, stop: int) -> np.ndarray:
        """Return the positions above `first` and below `stop` at which a conversation or some padding starts."""
        return first + 1 + np.flatnonzero(tokens[first + 1 : stop] & START)


class ChatFile(TokenFile):
    """A `TokenFile` of conversations, whose tokens carry the flags `START` and `ANSWER`."""

    has_conversations = True

    def answers(self, start: int, count: int) -> np.ndarray:
        """Return whether the assistant wrote each of `count` tokens from `start`."""
        return np.array(self._tokens[start : start + count] & ANSWER, dtype=bool)

    def _ids(self, stored: np.ndarray) -> np.ndarray:
        return stored >> FLAG_BITS
