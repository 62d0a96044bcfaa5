"""Finds where wandb's files of a run stop, and mends those that a kill has cut short. wandb has no call for either."""

import json
import os
import struct
from pathlib import Path

# A .wandb file is a LevelDB log of protobuf records: blocks of fragments, after a header.
_HEADER = b":W&B\xe1\xbe\0"
_BLOCK = 32768
_FRAGMENT = struct.Struct("<4xHB")  # a checksum, the length and the kind
_WHOLE, _FIRST, _MIDDLE, _LAST = range(1, 5)


def first_step_not_on_disk(folder: Path, run_id: str | None) -> int:
    """Return the step after the last that wandb's files in `folder` hold of the run `run_id`, or 0 if they hold none.

    Files without a step are renamed, so that they are not synced beside the others.
    """
    steps = [-1]
    for path in [*folder.glob(f"offline-run-*-{run_id}"), *folder.glob(f"run-*-{run_id}")]:
        file = path / f"run-{run_id}.wandb"
        if (step := _mend_and_find_last_step(file) if file.exists() else None) is None:
            path.rename(path.with_name(f"superseded-{path.name}"))
        else:
            steps.append(step)
    return max(steps) + 1


def _mend_and_find_last_step(path: Path) -> int | None:
    from wandb.proto.wandb_internal_pb2 import Record  # type: ignore[attr-defined]

    with path.open("r+b") as file:
        records = _whole_records(file.fileno()) if file.read(len(_HEADER)) == _HEADER else []
        if records and (end := sum(records[-1][-1])) < path.stat().st_size:
            file.truncate(end)  # `wandb sync` would stop at the torn record, and leave the run's later files out
        for fragments in reversed(records):
            record = Record.FromString(b"".join(os.pread(file.fileno(), length, start) for start, length in fragments))
            for item in record.history.item:
                if "_step" in (item.key, *item.nested_key):
                    return json.loads(item.value_json)
    return None


def _whole_records(descriptor: int) -> list[list[tuple[int, int]]]:
    """Return the start and the length of each fragment of each record that was written to its end."""
    records: list[list[tuple[int, int]]] = []
    fragments: list[tuple[int, int]] = []
    position, size = len(_HEADER), os.fstat(descriptor).st_size
    while True:
        if (left_in_block := -position % _BLOCK) < _FRAGMENT.size:
            position += left_in_block
        if (start := position + _FRAGMENT.size) > size:
            return records
        length, kind = _FRAGMENT.unpack(os.pread(descriptor, _FRAGMENT.size, position))
        if kind not in (_WHOLE, _FIRST, _MIDDLE, _LAST) or (position := start + length) > size:
            return records
        fragments.append((start, length))
        if kind in (_WHOLE, _LAST):
            records.append(fragments)
            fragments = []
