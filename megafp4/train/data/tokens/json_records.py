"""Reads the objects of a JSON file one at a time, whether they are in an array, on a line each or indented."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from megafp4.train.data.tokens.text import MAX_DOCUMENT_CHARACTERS, read_text, too_long

_BETWEEN_RECORDS = re.compile(r"[\s,\ufeff]*")  # files joined with `cat` keep their byte-order marks
_LONGEST_LITERAL = len("-Infinity")


def read_json(path: Path) -> Iterator[tuple[str, Any]]:
    """Yield each record of the file `path` with its place: its line, or its number in an array."""
    decode, chunks = json.JSONDecoder().raw_decode, read_text(path)
    text, start, line = "", 0, 1  # `text[start]` is on that line
    items: int | None = None  # how many of the open array's have been read

    def read_on() -> bool:
        # What is held doubles, so a long record is parsed a few times, and not once for each chunk.
        nonlocal text, start
        parts = [text[start:]]
        missing = min(len(parts[0]), MAX_DOCUMENT_CHARACTERS - len(parts[0]))
        while missing >= 0 and (chunk := next(chunks, "")):
            parts.append(chunk)
            missing -= len(chunk)
        text, start = "".join(parts), 0
        return len(parts) > 1

    while start < len(text) or read_on():
        place = f"{path}, line {line}" if items is None else f"{path}, item {items + 1}"
        if (between := _BETWEEN_RECORDS.match(text, start)) and between[0]:
            stop = between.end()
        elif text[start] == ("[" if items is None else "]"):
            stop, items = start + 1, 0 if items is None else None
        else:
            try:
                record, stop = decode(text, start)
            except json.JSONDecodeError as error:
                fault_line = line + text.count("\n", start, error.pos)
                if error.msg.startswith("Unterminated") or len(text) - error.pos <= _LONGEST_LITERAL:
                    if len(text) - start > MAX_DOCUMENT_CHARACTERS:
                        raise too_long(place) from None
                    if read_on():
                        continue
                place = f"{path}, after item {items}" if items else place
                fault, excerpt = error.msg.removesuffix(" at"), error.doc[max(0, error.pos - 20) : error.pos + 20]
                raise ValueError(f"{place}: not JSON ({fault} at line {fault_line}, near {excerpt!r})") from None
            except (ValueError, RecursionError) as error:
                raise ValueError(f"{place}: cannot be parsed ({error})") from None
            yield place, record
            items = None if items is None else items + 1
        line += text.count("\n", start, stop)
        start = stop
    if items is not None:
        raise ValueError(f"{path}, after item {items}: not JSON (the array has no end, so the file may be cut short)")
