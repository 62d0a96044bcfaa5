"""Writes a Hugging Face folder shard by shard. It appears under its name only when it is whole."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import uuid
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from megafp4.format import NVFP4Tensor, QuantSpec
from megafp4.hf.formats import COMPRESSED_TENSORS, FORMAT_VERSION, VERSION_KEY, Format, check_servable, config_files
from megafp4.ops import quantize
from megafp4.paths import sync

DEFAULT_SHARD_BYTES = 2**31
INDEX = "model.safetensors.index.json"
#: Which rows of a matrix each stored layer holds.
Parts = Mapping[str, slice | torch.Tensor]


def check_unused(directory: Path) -> None:
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise ValueError(f"{directory} exists and is not an empty folder: remove it, or choose another")


@contextlib.contextmanager
def new_folder(directory: str | os.PathLike[str]) -> Iterator[Path]:
    """A folder to fill, which takes the name `directory` if the block ends well, and is removed if not."""
    final = Path(directory).expanduser().resolve()
    check_unused(final)
    partial = final.with_name(f".{final.name}.partial-{uuid.uuid4().hex[:8]}")
    partial.mkdir(parents=True)
    try:
        yield partial
        for path in partial.iterdir():
            # safetensors makes its files private, and a server may run as another user.
            path.chmod(partial.stat().st_mode & (0o777 if path.is_dir() else 0o666))
            sync(path)
        partial.rename(final)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


class Writer:
    """Takes a model's tensors one at a time, and holds at most a shard of them. Without a `format`, none is NVFP4."""

    def __init__(self, folder: Path, format: Format | None, activations: bool, max_shard_bytes: int) -> None:
        self.folder, self.format, self.activations = folder, format, activations
        self.names: set[str] = set()  # as a plain model has them
        self.quantized: list[str] = []
        self.ignored: list[str] = []
        self._max_shard_bytes = max_shard_bytes
        self._pending: dict[str, torch.Tensor] = {}
        self._pending_bytes = self._total_bytes = 0
        self._shards: list[list[str]] = []

    def add_tensor(self, name: str, tensor: torch.Tensor) -> None:
        self.names.add(name)
        self._add({name: tensor})

    def add_linear(
        self,
        parts: Parts,
        weight: torch.Tensor,
        spec: QuantSpec | None,
        input_amax: float | None = None,
        weight_amax: torch.Tensor | None = None,
    ) -> None:
        """Quantize `weight` whole, as its forward pass did, and store its parts. No `spec` leaves it as it is."""
        first = next(iter(parts))
        self.names.update(f"{layer}.weight" for layer in parts)
        if not weight.isfinite().all():
            raise ValueError(f"{first} cannot be exported: its weight is not finite")
        if spec is None or self.format is None:
            self._add({f"{layer}.weight": weight[rows] for layer, rows in parts.items()})
            self.ignored += parts
            return
        check_servable(first, spec, weight.shape[1])
        whole = quantize(weight, spec, amax=weight_amax if spec.one_scale else None)
        for layer, rows in parts.items():
            part = NVFP4Tensor(whole.codes[rows], whole.scales.view(torch.uint8)[rows], whole.tensor_scale)
            self._add(self.format.tensors(layer, part, input_amax if self.activations else None))
        self.quantized += parts

    def _add(self, tensors: dict[str, torch.Tensor]) -> None:
        """They go into one shard, since some loaders want a layer's tensors together."""
        size = sum(tensor.nbytes for tensor in tensors.values())
        if self._pending and self._pending_bytes + size > self._max_shard_bytes:
            self._write_shard()
        for name, tensor in tensors.items():
            self._pending[name] = tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        self._pending_bytes += size
        self._total_bytes += size

    def _write_shard(self) -> None:
        metadata = {"format": "pt", VERSION_KEY: str(FORMAT_VERSION)}
        try:
            safetensors.torch.save_file(self._pending, self.folder / str(len(self._shards)), metadata)
        except safetensors.SafetensorError as error:
            raise OSError(f"cannot write to {self.folder.parent}: {error}") from None
        self._shards.append(list(self._pending))
        self._pending, self._pending_bytes = {}, 0

    def finish(self, model_config: dict[str, Any]) -> None:
        self._write_shard()
        files = {"config.json": model_config}
        if self.format is not None:
            files = config_files(self.format, model_config, self.activations, self.ignored)
        if self.format is COMPRESSED_TENSORS and any(".experts." in layer for layer in self.quantized):
            warnings.warn(
                "transformers 5 drops the tensor scales of NVFP4 experts without a word (seen in 5.27): "
                "load this export with a server, mf.hf.load or transformers 4.57",
                stacklevel=3,
            )
        count = len(self._shards)
        places: dict[str, str] = {}
        for index, names in enumerate(self._shards):
            file = f"model-{index + 1:05d}-of-{count:05d}.safetensors" if count > 1 else "model.safetensors"
            (self.folder / str(index)).rename(self.folder / file)
            places |= dict.fromkeys(names, file)
        if count > 1:
            files[INDEX] = {"metadata": {"total_size": self._total_bytes}, "weight_map": places}
        for name, content in files.items():
            (self.folder / name).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
