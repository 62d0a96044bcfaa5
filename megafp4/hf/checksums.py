"""A CRC-32 of each tensor in a safetensors file's metadata, which every other reader ignores."""

from __future__ import annotations

import json
import zlib
from collections.abc import Mapping
from pathlib import Path

import safetensors
import safetensors.torch
import torch

from megafp4.hf.formats import FORMAT_VERSION, VERSION_KEY

#: In a file's metadata, its tensors' checksums. In the index's, one checksum of each file's list of those.
CHECKSUMS_KEY = "megafp4_crc32"


def _checksum(tensor: torch.Tensor) -> int:
    described = zlib.crc32(f"{tensor.dtype}{list(tensor.shape)}".encode())
    return zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data, described)


def save_tensors(tensors: Mapping[str, torch.Tensor], path: Path) -> int:
    """Write contiguous CPU `tensors` to the safetensors file `path`, and return the file's own checksum."""
    listed = json.dumps({name: _checksum(tensor) for name, tensor in tensors.items()})
    try:
        metadata = {"format": "pt", VERSION_KEY: str(FORMAT_VERSION), CHECKSUMS_KEY: listed}
        safetensors.torch.save_file(dict(tensors), path, metadata)
    except safetensors.SafetensorError as error:
        raise OSError(f"cannot write to {path.parent.parent}: {error}") from None
    return zlib.crc32(listed.encode())


class CheckedFile:
    """An open safetensors file that checks each tensor as it is read, if the file has checksums.

    Attributes:
        names: The names of its tensors.
        checksum: What `save_tensors` returned, or None for a file of another tool or of an earlier release.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self._file = safetensors.safe_open(path, "pt")
            metadata = self._file.metadata() or {}
            self._checksums = json.loads(metadata.get(CHECKSUMS_KEY, "{}"))
        except FileNotFoundError:
            raise ValueError(f"{path.parent} has no {path.name}; pickled weights are never read") from None
        except (OSError, ValueError, safetensors.SafetensorError) as error:
            raise ValueError(f"{path} is damaged: {error}") from None
        if (version := metadata.get(VERSION_KEY, str(FORMAT_VERSION))) != str(FORMAT_VERSION):
            raise ValueError(f"{path.parent} has format version {version}, and this megafp4 reads {FORMAT_VERSION}")
        self.names: list[str] = self._file.keys()
        self.checksum = zlib.crc32(metadata[CHECKSUMS_KEY].encode()) if CHECKSUMS_KEY in metadata else None
        if self.checksum is not None and (strays := set(self._checksums) ^ set(self.names)):
            raise ValueError(f"{path} is damaged: its tensors and its checksums disagree about {min(strays)}")

    def read(self, name: str) -> torch.Tensor:
        """Return the tensor `name`, or raise a ValueError if it is not as it was written."""
        tensor = self._file.get_tensor(name)
        if self.checksum is not None and _checksum(tensor) != self._checksums[name]:
            raise ValueError(f"{self.path} is damaged: the checksum of {name} is wrong")
        return tensor
