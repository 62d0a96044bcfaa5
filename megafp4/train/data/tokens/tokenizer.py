"""What a tokenizer provides, and the default one."""

from collections.abc import Iterable, Iterator
from typing import Protocol

import numpy as np

from megafp4.train.data.tokens.documents import Document


class Tokenizer(Protocol):
    vocab_size: int
    fingerprint: str  # differs between tokenizers that give different tokens

    def encode(self, documents: Iterable[Document]) -> Iterator[np.ndarray]:
        """The documents' tokens in runs of bounded length, with an end token after each document."""


class ByteTokenizer:
    """A token is a UTF-8 byte. 0xFF, which UTF-8 never uses, ends a document."""

    vocab_size = 256
    fingerprint = "bytes"

    def encode(self, documents: Iterable[Document]) -> Iterator[np.ndarray]:
        end = np.array([0xFF], dtype=np.uint8)
        for document in documents:
            for chunk in document.chunks:
                yield np.frombuffer(chunk.encode(), dtype=np.uint8)
            yield end
