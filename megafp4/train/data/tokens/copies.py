"""Refuses a corpus that holds the same data in two files, such as a.jsonl beside a.jsonl.gz."""

import hashlib
import itertools
from pathlib import Path

from megafp4.train.config.schema import DataConfig
from megafp4.train.data.tokens.formats import find_field, format_of, uncompressed_name
from megafp4.train.data.tokens.records import read_records
from megafp4.train.data.tokens.text import CHUNK_SIZE, read_text

_RECORDS_TO_COMPARE = 3


def refuse_copies(files: list[Path], config: DataConfig) -> None:
    """Raise `ValueError` if two of `files` begin with the same data, whatever their formats are."""
    by_beginning: dict[bytes, Path] = {}
    for path in files:
        if beginning := _beginning(path, config):
            digest = hashlib.sha256(beginning.encode(errors="replace")).digest()
            if (first := by_beginning.setdefault(digest, path)) != path:
                raise ValueError(
                    f"{first} and {path} begin with the same data, which would be trained on twice: remove one, "
                    "name the files with a glob in data.path, or set data.every_file=true"
                )


def _beginning(path: Path, config: DataConfig) -> str:
    if (format := format_of(path, config)) == "text":
        text = next(read_text(path), "")
        # Short files are often equal, as in a tree of source code. So those count only as a.txt beside a.txt.gz.
        return f"{path.with_name(uncompressed_name(path))}: {text}" if 0 < len(text) < CHUNK_SIZE else text
    records = itertools.islice(read_records(path, format, config), _RECORDS_TO_COMPARE)
    objects = (record for _, record in records if isinstance(record, dict))
    contents = (each.get(find_field(each, config.text_field)) or each.get("messages") for each in objects)
    return "\n".join(map(str, filter(None, contents)))
