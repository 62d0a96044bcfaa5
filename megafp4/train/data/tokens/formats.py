"""Tells a file's format, so that records are never trained on as raw text."""

import re
from collections.abc import Collection
from pathlib import Path

from megafp4.train.config.schema import DataConfig
from megafp4.train.data.tokens.text import decompressed, read_text

COMPRESSIONS = (".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd")
DELIMITERS = ",\t;|"

_BY_EXTENSION = {
    **dict.fromkeys((".jsonl", ".ndjson", ".jl", ".jsonlines", ".json"), "json"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".arrow", ".feather"), "arrow"),
}
_BY_FIRST_BYTES = {b"PAR1\x15": "parquet", b"ARROW1\0": "arrow", b"\xff\xff\xff\xff": "arrow"}
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
_FIRST_RECORD = 1000  # characters
_SHARD_NUMBER = re.compile(r"[-.](part-?)?\d+(-of-\d+)?$")
# An object whose first key is on the line of its brace, or an array of objects.
_JSON_START = re.compile(r'\s*(\{ *|\[\s*\{\s*)"[^"\n]*"\s*:')


def uncompressed_name(path: Path) -> str:
    """Return the name of `path` in lower case, without the extension of a compression."""
    return (path.stem if path.suffix.lower() in COMPRESSIONS else path.name).lower()


def named_format(path: Path) -> str | None:
    """Return the format of records that the name of `path` promises, as "c.jsonl.00.gz" does, or None."""
    return _BY_EXTENSION.get(Path(_SHARD_NUMBER.sub("", uncompressed_name(path))).suffix)


def find_field(names: Collection[str], wanted: str) -> str | None:
    """Return `wanted` if it is among `names`, or else the one name that differs only in case and spaces, or None."""
    if wanted in names:
        return wanted
    alike = [name for name in names if name.strip().casefold() == wanted.casefold()]
    return alike[0] if len(alike) == 1 else None


def format_of(path: Path, config: DataConfig) -> str:
    """Return "text", "json", "csv", "tsv", "parquet" or "arrow" for the file `path`.

    `config.format` decides, or else the file's name, or else how the file begins.
    """
    with decompressed(path) as stream:
        start = stream.read(len(_LFS_POINTER))
    if start == _LFS_POINTER:
        raise ValueError(f"{path} is a Git LFS pointer, and not the data: fetch that with `git lfs pull`")
    if config.format != "auto":
        return config.format
    binary = (name for first_bytes, name in _BY_FIRST_BYTES.items() if start.startswith(first_bytes))
    if found := next(binary, None) or named_format(path):
        return found
    text = next(read_text(path), "")
    if _JSON_START.match(text) or (text.startswith("{") and f'"{config.text_field}":' in text[:_FIRST_RECORD]):
        return "json"
    if _is_header(text.lstrip("\n").partition("\n")[0], config.text_field):
        raise ValueError(
            f"{path} begins like a table with the column {config.text_field!r}: "
            "set data.format=csv to read that column, or data.format=text to train on the file as it stands"
        )
    return "text"


def _is_header(line: str, text_field: str) -> bool:
    # A sentence has a space after its commas.
    names = [name.strip('"') for name in re.split(f"[{DELIMITERS}]", line)]
    has_field = text_field in names or (len(names) > 1 and find_field(names, text_field) is not None)
    return has_field and not any(name.startswith(" ") for name in names)
