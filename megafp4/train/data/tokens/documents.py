"""Finds the documents in a file: a text file is one, and so is each record of the other formats."""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from megafp4.train.config.schema import DataConfig
from megafp4.train.data.tokens.formats import format_of
from megafp4.train.data.tokens.records import read_records
from megafp4.train.data.tokens.text import CHUNK_SIZE, read_text


class Document(NamedTuple):
    """One document's text in `chunks` of bounded length, and its `place` (file and line) for error messages."""

    place: str
    chunks: Iterable[str]


def read_documents(path: Path, config: DataConfig) -> Iterator[Document]:
    """Yield the documents of the file `path` that are not empty. In a record, `config.text_field` holds the text."""
    if (format := format_of(path, config)) == "text":
        chunks = _without_final_newlines(read_text(path))
        if first := next(chunks, ""):
            yield Document(str(path), itertools.chain([first], chunks))
        return
    for place, record in read_records(path, format, config.text_field):
        if text := _text_of(record, config.text_field, place):
            yield Document(place, [text[start : start + CHUNK_SIZE] for start in range(0, len(text), CHUNK_SIZE)])


def _without_final_newlines(chunks: Iterable[str]) -> Iterator[str]:
    held_back = 0
    for chunk in chunks:
        if body := chunk.rstrip("\n"):
            for start in range(0, held_back, CHUNK_SIZE):
                yield "\n" * min(CHUNK_SIZE, held_back - start)
            held_back = 0
            yield body
        held_back += len(chunk) - len(body)


def _text_of(record: Any, text_field: str, place: str) -> str:
    if not isinstance(record, dict) or not isinstance(text := record.get(text_field), str):
        keys = f", and its keys are {', '.join(record):.200}" if isinstance(record, dict) and record else ""
        raise ValueError(
            f"{place}: expected an object with a string in {text_field!r}{keys}. "
            "Set data.text_field, or data.format=text to train on the file as it stands"
        )
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError(f"{place}: {text_field!r} holds half of a surrogate pair") from None
    return text
