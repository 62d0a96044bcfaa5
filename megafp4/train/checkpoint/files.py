"""A checkpoint's files without Megatron: checking them, and reading any part of a tensor.

The format holds pickles, which Megatron and PyTorch load without restriction. So they are read here, by an
unpickler that knows only plain data.
"""

import collections
import io
import itertools
import pickle
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.distributed.checkpoint import metadata as torch_metadata

from megafp4.parallel.shards import overlap
from megafp4.train.checkpoint.keys import stacked_dimensions
from megafp4.train.checkpoint.manifest import DamagedCheckpoint, Manifest

_INDEX = ".metadata"
_PLAIN_DATA = {
    "torch.distributed.checkpoint.metadata": {
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorStorageMetadata",
        "BytesStorageMetadata",
        "ChunkStorageMetadata",
        "TensorProperties",
        "_MEM_FORMAT_ENCODING",
    },
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.planner": {"SavePlan", "WriteItem", "WriteItemType", "TensorWriteData"},
    "torch.serialization": {"_get_layout"},
    "torch": {"Size", "float32", "bfloat16"},
    "pathlib": {"PosixPath"},
    "pathlib._local": {"PosixPath"},
}


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _PLAIN_DATA.get(module, ()):
            raise pickle.UnpicklingError(f"it refers to {module}.{name}")
        return super().find_class(module, name)


def size_and_checksum(path: Path) -> list[int]:
    """Return the size in bytes and the CRC-32 of the file `path`, as a manifest stores them."""
    size = checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(2**24):
            size, checksum = size + len(chunk), zlib.crc32(chunk, checksum)
    return [size, checksum]


def check_contents(folder: Path, manifest: Manifest, rank: int = 0, ranks: int = 1) -> None:
    """Raise `DamagedCheckpoint` if a file of the checkpoint `folder` is not as its `manifest` describes it.

    To split the work, each of `ranks` processes passes its own `rank`, and checks only its share of the files.
    """
    for name, (size, checksum) in sorted(manifest.files.items())[rank::ranks]:
        if not (folder / name).is_file():
            raise DamagedCheckpoint(folder, f"{name} is missing")
        found_size, found_checksum = size_and_checksum(folder / name)
        if found_size != size:
            raise DamagedCheckpoint(folder, f"{name} has {found_size} bytes, not {size}")
        if found_checksum != checksum:
            raise DamagedCheckpoint(folder, f"the checksum of {name} is wrong")


class CheckpointFiles:
    """A reader of the checkpoint in `folder` that needs no process group, and runs no code from its pickles.

    Attributes:
        shapes: The shape of the tensor under each key. One key may stack layers, experts or both: see `keys`.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            self._index = _PlainUnpickler(io.BytesIO((folder / _INDEX).read_bytes())).load()
        except pickle.UnpicklingError as error:
            raise self._refusal(_INDEX, error) from None
        self.shapes: dict[str, torch.Size] = {
            key: entry.size
            for key, entry in self._index.state_dict_metadata.items()
            if isinstance(entry, torch_metadata.TensorStorageMetadata)
        }
        self._extents: dict[str, np.ndarray] = {}
        # A chunk may hold many experts, and an export alternates between their two linears.
        self._recent_reads: collections.deque[dict[Any, torch.Tensor]] = collections.deque(maxlen=2)

    def _refusal(self, name: str, error: object) -> ValueError:
        return ValueError(f"{self.folder / name} holds more than plain data, and is not loaded: {error}")

    def _load_chunk(self, place: Any) -> torch.Tensor:
        if getattr(place, "transform_descriptors", None):
            raise self._refusal(place.relative_path, "it asks for a transform")
        with (self.folder / place.relative_path).open("rb") as file:
            file.seek(place.offset)
            try:
                return torch.load(io.BytesIO(file.read(place.length)), map_location="cpu", weights_only=True)
            except pickle.UnpicklingError:
                raise self._refusal(place.relative_path, "loading it would run code") from None

    def indices(self, key: str) -> list[tuple[int, ...]]:
        """Return the places in the stack under `key`, such as each (layer, expert); or () if it is no stack."""
        shape = self.shapes[key]
        return list(itertools.product(*map(range, shape[: stacked_dimensions(key, len(shape))])))

    def read(self, key: str, index: Sequence[int]) -> torch.Tensor:
        """Return the whole tensor at `index` in the stack under `key`, joined from the shards of any layout.

        `index` is one of `indices(key)`, and the result's shape is `shapes[key][len(index):]`.
        """
        entry = self._index.state_dict_metadata[key]
        whole = torch.empty(entry.size[len(index) :], dtype=entry.properties.dtype)
        self.read_into(whole[(None,) * len(index)], key, (*index, *[0] * whole.dim()))
        return whole

    def read_into(self, target: torch.Tensor, key: str, corner: Sequence[int]) -> None:
        """Fill `target` with the part of the tensor under `key` that starts at `corner`; past its end, with zeros."""
        chunks = self._index.state_dict_metadata[key].chunks
        if key not in self._extents:
            self._extents[key] = np.array([(chunk.offsets, chunk.sizes) for chunk in chunks]).transpose(1, 0, 2)
        starts, sizes = self._extents[key]
        meets = ((starts < np.add(corner, target.shape)) & (starts + sizes > corner)).all(axis=1)
        known, loaded = collections.ChainMap(*self._recent_reads), {}
        target.zero_()
        for chunk in (chunks[number] for number in np.flatnonzero(meets)):
            item = torch_metadata.MetadataIndex(key, chunk.offsets)
            loaded[item] = known[item] if item in known else self._load_chunk(self._index.storage_data[item])
            if common := overlap(corner, target.shape, chunk.offsets, chunk.sizes):
                target[common[0]].copy_(loaded[item].view(chunk.sizes)[common[1]])
        self._recent_reads.append(loaded)
