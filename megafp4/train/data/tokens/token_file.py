"""A memory-mapped run of token ids."""

from pathlib import Path

import numpy as np


class TokenFile:
    """A file of token ids, mapped into memory.

    Args:
        path: The file.
        dtype: The integer type of its ids.
        count: How many ids it holds.
        vocab_size: The model's vocabulary size, which every id that is read must be below.
        offset: The bytes before the first id.
    """

    def __init__(self, path: Path, dtype: np.dtype, count: int, vocab_size: int, offset: int = 0) -> None:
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
        tokens = np.array(self._tokens[start : start + count], dtype=np.int64)
        outside = (tokens < 0) | (tokens >= self._vocab_size)
        if outside.any():
            index = int(outside.argmax())
            raise ValueError(
                f"{self._path}, token {start + index}: id {tokens[index]} is outside the vocabulary "
                f"(model.vocab_size is {self._vocab_size})"
            )
        return tokens
