"""Reading back what offline wandb has written."""

import json
import struct

from wandb.proto.wandb_internal_pb2 import Record


def _read_file(path):
    """The rows in a .wandb file: a LevelDB log of protobuf records, in blocks of 32 KiB after a 7-byte header."""
    data, position, payload, rows = path.read_bytes(), 7, b"", []
    while position + 7 <= len(data):
        if 0 < (left_in_block := -position % 32768) < 7:
            position += left_in_block
            continue
        _, length, kind = struct.unpack_from("<IHB", data, position)
        payload += data[position + 7 : position + 7 + length]
        position += 7 + length
        if kind in (1, 4):  # a whole record, or the last piece of one
            if items := Record.FromString(payload).history.item:
                rows.append({item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items})
            payload = b""
    return rows


def read_wandb_history(folder):
    """The rows of every file that `wandb sync` would upload from the run `folder`, oldest first."""
    return [row for path in sorted(folder.glob("wandb/offline-run-*/*.wandb")) for row in _read_file(path)]
