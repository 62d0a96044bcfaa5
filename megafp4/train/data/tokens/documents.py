"""Finds the documents in a file: a text file is one, and so is each line of JSON Lines."""

import itertools
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from megafp4.train.data.tokens.text import CHUNK_SIZE, read_text

MAX_DOCUMENT_CHARACTERS = 1 << 26  # for what must be held whole, which a text file need not be

_JSON_LINES_SUFFIXES = (".jsonl", ".ndjson", ".json")


class Document(NamedTuple):
    """One document's text in `chunks` of bounded length, and its `place` (file and line) for error messages."""

    place: str
    chunks: Iterable[str]


def is_json_lines(path: Path) -> bool:
    """Return whether the name of `path` marks it as JSON Lines, gzipped or not."""
    return path.name.lower().removesuffix(".gz").endswith(_JSON_LINES_SUFFIXES)


def read_documents(path: Path, text_field: str) -> Iterator[Document]:
    """Yield the documents of the file `path` that are not empty. In JSON Lines, `text_field` holds their text."""
    if not is_json_lines(path):
        chunks = _without_final_newlines(read_text(path))
        if first := next(chunks, ""):
            yield Document(str(path), itertools.chain([first], chunks))
        return
    for place, record in read_records(path):
        if text := _text_of(record, text_field, place):
            yield Document(place, [text[start : start + CHUNK_SIZE] for start in range(0, len(text), CHUNK_SIZE)])


def read_records(path: Path) -> Iterator[tuple[str, Any]]:
    """Yield the place, for error messages, and the value of each line of the JSON Lines file `path`."""
    for number, line in _read_lines(path):
        # Files joined with `cat` keep their byte-order marks.
        line = line.removeprefix("\ufeff")
        place = f"{path}, line {number}"
        if line.strip():
            yield place, _parse_line(line, place)


def _without_final_newlines(chunks: Iterable[str]) -> Iterator[str]:
    held_back = 0
    for chunk in chunks:
        if body := chunk.rstrip("\n"):
            for start in range(0, held_back, CHUNK_SIZE):
                yield "\n" * min(CHUNK_SIZE, held_back - start)
            held_back = 0
            yield body
        held_back += len(chunk) - len(body)


def _read_lines(path: Path) -> Iterator[tuple[int, str]]:
    parts: list[str] = []
    number, length = 1, 0
    for chunk in read_text(path):
        for index, part in enumerate(chunk.split("\n")):
            if index:
                yield number, "".join(parts)
                parts, number, length = [], number + 1, 0
            parts.append(part)
            length += len(part)
            if length > MAX_DOCUMENT_CHARACTERS:
                raise ValueError(
                    f"{path}, line {number}: longer than the limit of {MAX_DOCUMENT_CHARACTERS:,} characters. "
                    "Split the document, or save it as a text file, which has no limit"
                )
    yield number, "".join(parts)


def _parse_line(line: str, place: str) -> Any:
    try:
        return json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"{place}: not JSON ({error.msg}, column {error.colno}); each line must hold one whole object"
        ) from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{place}: cannot be parsed ({error})") from None


def _text_of(record: Any, text_field: str, place: str) -> str:
    if not isinstance(record, dict) or not isinstance(text := record.get(text_field), str):
        raise ValueError(f"{place}: expected an object with a string in {text_field!r} (see data.text_field)")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError(f"{place}: {text_field!r} holds half of a surrogate pair") from None
    return text
