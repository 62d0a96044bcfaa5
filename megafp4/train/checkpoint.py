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
from megafp4.train.optimizer_state import restore_state, state_to_load, state_to_save

FORMAT_VERSION = 1

_MANIFEST = "megafp4.json"
_PARTIAL = ".partial"


@dataclass
class Progress:
    """Where a run stands. `seed` and `step` key the rounding noise; `seed` and `sequences` are the data position."""

    seed: int
    step: int = 0
    sequences: int = 0
    updates: int = 0  # the steps that were not skipped
    data_fingerprint: int = 0


def list_checkpoints(directory: Path) -> list[Path]:
    """The whole checkpoints in `directory`, oldest first."""
    found = (path for path in directory.glob("step_*") if re.fullmatch(r"step_\d+", path.name))
    return sorted(found, key=lambda path: int(path.name.removeprefix("step_")))


def save_checkpoint(directory: Path, gpt: Any, optimizer: Any, progress: Progress, keep: int | None) -> None:
    """Write a checkpoint, then remove all but the newest `keep`, if given. Every rank must call it."""
    final = directory / f"step_{progress.step:08d}"
    partial = final.with_suffix(_PARTIAL)
    if dist.get_rank() == 0:
        for abandoned in directory.glob(f"step_*{_PARTIAL}"):
            shutil.rmtree(abandoned)
        partial.mkdir(parents=True)
    dist.barrier()
    model = _model_state(gpt)
    state = {"model": model, "optimizer": state_to_save(optimizer, model)}
    dist_checkpointing.save(state, str(partial), sharded_strategy=InProcessSaveStrategy())
    if dist.get_rank() == 0:
        manifest = {"format_version": FORMAT_VERSION, "dtype": _dtype_name(gpt), **dataclasses.asdict(progress)}
        (partial / _MANIFEST).write_text(json.dumps(manifest) + "\n")
        for path in (*partial.iterdir(), partial):
            _sync(path)
        partial.rename(final)
        _sync(directory)
        for old in list_checkpoints(directory)[:-keep] if keep else []:
            # Renamed first, so that a kill in mid-removal leaves nothing that looks whole.
            shutil.rmtree(old.rename(old.with_suffix(_PARTIAL)))
    dist.barrier()


def load_checkpoint(path: Path, gpt: Any, optimizer: Any, seed: int) -> Progress:
    """Restore the model and the optimizer from a checkpoint of any layout. Every rank must call it."""
    progress, dtype = _read_manifest(path)
    if dtype != _dtype_name(gpt):
        raise ValueError(f"{path} was trained in {dtype}: resume it with train.dtype={dtype}")
    if progress.seed != seed:
        raise ValueError(
            f"{path} has seed {progress.seed}, which keys its data order and noise: "
            f"resume it with train.seed={progress.seed}, or choose another run.dir"
        )
    model = _model_state(gpt)
    wanted = {"model": model, "optimizer": state_to_load(optimizer, model)}
    # That check has the first data-parallel rank read every tensor. Here a rank reads those it holds a share of.
    state = dist_checkpointing.load(wanted, str(path), validate_access_integrity=False)
    gpt.load_state_dict(state["model"])
    restore_state(optimizer, _model_state(gpt), state["optimizer"], progress.updates)
    return progress


def _read_manifest(path: Path) -> tuple[Progress, str]:
    try:
        manifest = json.loads((path / _MANIFEST).read_text())
        version = manifest["format_version"]
        if version == FORMAT_VERSION:
            counters = {field.name: int(manifest[field.name]) for field in dataclasses.fields(Progress)}
            return Progress(**counters), manifest["dtype"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        reason = f"{_MANIFEST} has no {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"{path} is damaged ({reason}): remove it to resume from the one before") from None
    raise ValueError(f"{path} has format version {version}, and this megafp4 reads {FORMAT_VERSION}")


def _model_state(gpt: Any) -> dict[str, Any]:
    group = parallel_state.get_data_parallel_group(with_context_parallel=True)
    return gpt.sharded_state_dict(metadata={"dp_cp_group": group})


def _dtype_name(gpt: Any) -> str:
    return str(gpt.config.params_dtype).removeprefix("torch.")


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
