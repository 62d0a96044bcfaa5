"""Reads the rows of a table whose fields are parted by commas, tabs, semicolons or bars."""

import csv
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from megafp4.train.config.schema import DataConfig
from megafp4.train.data.tokens.formats import DELIMITERS, find_field, uncompressed_name
from megafp4.train.data.tokens.text import MAX_DOCUMENT_CHARACTERS, read_lines

_LINES_TO_SEARCH = 32  # for the header


def read_csv(path: Path, config: DataConfig, is_quoted: bool) -> Iterator[tuple[str, Any]]:
    """Yield the text of each row of the file `path` as a record, with its place."""
    csv.field_size_limit(MAX_DOCUMENT_CHARACTERS)
    lines = (line.removeprefix("\ufeff") for line in read_lines(path))
    opening = list(itertools.islice(lines, _LINES_TO_SEARCH))
    if not "".join(opening).strip():
        return
    delimiters = "\t" * (".tsv" in uncompressed_name(path)) + DELIMITERS if is_quoted else "\t"
    above, delimiter = _find_header(path, opening, delimiters, config.text_field)
    cells = _cells(opening[above], delimiter)
    header = _names(cells)
    column = header.index(find_field(header, config.text_field) or "")
    if header.count(header[column]) > 1:
        raise ValueError(f"{path}, line {above + 1}: two columns are called {header[column]!r}; rename one")
    advice = ". If quotes mean nothing in this file, set data.format=tsv" * (delimiter == "\t")
    dialect: dict[str, Any] = {"delimiter": delimiter, "quoting": csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE}
    skips_spaces, header_has_spaces = is_quoted and config.version > 1, f"{delimiter} " in opening[above]
    table, again = itertools.tee(itertools.chain(opening[above:], lines))
    rows, lines_read = csv.reader(table, strict=True, skipinitialspace=skips_spaces, **dialect), 0
    try:
        for row in rows:
            own_lines, lines_read = list(itertools.islice(again, rows.line_num - lines_read)), rows.line_num
            # A header comes again where files were joined with `cat`. A table of one column quotes an empty text.
            if _names(row) == header or not ((row == [""] and '"' in own_lines[0]) or "".join(row).strip()):
                continue
            place = f"{path}, line {above + rows.line_num}"
            if any(row[len(cells) :]) or len(row) < len(header):
                raise ValueError(
                    f"{place}: {len(row)} fields under a header of {len(header)}; "
                    f"a text with {delimiter!r} or a newline in it must be in double quotes{advice}"
                )
            if advice and _spans_whole_rows(row):
                raise ValueError(f"{place}: a quoted text runs over what look like whole rows{advice}")
            if skips_spaces and not header_has_spaces:
                # Programs write an indented text without quotes. Only a space before a quote is surely no part of it.
                exact = next(csv.reader(own_lines, **dialect))
                if [field.lstrip(" ") for field in exact] == [field.lstrip(" ") for field in row]:
                    row = exact
            yield place, {config.text_field: row[column]}
    except csv.Error as error:
        raise ValueError(f"{path}, line {above + rows.line_num}: not CSV ({error}){advice}") from None


def _find_header(path: Path, lines: list[str], delimiters: str, text_field: str) -> tuple[int, str]:
    """Return the number of `lines` above the header, and the delimiter."""
    for above, delimiter in itertools.product(range(len(lines)), delimiters):
        if find_field(header := _names(_cells(lines[above], delimiter)), text_field):
            # A title or a note is narrower than the table. A row as wide as it is data, or the real header.
            titles = (line for line in lines[:above] if not line.startswith(("#", "sep=")))
            if all(sum(map(bool, _names(_cells(title, delimiter)))) < len(header) for title in titles):
                return above, delimiter
    number, first = next((number, line) for number, line in enumerate(lines, start=1) if line.strip())
    raise ValueError(
        f"{path}, line {number}: no column {text_field!r} in {first.strip()!r:.200}. "
        "Set data.text_field, or data.format=text to train on the file as it stands"
    )


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))


def _names(row: list[str]) -> list[str]:
    """Return the fields of `row` without spaces around them, and without the empty ones at its end."""
    names = [name.strip() for name in row]
    while names and not names[-1]:
        names.pop()
    return names


def _spans_whole_rows(row: list[str]) -> bool:
    lines = "\t".join(row).split("\n")
    return len(lines) > 1 and len(row) > 1 and all(line.count("\t") == len(row) - 1 for line in lines)
