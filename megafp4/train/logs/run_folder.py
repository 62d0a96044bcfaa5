"""A run's folder: who may use it, and what is written there besides checkpoints. Rank 0 alone writes."""

import contextlib
import dataclasses
import fcntl
import itertools
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from megafp4.paths import config_dir
from megafp4.stats.sinks import JsonLinesSink, Sink, WandbSink, without_wandb_key
from megafp4.train.checkpoint.manifest import list_checkpoints, read_manifest
from megafp4.train.config.schema import BALANCING_SETTINGS, Config, added_settings

_LOGS_CLOSED = ".logs_closed"
_DEFAULT_RECIPE = ".default_recipe"
# Every recipe that a release has had as its default, oldest first. Folders without the file above are of the first.
RELEASED_DEFAULT_RECIPES = ("search",)


@contextlib.contextmanager
def claim(folder: Path, config: Config) -> Iterator[None]:
    """Create and lock `folder` for the run of `config`, for the length of a `with` block.

    A folder that is in use, or holds another model's run, raises `ValueError` and is left as it is.
    """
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
        for change in changed_settings(folder, config):
            if change.startswith("model.") and not change.startswith(BALANCING_SETTINGS):
                raise ValueError(f"{folder} holds a run of another model ({change}): choose another run.dir")
        yield


def changed_settings(folder: Path, config: Config) -> list[str]:
    """Return a line for each setting in `config` that differs from what `folder` was last run with."""
    before, now = _flatten(_stored_settings(folder)), _flatten(dataclasses.asdict(config))
    before = added_settings() | before if before else {}
    return [f"{key} was {before[key]}, now {now[key]}" for key in now if key in before and before[key] != now[key]]


def _stored_settings(folder: Path) -> dict[str, Any]:
    path = folder / "config.yaml"
    if not os.path.exists(path):
        return {}
    try:
        settings: Any = OmegaConf.to_container(OmegaConf.load(path))
    except (yaml.YAMLError, OmegaConfBaseException, UnicodeError) as error:
        reason = " ".join(str(error).split())
        raise ValueError(f"{path} is damaged: remove it, and the run will write it again ({reason})") from None
    except OSError as error:
        raise ValueError(f"{path} cannot be read ({error.strerror or error})") from None
    if not {"model.name", "train.steps"} <= _flatten(settings).keys():
        raise ValueError(f"{path} is not the trainer's, and would be overwritten: choose another run.dir")
    return settings


def holds_run(folder: Path) -> bool:
    """Return whether a run has begun in `folder`, which then has its settings or a checkpoint."""
    # Unlike Path's, these tests do not raise for a folder that cannot be entered, which `claim` explains.
    checkpoints = folder / "checkpoints"
    return os.path.exists(folder / "config.yaml") or (os.path.isdir(checkpoints) and any(list_checkpoints(checkpoints)))


def stored_recipe(folder: Path) -> dict[str, Any] | None:
    """Return the `recipe` settings that `folder` was last run with, or None if it has no record of them.

    They come from its config.yaml, or else from its newest readable checkpoint.
    """
    if isinstance(recipe := _stored_settings(folder).get("recipe"), dict):
        return recipe
    for checkpoint in reversed(list_checkpoints(folder / "checkpoints")):
        with contextlib.suppress(ValueError, OSError):  # resuming reports it
            return read_manifest(checkpoint).settings["recipe"]
    return None


def default_recipe() -> str:
    """Return the name of the recipe that configs/train.yaml chooses when a command names none."""
    defaults = yaml.safe_load((config_dir() / "train.yaml").read_bytes())["defaults"]
    return next(entry["recipe"] for entry in defaults if isinstance(entry, dict) and "recipe" in entry)


def default_recipe_at_start(folder: Path) -> str:
    """Return the name of the recipe that was the default when the run in `folder` began.

    It tells a run that took the default from one that asked for the same recipe by name.
    """
    try:
        return (folder / _DEFAULT_RECIPE).read_text(errors="replace").strip()
    except OSError:
        return RELEASED_DEFAULT_RECIPES[0]


@contextlib.contextmanager
def open_sinks(folder: Path, config: Config, resumed_step: int) -> Iterator[list[Sink]]:
    """Record the run's settings, and keep its logs open for the length of a `with` block.

    Args:
        folder: The run's folder, which this job has claimed.
        config: The settings to record in config.yaml.
        resumed_step: The step of the checkpoint that the run continues from, or 0. Later rows are dropped.

    Yields:
        The sinks that take each step's row: metrics.jsonl and wandb.
    """
    settings = json.loads(without_wandb_key(json.dumps(dataclasses.asdict(config))))
    steering = ("recipe.", "optimizer.", "data.", *BALANCING_SETTINGS)
    diverges = any(change.startswith(steering) for change in changed_settings(folder, config))
    (folder / _LOGS_CLOSED).unlink(missing_ok=True)
    if not holds_run(folder):
        _write_atomically(folder / _DEFAULT_RECIPE, default_recipe())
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
    """Send wandb the rows of the finished run in `folder`, if its job was killed before it closed its logs.

    `config` is the run's settings, and `last_step` the step of its last checkpoint.
    """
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
