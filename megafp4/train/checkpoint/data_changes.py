"""Keeps a run from going on with other data than it had, unless its user has asked for that."""

import dataclasses
import os
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from megafp4.train.checkpoint.manifest import Manifest, TrainingState
from megafp4.train.config.schema import Config, DataConfig

# The most that is read of all files together, at each start. Of more, it is spread evenly over them in pieces.
_MOST_BYTES, _PIECE_BYTES = 2**28, 2**16


def files_checksum(files: Iterable[Path]) -> int:
    """Return a checksum of the sizes and the contents of `files`, which is never 0. Names and times do not count."""
    sizes = {path: path.stat().st_size for path in files}
    stride, checksum, start = _PIECE_BYTES * -(-sum(sizes.values()) // _MOST_BYTES), 0, 0
    for path, size in sizes.items():
        checksum = zlib.crc32(str(size).encode(), checksum)
        # The pieces lie as if the files were joined, so that many small ones are sampled too.
        for first in range(-(start % stride), size, stride) if size else ():
            if first + _PIECE_BYTES > 0:
                with path.open("rb") as file:
                    piece = os.pread(file.fileno(), _PIECE_BYTES + min(first, 0), max(first, 0))
                checksum = zlib.crc32(piece, checksum)
        start += size
    return checksum + 1


def _choices(data: DataConfig) -> DataConfig:
    """Return the settings that choose a run's tokens, with each path spelled in one way."""

    def real(path: Any) -> Any:
        return os.path.realpath(os.path.expanduser(path)) if isinstance(path, str) else path

    paths = {key: real(getattr(data, key)) for key in ("path", "validation_path", "tokenizer")}
    blend = data.blend and [real(each) for each in data.blend]
    return dataclasses.replace(data, cache_dir=None, document_masks=False, blend=blend, **paths)


def has_other_data(saved: Manifest, now: TrainingState, config: Config) -> bool:
    """Return whether the data of `now` is not that of the `saved` checkpoint. If no setting says so, raise instead."""
    then = saved.progress
    if then.data_fingerprint == now.data_fingerprint and then.files_checksum in (0, now.files_checksum):
        return False
    number = now.data_fingerprint ^ now.files_checksum
    if config.run.accept_data != number and _choices(DataConfig(**saved.settings["data"])) == _choices(config.data):
        raise ValueError(
            f"the corpus's files or its tokenizer have changed since step {then.step}, so text would come in another "
            "order, and held-out text could be trained on: restore them, choose another run.dir, or go on with the new "
            f"data by adding run.accept_data={number}"
        )
    return True
