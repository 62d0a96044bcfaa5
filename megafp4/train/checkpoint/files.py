"""A checkpoint's files without Megatron: checking them, and reading one matrix at a time.

The format holds pickles, which Megatron and PyTorch load without restriction. So each is first read here by an
unpickler that knows only plain data.
"""

import io
import json
import pickle
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint import metadata as torch_metadata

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
        self._chunks: dict[tuple[str, tuple[int, ...]], list[Any]] = {}
        for key, shape in self.shapes.items():
            leading = stacked_dimensions(key, len(shape))
            for chunk in self._index.state_dict_metadata[key].chunks:
                self._chunks.setdefault((key, tuple(chunk.offsets[:leading])), []).append(chunk)

    def _refusal(self, name: str, error: object) -> ValueError:
        return ValueError(f"{self.folder / name} holds more than plain data, and is not loaded: {error}")

    def _load(self, name: str, content: bytes) -> Any:
        try:
            return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:
            raise self._refusal(name, "loading it would run code") from None

    def _load_item(self, place: Any) -> Any:
        if getattr(place, "transform_descriptors", None):
            raise self._refusal(place.relative_path, "it asks for a transform")
        with (self.folder / place.relative_path).open("rb") as file:
            file.seek(place.offset)
            return self._load(place.relative_path, file.read(place.length))

    def check_pickles(self, rank: int = 0, ranks: int = 1) -> None:
        """Raise `ValueError` if loading the checkpoint's objects would run code.

        Each of `ranks` processes passes its own `rank`, and checks its share. PyTorch restricts the tensors' pickles by
        itself.
        """
        backends = json.loads((self.folder / "metadata.json").read_bytes())
        if (backends.get("sharded_backend"), backends.get("common_backend", "torch")) != ("torch_dist", "torch"):
            raise self._refusal("metadata.json", "it names another loader")
        if (common := self.folder / "common.pt").exists():
            self._load(common.name, common.read_bytes())
        objects = [place for item, place in self._index.storage_data.items() if item.fqn not in self.shapes]
        for place in objects[rank::ranks]:
            self._load_item(place)

    def indices(self, key: str) -> list[tuple[int, ...]]:
        """Return the places in the stack under `key`, such as each (layer, expert); or () if it is no stack."""
        return sorted(index for stacked, index in self._chunks if stacked == key)

    def read(self, key: str, index: Sequence[int]) -> torch.Tensor:
        """Return the whole tensor at `index` in the stack under `key`, joined from the shards of any layout.

        `index` is one of `indices(key)`, and the result's shape is `shapes[key][len(index):]`.
        """
        entry, skipped = self._index.state_dict_metadata[key], len(index)
        whole = torch.empty(entry.size[skipped:], dtype=entry.properties.dtype)
        for chunk in self._chunks[key, tuple(index)]:
            part = self._load_item(self._index.storage_data[torch_metadata.MetadataIndex(key, chunk.offsets)])
            extents = zip(chunk.offsets[skipped:], chunk.sizes[skipped:], strict=True)
            whole[tuple(slice(start, start + size) for start, size in extents)] = part.view(chunk.sizes[skipped:])
        return whole
