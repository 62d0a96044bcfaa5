"""Tokenizes with a Hugging Face tokenizer, in bounded memory."""

import hashlib
import itertools
import re
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from megafp4.train.data.tokens.documents import Document
from megafp4.train.data.tokens.text import CHUNK_SIZE, MAX_DOCUMENT_CHARACTERS

_BATCH_CHARACTERS = 1 << 20
_BATCH_PIECES = 1024
_CONTEXT = 256  # characters on each side of a cut that may sway the tokens at it
_CUTS_TO_TRY = 32
_WORD_END = re.compile(r"(?<=\S)\s|(?<=\w)\W")


class _Piece(NamedTuple):
    place: str
    text: str
    overlap: list[int]  # the tokens of the start of `text`, which the piece before has covered
    starts_document: bool
    ends_document: bool


class HuggingFaceTokenizer:
    """A `Tokenizer` around the Hugging Face tokenizer `name`, which is a model's name or a folder."""

    def __init__(self, name: str, with_start_tokens: bool) -> None:
        self._tokenizer = _load(name)
        self.start_tokens = _start_tokens(self._tokenizer) if with_start_tokens else []
        ids = set(self._tokenizer.get_vocab().values())
        eos = self._tokenizer.eos_token_id
        self.end_token = self._tokenizer.sep_token_id if eos is None else eos
        if self.end_token is None:
            raise ValueError(f"data.tokenizer: {name} has no eos_token or sep_token to end a document with")
        self.vocab_size: int = max(ids) + 1
        self.fingerprint = _fingerprint(self._tokenizer)

    def encode(self, documents: Iterable[Document]) -> Iterator[np.ndarray]:
        """Yield the ids of `documents` in int64 arrays of shape [tokens], each between its start and end tokens."""
        batch: list[_Piece] = []
        characters = 0
        for document in documents:
            for piece in self._cut(document):
                batch.append(piece)
                characters += len(piece.text)
                if characters >= _BATCH_CHARACTERS or len(batch) == _BATCH_PIECES:
                    yield self._encode_pieces(batch)
                    batch, characters = [], 0
        if batch:
            yield self._encode_pieces(batch)

    def for_chat(self) -> Any:
        """Return the transformers tokenizer, if it can turn a conversation into tokens and find its answers."""
        if not self._tokenizer.chat_template or not self._tokenizer.is_fast:
            lack = "is not a fast tokenizer" if self._tokenizer.chat_template else "has no chat template"
            raise ValueError(
                f"data.path holds conversations, and {self._tokenizer.name_or_path} {lack}: "
                "set data.tokenizer to that of the model's instruction-tuned version"
            )
        return self._tokenizer

    def _cut(self, document: Document) -> Iterator[_Piece]:
        """Yield `document` in pieces of bounded length.

        They overlap, since many tokenizers treat the start of a text specially, as by adding a space.
        """
        text, is_first = "", True
        overlap: list[int] = []
        for chunk in document.chunks:
            if len(text) >= CHUNK_SIZE // 2 and (found := self._find_cut(text)):
                cut, next_overlap = found
                yield _Piece(document.place, text[:cut], overlap, is_first, ends_document=False)
                text, overlap, is_first = text[cut - _CONTEXT :], next_overlap, False
            text += chunk
            if len(text) > MAX_DOCUMENT_CHARACTERS:
                raise ValueError(
                    f"{document.place}: goes on past the limit of {MAX_DOCUMENT_CHARACTERS:,} characters with no "
                    "break between words at which to cut it for the tokenizer"
                )
        yield _Piece(document.place, text, overlap, is_first, ends_document=True)

    def _find_cut(self, text: str) -> tuple[int, list[int]] | None:
        """Find a word end late in `text` where the text that follows does not change the tokens before it.

        Returns:
            Its position and the tokens of the context before it, or None if there is none.
        """
        matches = _WORD_END.finditer(text, len(text) - CHUNK_SIZE // 4, len(text) - _CONTEXT)
        for cut in [match.start() for match in matches][::-1][:_CUTS_TO_TRY]:
            before, across = self._ids([text[cut - _CONTEXT : cut], text[cut - _CONTEXT : cut + _CONTEXT]])
            if across[: len(before)] == before:
                return cut, before
        return None

    def _encode_pieces(self, pieces: list[_Piece]) -> np.ndarray:
        tokens: list[int] = []
        for piece, ids in zip(pieces, self._ids([piece.text for piece in pieces]), strict=True):
            if ids[: len(piece.overlap)] != piece.overlap:
                raise ValueError(
                    f"{piece.place}: this tokenizer gives other tokens when the text near "
                    f"{piece.text[_CONTEXT - 20 : _CONTEXT + 20]!r} is read in pieces. Split the document there"
                )
            # A text that was formatted for the model already spells them out.
            if piece.starts_document and ids[: len(self.start_tokens)] != self.start_tokens:
                tokens += self.start_tokens
            tokens += ids[len(piece.overlap) :]
            if piece.ends_document:
                tokens.append(self.end_token)
        return np.array(tokens, dtype=np.int64)

    def _ids(self, texts: list[str]) -> list[list[int]]:
        # Not verbose: it would warn of texts longer than its own model's context.
        return self._tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)["input_ids"]


def _load(name: str) -> Any:
    try:
        from megafp4.hf.tokenizer import load_tokenizer

        return load_tokenizer(name)
    except (ImportError, ValueError) as error:
        raise ValueError(f"data.tokenizer: {error}") from None


def _start_tokens(tokenizer: Any) -> list[int]:
    """Return what `tokenizer(text)` puts before a text. That need not be its `bos_token`, nor one token."""
    encoded = tokenizer("a", return_special_tokens_mask=True)
    return encoded["input_ids"][: sum(itertools.takewhile(bool, encoded["special_tokens_mask"]))]


def _fingerprint(tokenizer: Any) -> str:
    """Return a digest of the tokenizer's contents, since a name or a folder can come to hold another tokenizer."""
    digest = hashlib.sha256()
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        for path in sorted(Path(folder).rglob("*")):
            if path.is_file():
                digest.update(path.read_bytes())
    return digest.hexdigest()
