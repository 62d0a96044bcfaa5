"""Streams a file's text, however it was saved."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from pathlib import Path

CHUNK_SIZE = 1 << 16

_GZIP_MAGIC = b"\x1f\x8b"
# UTF-32's mark starts with UTF-16's, so it comes first.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
    b"": "utf-8",
}


def read_text(path: Path) -> Iterator[str]:
    """Yield the text of the file `path` in chunks, without compression or byte-order mark, and with LF newlines."""
    chunks = _read_bytes(path)
    raw = next(chunks, b"")
    mark = next(mark for mark in _BYTE_ORDER_MARKS if raw.startswith(mark))
    encoding = _BYTE_ORDER_MARKS[mark]
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)
    raw, end, line = raw.removeprefix(mark), len(raw), 1
    while True:
        following = next(chunks, b"")
        try:
            text = decoder.decode(raw, final=not following)
        except UnicodeDecodeError as error:
            line += error.object[: error.start].decode(encoding).count("\n")
            byte = end - len(error.object) + error.start
            raise ValueError(f"{path}, line {line}, byte {byte}: not {encoding.upper()} text") from None
        if "\0" in text:
            line += text.count("\n", 0, text.index("\0"))
            raise ValueError(f"{path}, line {line}: a NUL character; it is binary, or UTF-16 with no byte-order mark")
        yield text
        if not following:
            return
        raw, end, line = following, end + len(following), line + text.count("\n")


def _read_bytes(path: Path) -> Iterator[bytes]:
    try:
        with path.open("rb") as file:
            stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP_MAGIC) else file
            while chunk := stream.read(CHUNK_SIZE):
                yield chunk
    except (OSError, EOFError, zlib.error) as error:
        raise ValueError(f"{path} cannot be read: {error}") from None
