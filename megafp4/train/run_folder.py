"""A run's folder: who may use it, and what is written there besides checkpoints. Rank 0 alone does this."""

import contextlib
import dataclasses
import fcntl
import itertools
import json
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from megafp4.stats.sinks import JsonLinesSink, Sink, WandbSink, without_wandb_key
from megafp4.train.schema import Config

_LOGS_CLOSED = ".logs_closed"


@contextlib.contextmanager
def claim(folder: Path, config: Config) -> Iterator[None]:
    """Hold `folder` for this job. One that is in use, or holds another model's run, is refused and left as it is."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / ".lock").open("w")
    except OSError as error:
        raise ValueError(f"run.dir: cannot write to {folder} ({error.strerror})") from None
    with lock:
        try:
            # The system drops this lock with the process, so a killed job leaves none behind.
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError(f"{folder} is in use by another job: stop that one, or choose another run.dir") from None
        if changes := [change for change in changed_settings(folder, config) if change.startswith("model.")]:
            raise ValueError(f"{folder} holds a run of another model ({changes[0]}): choose another run.dir")
        yield


def changed_settings(folder: Path, config: Config) -> list[str]:
    """How `config` differs from the one that the folder was last run with."""
    path = folder / "config.yaml"
    if not path.exists():
        return []
    try:
        before, now = _flatten(OmegaConf.to_container(OmegaConf.load(path))), _flatten(dataclasses.asdict(config))
    except (yaml.YAMLError, OmegaConfBaseException, UnicodeError):
        raise ValueError(f"{path} is damaged: remove it, and the run will write it again") from None
    if "model.name" not in before or "train.steps" not in before:
        raise ValueError(f"{path} is not the trainer's, and would be overwritten: choose another run.dir")
    return [f"{key} was {before[key]}, now {now[key]}" for key in now if key in before and before[key] != now[key]]


@contextlib.contextmanager
def open_sinks(folder: Path, config: Config, resumed_step: int) -> Iterator[list[Sink]]:
    """Record the settings and open the logs, dropping the rows that came after the checkpoint."""
    settings = json.loads(without_wandb_key(json.dumps(dataclasses.asdict(config))))
    diverges = any(change.startswith(("recipe.", "optimizer.", "data.")) for change in changed_settings(folder, config))
    (folder / _LOGS_CLOSED).unlink(missing_ok=True)
    _write_atomically(folder / "config.yaml", OmegaConf.to_yaml(settings))
    run_id_path = folder / "wandb_run_id"
    if resumed_step == 0 and (folder / "metrics.jsonl").exists():
        unused = (path for n in itertools.count(1) if not (path := folder / f"metrics.{n}.jsonl").exists())
        shutil.copyfile(folder / "metrics.jsonl", next(unused))
    with JsonLinesSink(folder / "metrics.jsonl", keep_through_step=resumed_step) as json_lines:
        # wandb cannot take back the dropped steps, and with other settings they will not come out the same.
        if not run_id_path.exists() or (diverges and json_lines.dropped_rows):
            _write_atomically(run_id_path, uuid.uuid4().hex[:12])
        with WandbSink(
            folder,
            mode=config.wandb.mode,
            project=config.wandb.project,
            entity=config.wandb.entity,
            name=folder.resolve().name,
            run_id=run_id_path.read_text().strip(),
            config=settings,
            history=json_lines.rows(),
        ) as wandb:
            yield [json_lines, wandb]
    (folder / _LOGS_CLOSED).touch()


def finish_logs(folder: Path, config: Config, last_step: int) -> None:
    """A job killed after its last checkpoint may have left wandb without its rows."""
    if not (folder / _LOGS_CLOSED).exists():
        with open_sinks(folder, config, last_step):
            pass


def _flatten(value: Any, key: str = "") -> dict[str, Any]:
    if not isinstance(value, dict):
        return {key.removeprefix("."): value}
    return {path: leaf for name, child in value.items() for path, leaf in _flatten(child, f"{key}.{name}").items()}


def _write_atomically(path: Path, text: str) -> None:
    partial = path.with_name(f"{path.name}.partial")
    partial.write_text(text, encoding="utf-8")
    partial.replace(path)
