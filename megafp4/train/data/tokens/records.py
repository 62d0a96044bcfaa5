"""Reads the records of JSON, CSV, Parquet and Arrow files, one at a time."""

import io
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from megafp4.train.config.schema import DataConfig
from megafp4.train.data.tokens.csv_records import read_csv
from megafp4.train.data.tokens.formats import find_field
from megafp4.train.data.tokens.json_records import read_json
from megafp4.train.data.tokens.text import decompressed

#: Each record with its place (the file, and the line or row) for error messages.
Records = Iterator[tuple[str, Any]]

_ROWS_AT_ONCE = 256


def read_records(path: Path, format: str, config: DataConfig) -> Records:
    """Yield the records of the file `path`, whose `format` is from `format_of` and is not "text"."""
    if format in ("csv", "tsv"):
        return read_csv(path, config, is_quoted=format == "csv")
    return read_json(path) if format == "json" else _read_columns(path, format, config.text_field)


def _read_columns(path: Path, format: str, text_field: str) -> Records:
    import pyarrow

    def wanted(names: list[str]) -> list[str]:
        if not (found := find_field(names, text_field)) and "messages" not in names:
            raise ValueError(f"it has no column {text_field!r}, only {', '.join(names)} (see data.text_field)")
        return [name for name in names if name in (found, "messages", "tools", "chat_template_kwargs")]

    number = 0
    try:
        for batch in _batches(path, format, wanted):
            for start in range(0, len(batch), _ROWS_AT_ONCE):
                for row in batch.slice(start, _ROWS_AT_ONCE).to_pylist():
                    number += 1
                    yield f"{path}, row {number}", {name: _without_nulls(value) for name, value in row.items()}
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise ValueError(f"{path} cannot be read as {format.title()}: {error}") from None


def _batches(path: Path, format: str, wanted: Callable[[list[str]], list[str]]) -> Iterator[Any]:
    """Yield batches of rows, with the columns that `wanted` picks from the names of all."""
    from pyarrow import ipc, parquet

    with decompressed(path) as stream:
        if format == "parquet":
            file = parquet.ParquetFile(stream, buffer_size=io.DEFAULT_BUFFER_SIZE, pre_buffer=False)
            yield from file.iter_batches(_ROWS_AT_ONCE, columns=wanted(file.schema_arrow.names))
        elif stream.peek(6).startswith(b"ARROW1"):
            file = ipc.open_file(stream)
            yield from (file.get_batch(n).select(wanted(file.schema.names)) for n in range(file.num_record_batches))
        else:  # the form that the `datasets` library saves
            yield from (batch.select(wanted(batch.schema.names)) for batch in ipc.open_stream(stream))


def _without_nulls(value: Any) -> Any:
    """Drop the keys that Arrow fills with null, so that a chat template does not take a message for a tool call."""
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return [_without_nulls(each) for each in value] if isinstance(value, list) else value
