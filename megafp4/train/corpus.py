"""Reads text and JSON Lines into one stream of tokens, a token being a UTF-8 byte."""

import codecs
import gzip
import io
import json
import sysconfig
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from megafp4.train.schema import DataConfig

END_OF_DOCUMENT = 0xFF  # a byte that UTF-8 never uses

_JSON_LINES_SUFFIXES = (".jsonl", ".ndjson", ".json")


def describe_source(config: DataConfig) -> str:
    return config.path or "Python's standard library"


def read_tokens(config: DataConfig) -> np.ndarray:
    """All documents, each followed by `END_OF_DOCUMENT`. A text file is one document, and so is a JSON line."""
    tokens = bytearray()
    for path in _list_files(config.path):
        for document in _read_documents(path, config.text_field):
            if document:
                tokens += document
                tokens.append(END_OF_DOCUMENT)
    return np.frombuffer(tokens, dtype=np.uint8)


def _list_files(source: str | None) -> list[Path]:
    if source is None:
        return sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    root = Path(source).expanduser()
    if not root.exists():
        raise ValueError(f"data.path: {root} does not exist")
    if not root.is_dir():
        return [root]
    return sorted(
        path
        for path in root.rglob("*")
        if path.is_file() and not any(part.startswith(".") for part in path.relative_to(root).parts)
    )


def _read_documents(path: Path, text_field: str) -> Iterator[bytes]:
    text = _read_text(path)
    if not path.name.lower().removesuffix(".gz").endswith(_JSON_LINES_SUFFIXES):
        # With or without a final newline, it is the same document.
        yield text.rstrip("\n").encode()
        return
    for number, line in enumerate(io.StringIO(text), start=1):
        if line.strip():
            yield _parse_line(line, text_field, place=f"{path}, line {number}")


def _read_text(path: Path) -> str:
    """The file's text, without its compression or byte-order mark, and with newlines as LF."""
    try:
        raw = path.read_bytes()
        if path.suffix.lower() == ".gz":
            raw = gzip.decompress(raw)
    except (OSError, EOFError, zlib.error) as error:
        raise ValueError(f"{path} cannot be read: {error}") from None
    encoding = "utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8"
    try:
        text = raw.decode(encoding).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path}, byte {error.start}: not {encoding.upper()} text") from None
    if "\0" in text:
        raise ValueError(f"{path} holds NUL characters: it is binary, or UTF-16 without a byte-order mark")
    return text.replace("\r\n", "\n")


def _parse_line(line: str, text_field: str, place: str) -> bytes:
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"{place}: not JSON ({error.msg}, column {error.colno})") from None
    if not isinstance(record, dict) or not isinstance(record.get(text_field), str):
        raise ValueError(f"{place}: expected an object with a string in {text_field!r} (see data.text_field)")
    try:
        return record[text_field].encode()
    except UnicodeEncodeError:
        raise ValueError(f"{place}: {text_field!r} holds half of a surrogate pair") from None
