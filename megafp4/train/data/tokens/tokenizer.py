"""What a tokenizer provides, and the default one."""

from collections.abc import Iterable, Iterator
from typing import Any, Protocol

import numpy as np

from megafp4.train.data.tokens.documents import Document


class Tokenizer(Protocol):
    """What the token cache needs of a tokenizer."""

    vocab_size: int
    start_tokens: list[int]  # precede each document
    end_token: int  # follows each document
    fingerprint: str  # differs between tokenizers that give different tokens

    def encode(self, documents: Iterable[Document]) -> Iterator[np.ndarray]:
        """Yield the ids of `documents` in 1-D arrays of bounded length, each between its start and end tokens."""

    def for_chat(self) -> Any:
        """Return a transformers tokenizer with a chat template, or raise a `ValueError` that says why there is none."""


class ByteTokenizer:
    """The default `Tokenizer`, whose tokens are UTF-8 bytes. 0xFF, which UTF-8 never uses, ends a document."""

    vocab_size = 256
    end_token = 0xFF
    fingerprint = "bytes"

    def __init__(self) -> None:
        self.start_tokens: list[int] = []

    def encode(self, documents: Iterable[Document]) -> Iterator[np.ndarray]:
        """Yield the bytes of `documents` in uint8 arrays of shape [tokens], with 0xFF after each document."""
        end = np.array([self.end_token], dtype=np.uint8)
        for document in documents:
            for chunk in document.chunks:
                yield np.frombuffer(chunk.encode(), dtype=np.uint8)
            yield end

    def for_chat(self) -> Any:
        """Raise `ValueError`, since bytes have no chat template."""
        raise ValueError("data.path holds conversations: set data.tokenizer to a tokenizer with a chat template")
