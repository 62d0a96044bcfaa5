"""Maps Megatron's .bin/.idx pairs.

Megatron's own reader checks with assertions, and takes a truncated .bin until a read reaches its end.
"""

import struct
from pathlib import Path

import numpy as np

from megafp4.train.data.tokens.boundaries import FromIndex
from megafp4.train.data.tokens.token_file import TokenFile

# Magic, version, dtype code, sequences, document boundaries. Then come the sequences' int32 lengths, their int64 byte
# offsets, and the int64 boundaries.
_HEADER = struct.Struct("<9sQBQQ")
_MAGIC = b"MMIDIDX\0\0"
_INTEGER_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}


def find_pair(source: Path) -> tuple[Path, Path] | None:
    """Return the .bin and the .idx that `source` names, by either's name or by their prefix.

    Return None if it names something else, and raise `ValueError` if only one of the two exists.
    """
    by_name = source.suffix.lower() in (".bin", ".idx") and source.is_file()
    if source.exists() and not by_name:
        return None
    prefix = source.with_suffix("") if by_name else source
    data, index = _with_extension(prefix, ".bin"), _with_extension(prefix, ".idx")
    if data and index:
        return data, index
    if found := data or index:
        raise ValueError(f"data.path: {found} has no {prefix.name}{'.idx' if data else '.bin'} beside it")
    return None


def open_pair(data: Path, index: Path, vocab_size: int) -> TokenFile:
    """Return the tokens of the .bin file `data`, checked against its .idx file `index` and against `vocab_size`.

    The sequences lie end to end in the .bin, so the index gives only their type, their total length, and where
    documents start.
    """
    dtype, expected = _read_index(index)
    size = data.stat().st_size
    if size != expected:
        problem = "is truncated" if size < expected else "does not match its index"
        raise ValueError(f"{data} {problem}: it ends at byte {size}, and {index.name} describes {expected} bytes")
    return TokenFile(data, dtype, size // dtype.itemsize, vocab_size, _map_boundaries(index))


def _map_boundaries(index: Path) -> FromIndex:
    content = np.memmap(index, np.uint8, "r")
    *_, sequences, boundaries = _HEADER.unpack_from(content.data)
    byte_offsets = np.frombuffer(content, "<i8", sequences, _HEADER.size + 4 * sequences)
    return FromIndex(byte_offsets, np.frombuffer(content, "<i8", boundaries, _HEADER.size + 12 * sequences))


def _with_extension(prefix: Path, extension: str) -> Path | None:
    paths = (Path(f"{prefix}{spelling}") for spelling in (extension, extension.upper()))
    return next((path for path in paths if path.is_file()), None)


def _read_index(path: Path) -> tuple[np.dtype, int]:
    """Return the tokens' type, and the size in bytes that the .bin must have."""
    with path.open("rb") as file:

        def integer(offset: int, size: int) -> int:
            file.seek(_HEADER.size + offset)
            return int.from_bytes(file.read(size), "little", signed=True)

        header = file.read(_HEADER.size)
        if len(header) < _HEADER.size or not header.startswith(_MAGIC):
            raise ValueError(f"{path} is not a Megatron index: it lacks the MMIDIDX header")
        _, version, code, sequences, boundaries = _HEADER.unpack(header)
        if version != 1:
            raise ValueError(f"{path} has index version {version}, and only version 1 is known")
        if code not in _INTEGER_DTYPES:
            raise ValueError(f"{path} has dtype code {code}, which is not an integer type")
        dtype = np.dtype(_INTEGER_DTYPES[code])

        size, expected = path.stat().st_size, _HEADER.size + 12 * sequences + 8 * boundaries
        if sequences and size == expected + sequences:
            raise ValueError(f"{path} is a multimodal index, and only text is supported")
        if size != expected:
            raise ValueError(f"{path} is truncated or damaged: it ends at byte {size}, and its header says {expected}")
        if not sequences:
            return dtype, 0
        first_offset, last_offset = integer(4 * sequences, 8), integer(12 * sequences - 8, 8)
        last_length = integer(4 * sequences - 4, 4)
        if first_offset != 0 or min(last_offset, last_length) < 0 or last_offset % dtype.itemsize:
            raise ValueError(f"{path} is damaged: its sequences do not lie end to end from byte 0")
        return dtype, last_offset + last_length * dtype.itemsize
