"""Reads the records of JSON, CSV, Parquet and Arrow files, one at a time."""

import csv
import io
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from megafp4.train.data.tokens.formats import DELIMITERS, uncompressed_name
from megafp4.train.data.tokens.text import MAX_DOCUMENT_CHARACTERS, decompressed, read_lines, read_text

#: Each record with its place (the file, and the line or row) for error messages.
Records = Iterator[tuple[str, Any]]

_ROWS_AT_ONCE = 256


def read_records(path: Path, format: str, text_field: str) -> Records:
    """Yield the records of the file `path`, whose `format` is from `format_of` and is not "text"."""
    if format in ("csv", "tsv"):
        return _read_table(path, text_field, is_quoted=format == "csv")
    if format != "json":
        return _read_columns(path, format, text_field)
    is_array = next(read_text(path), "").lstrip().startswith("[")
    return _read_json_array(path) if is_array else _read_json_lines(path)


def _read_json_lines(path: Path) -> Records:
    for number, line in enumerate(read_lines(path), start=1):
        # Files joined with `cat` keep their byte-order marks.
        line, place = line.removeprefix("\ufeff"), f"{path}, line {number}"
        if not line.strip():
            continue
        try:
            yield place, json.loads(line.rstrip("\n"))
        except json.JSONDecodeError as error:
            raise ValueError(
                f"{place}: not JSON ({error.msg}, column {error.colno}); each line must hold one whole object"
            ) from None
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{place}: cannot be parsed ({error})") from None


def _read_json_array(path: Path) -> Records:
    import ijson

    source, number = ijson.from_iter(chunk.encode() for chunk in read_text(path)), 0
    try:
        for number, record in enumerate(ijson.items(source, "item", multiple_values=True, use_float=True), start=1):
            yield f"{path}, item {number}", record
    except (ijson.JSONError, UnicodeError) as error:
        raise ValueError(f"{path}, after item {number}: not JSON ({str(error).splitlines()[0]})") from None


def _read_table(path: Path, text_field: str, is_quoted: bool) -> Records:
    csv.field_size_limit(MAX_DOCUMENT_CHARACTERS)
    lines = (line.removeprefix("\ufeff") for line in read_lines(path))
    if not (first := next(lines, "")):
        return
    delimiters = "\t" * (".tsv" in uncompressed_name(path)) + DELIMITERS if is_quoted else "\t"
    fitting = (each for each in delimiters if text_field in _names(next(csv.reader([first], delimiter=each))))
    if (delimiter := next(fitting, None)) is None:
        raise ValueError(
            f"{path}, line 1: no column {text_field!r} in {first.strip()!r:.200}. "
            "Set data.text_field, or data.format=text to train on the file as it stands"
        )
    advice = ". If quotes mean nothing in this file, set data.format=tsv" * (delimiter == "\t")
    quoting: Any = csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE
    rows = csv.reader(itertools.chain([first], lines), delimiter=delimiter, quoting=quoting, strict=True)
    try:
        header = _names(next(rows))
        for row in (row for row in rows if "".join(row).strip()):
            place = f"{path}, line {rows.line_num}"
            if any(row[len(header) :]) or len(row) < len(header):
                raise ValueError(
                    f"{place}: {len(row)} fields under a header of {len(header)}; "
                    f"a text with {delimiter!r} or a newline in it must be in double quotes{advice}"
                )
            if advice and _spans_whole_rows(row):
                raise ValueError(f"{place}: a quoted text runs over what look like whole rows{advice}")
            if _names(row) != header:  # files joined with `cat` repeat it
                yield place, dict(zip(header, row, strict=False))
    except csv.Error as error:
        raise ValueError(f"{path}, line {rows.line_num}: not CSV ({error}){advice}") from None


def _names(header: list[str]) -> list[str]:
    return [name.strip() for name in header]


def _spans_whole_rows(row: list[str]) -> bool:
    lines = "\t".join(row).split("\n")
    return len(lines) > 1 and len(row) > 1 and all(line.count("\t") == len(row) - 1 for line in lines)


def _read_columns(path: Path, format: str, text_field: str) -> Records:
    import pyarrow

    wanted, number = (text_field, "messages", "tools", "chat_template_kwargs"), 0
    try:
        for names, batch in _batches(path, format, wanted):
            if text_field not in names and "messages" not in names:
                raise ValueError(f"{path} has no column {text_field!r}, only {', '.join(names)} (see data.text_field)")
            for start in range(0, len(batch), _ROWS_AT_ONCE):
                rows = batch.select([name for name in wanted if name in names]).slice(start, _ROWS_AT_ONCE)
                for row in rows.to_pylist():
                    number += 1
                    yield f"{path}, row {number}", _without_nulls(row)
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise ValueError(f"{path} cannot be read as {format.title()}: {error}") from None


def _batches(path: Path, format: str, wanted: tuple[str, ...]) -> Iterator[tuple[list[str], Any]]:
    """Yield the names of all columns, and a batch of rows that has at least the `wanted` ones among them."""
    from pyarrow import ipc, parquet

    with decompressed(path) as stream:
        if format == "parquet":
            file = parquet.ParquetFile(stream, buffer_size=io.DEFAULT_BUFFER_SIZE, pre_buffer=False)
            names = file.schema_arrow.names
            columns = [name for name in wanted if name in names] or names[:1]
            yield from ((names, batch) for batch in file.iter_batches(_ROWS_AT_ONCE, columns=columns))
        elif stream.peek(6).startswith(b"ARROW1"):
            file = ipc.open_file(stream)
            yield from ((file.schema.names, file.get_batch(index)) for index in range(file.num_record_batches))
        else:  # the form that the `datasets` library saves
            yield from ((batch.schema.names, batch) for batch in ipc.open_stream(stream))


def _without_nulls(value: Any) -> Any:
    """Drop the keys that Arrow fills with null, so that a chat template does not take a message for a tool call."""
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return [_without_nulls(each) for each in value] if isinstance(value, list) else value
