"""Megatron distributed checkpoints. One appears under its final name only when it is whole."""

import dataclasses
import json
import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch.distributed as dist
from megatron.core import dist_checkpointing, parallel_state

from megafp4.megatron.compat import InProcessSaveStrategy

FORMAT_VERSION = 1

_MANIFEST = "megafp4.json"
_PARTIAL = ".partial"


@dataclass
class Progress:
    """Where a run stands. With the seed, this decides the data and the rounding noise that come next."""

    step: int = 0
    sequences: int = 0


def list_checkpoints(directory: Path) -> list[Path]:
    """The whole checkpoints in `directory`, oldest first."""
    found = (path for path in directory.glob("step_*") if re.fullmatch(r"step_\d+", path.name))
    return sorted(found, key=lambda path: int(path.name.removeprefix("step_")))


def save_checkpoint(directory: Path, gpt: Any, optimizer: Any, progress: Progress, keep: int) -> None:
    """Write a checkpoint, then remove all but the newest `keep`. Every rank must call it."""
    final = directory / f"step_{progress.step:08d}"
    partial = final.with_suffix(_PARTIAL)
    if dist.get_rank() == 0:
        for abandoned in directory.glob(f"step_*{_PARTIAL}"):
            shutil.rmtree(abandoned)
        partial.mkdir(parents=True)
    dist.barrier()
    dist_checkpointing.save(_sharded_state(gpt, optimizer), str(partial), sharded_strategy=InProcessSaveStrategy())
    if dist.get_rank() == 0:
        manifest = {"format_version": FORMAT_VERSION, "dtype": _dtype_name(gpt), **dataclasses.asdict(progress)}
        (partial / _MANIFEST).write_text(json.dumps(manifest) + "\n")
        for path in (*partial.iterdir(), partial):
            _sync(path)
        partial.rename(final)
        _sync(directory)
        for old in list_checkpoints(directory)[:-keep]:
            # Renamed first, so that a kill in mid-removal leaves nothing that looks whole.
            shutil.rmtree(old.rename(old.with_suffix(_PARTIAL)))
    dist.barrier()


def load_checkpoint(path: Path, gpt: Any, optimizer: Any) -> Progress:
    """Restore the model and the optimizer from a checkpoint of any layout. Every rank must call it."""
    try:
        manifest = json.loads((path / _MANIFEST).read_text())
    except (OSError, ValueError) as error:
        raise ValueError(f"{path} is damaged ({error}): remove it to resume from the one before") from None
    if manifest.get("format_version") != FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {manifest.get('format_version')}, and this megafp4 reads {FORMAT_VERSION}"
        )
    if manifest["dtype"] != _dtype_name(gpt):
        raise ValueError(f"{path} was trained in {manifest['dtype']}: resume it with train.dtype={manifest['dtype']}")
    state = dist_checkpointing.load(_sharded_state(gpt, optimizer, is_loading=True), str(path))
    gpt.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    return Progress(manifest["step"], manifest["sequences"])


def _sharded_state(gpt: Any, optimizer: Any, is_loading: bool = False) -> dict[str, Any]:
    metadata = {
        "dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True),
        "chained_optim_avoid_prefix": True,
    }
    model = gpt.sharded_state_dict(metadata=metadata)
    return {"model": model, "optimizer": optimizer.sharded_state_dict(model, is_loading, metadata=metadata)}


def _dtype_name(gpt: Any) -> str:
    return str(gpt.config.params_dtype).removeprefix("torch.")


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
