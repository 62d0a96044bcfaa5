"""Streams a file's text, however it was saved."""

import contextlib
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

from xopen import xopen

CHUNK_SIZE = 1 << 16
MAX_DOCUMENT_CHARACTERS = 1 << 26  # for what must be held whole, which a text file need not be

_NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # the range is what "surrogateescape" makes of a bad byte


@contextlib.contextmanager
def decompressed(path: Path) -> Iterator[Any]:
    """Give the bytes of the file `path` as a buffered stream. A failure to read it becomes a `ValueError`."""
    try:
        # Through its descriptor, the file has no name, so its content tells the compression. Browsers unpack a
        # download and leave it called .gz.
        with (
            path.open("rb") as named,
            open(named.fileno(), "rb", closefd=False) as file,
            io.BufferedReader(cast(io.RawIOBase, xopen(file, "rb", threads=0))) as stream,
        ):
            yield stream
    except Exception as error:  # each decompressor has its own
        raise ValueError(f"{path} cannot be read: {error}") from None


def read_text(path: Path) -> Iterator[str]:
    """Yield the text of the file `path` in chunks, without compression or byte-order mark, and with LF newlines."""
    line = 1
    for chunk in _decode(path):
        if bad := _NOT_TEXT.search(chunk):
            line += chunk.count("\n", 0, bad.start())
            fault = "a NUL character, so it is binary" if bad[0] == "\0" else "not UTF-8 text"
            raise ValueError(
                f"{path}, line {line}: {fault}. Save text as UTF-8, and unpack any archive or compression "
                "other than gzip, bzip2, xz and zstd"
            )
        yield chunk
        line += chunk.count("\n")


def _decode(path: Path) -> Iterator[str]:
    with decompressed(path) as stream:
        encoding = json.detect_encoding(stream.peek(4))
        # A name with a byte order is a guess from zeros, without a mark. Binary data would pass for that.
        text = io.TextIOWrapper(stream, "utf-8" if encoding.endswith(("-le", "-be")) else encoding, "surrogateescape")
        yield from iter(lambda: text.read(CHUNK_SIZE), "")


def too_long(place: str) -> ValueError:
    """Return the error for a record at `place` that is too long to be held whole."""
    return ValueError(
        f"{place}: longer than the limit of {MAX_DOCUMENT_CHARACTERS:,} characters for one record. "
        "Split it, or save it as a text file, which has no limit"
    )


def refuse_half_characters(text: str, holder: str) -> None:
    """Raise `ValueError` if `text`, which is in `holder`, cannot be encoded. JSON's escapes can spell such a text."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(
            f"{holder} holds half of a surrogate pair, as when an emoji is cut in two: "
            f"remove it from the end of {text[max(0, error.start - 20) : error.start + 1]!r}"
        ) from None


def read_lines(path: Path) -> Iterator[str]:
    """Yield the lines of `read_text(path)`, each with its newline."""
    parts: list[str] = []
    number, length = 1, 0
    for chunk in read_text(path):
        for part in io.StringIO(chunk):
            parts.append(part)
            length += len(part)
            if length > MAX_DOCUMENT_CHARACTERS:
                raise too_long(f"{path}, line {number}")
            if part.endswith("\n"):
                yield "".join(parts)
                parts, number, length = [], number + 1, 0
    if parts:
        yield "".join(parts)
