"""Finds the documents in a file: a text file is one, and so is each record of the other formats."""

import itertools
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from megafp4.train.config.schema import DataConfig
from megafp4.train.data.tokens.formats import find_field, format_of
from megafp4.train.data.tokens.records import read_records
from megafp4.train.data.tokens.text import CHUNK_SIZE, read_text, refuse_half_characters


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
    has_records = has_text = False
    for place, record in read_records(path, format, config):
        has_records = True
        if text := _text_of(record, config.text_field, place):
            has_text = has_text or not text.isspace()
            yield Document(place, [text[start : start + CHUNK_SIZE] for start in range(0, len(text), CHUNK_SIZE)])
    if has_records and not has_text and config.version > 1 and not config.every_file:
        raise ValueError(
            f"{path}: {config.text_field!r} is empty in every record. Set data.text_field, or remove the file"
        )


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
    if not isinstance(record, dict):
        fault = f"and found {json.dumps(record):.100}"
    elif (key := find_field(record, text_field)) is None:
        fault = _describe_other_keys(record)
    elif not isinstance(text := record[key], str):
        fault = f"and that key holds {json.dumps(text, default=repr):.100}: give the record its text, or remove it"
    else:
        refuse_half_characters(text, f"{place}: {key!r}")
        return text
    raise ValueError(f"{place}: expected an object with a string in {text_field!r}, {fault}")


def _describe_other_keys(record: dict[str, Any]) -> str:
    if "messages" in record:
        return "and found a conversation: keep text and conversations apart, as two corpora of data.blend"
    advice = "Set data.text_field, or data.format=text to train on the file as it stands"
    for key, value in record.items():
        if isinstance(value, list) and value and isinstance(value[0], dict):
            advice = (
                f"A list of objects is nested in {key!r}: if they are the records, save that list as the whole file; "
                "if they are a conversation, put them in 'messages', each with a 'role' and a 'content'; "
                "if neither, set data.text_field"
            )
    return f"and its keys are {', '.join(record) or 'none':.200}. {advice}"
