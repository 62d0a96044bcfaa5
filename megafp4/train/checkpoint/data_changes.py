"""Keeps a run from going on with other data than it had, unless its user has asked for that."""

import dataclasses
import os
import zlib
from collections.abc import Iterable
from pathlib import Path

from megafp4.train.checkpoint.manifest import Manifest, Progress
from megafp4.train.config.schema import Config

# The most that is read of all files together, at each start. Of more, it is spread evenly over them in pieces.
_MOST_BYTES, _PIECE_BYTES = 2**28, 2**16
_SAME_TOKENS_WITH_ANY = ("cache_dir", "document_masks")


def files_checksum(files: Iterable[Path]) -> int:
    """Return a checksum of the sizes and the contents of `files`, which is never 0. Names and times do not count."""
    sizes = {path: path.stat().st_size for path in files}
    stride, checksum = _PIECE_BYTES * -(-sum(sizes.values()) // _MOST_BYTES), 0
    for path, size in sizes.items():
        checksum = zlib.crc32(str(size).encode(), checksum)
        with path.open("rb") as file:
            for start in range(0, size, stride or 1):
                checksum = zlib.crc32(os.pread(file.fileno(), _PIECE_BYTES, start), checksum)
    return checksum + 1


def has_other_data(saved: Manifest, now: Progress, config: Config) -> bool:
    """Return whether the data of `now` is not that of the `saved` checkpoint. If no setting says so, raise instead."""
    then = saved.progress
    if then.data_fingerprint == now.data_fingerprint and then.files_checksum in (0, now.files_checksum):
        return False
    settings = {
        key: value for key, value in dataclasses.asdict(config.data).items() if key not in _SAME_TOKENS_WITH_ANY
    }
    number = now.data_fingerprint ^ now.files_checksum
    if config.run.accept_data != number and all(saved.settings["data"].get(key) == settings[key] for key in settings):
        raise ValueError(
            f"the corpus's files or its tokenizer have changed since step {then.step}, so text would come in another "
            "order, and held-out text could be trained on: restore them, choose another run.dir, or go on with the new "
            f"data by adding run.accept_data={number}"
        )
    return True
