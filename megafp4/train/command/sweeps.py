"""The runs of a `--multirun`: a folder for each, and a result for a sweeper."""

import collections
import itertools
import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override

from megafp4.machine.secrets import without_wandb_key
from megafp4.train.command.arguments import config_source, key_of, search_path
from megafp4.train.command.composing import hydra_for
from megafp4.train.command.errors import exiting_on_error
from megafp4.train.command.loading import load_config
from megafp4.train.config.naming import run_directory
from megafp4.train.config.quoting import path_override
from megafp4.train.config.values import PATH_KEYS


class Sweep:
    """The runs of a `--multirun`, whose command has these flags for config `files` and these `overrides`."""

    def __init__(self, files: list[str], overrides: list[str]) -> None:
        self._files, self._overrides = files, overrides
        self._fixed_keys: set[str] | None = None
        self._shares_folders = False

    def check(self) -> None:
        """Read the settings of all runs, if the command lists them, and note whether two would share a folder."""
        source = config_source(self._files)
        own = [*search_path(source.others), *(each for each in self._overrides if key_of(each).startswith("hydra"))]
        with hydra_for(source):
            hydra_settings = hydra.compose(source.name, own, return_hydra_config=True).hydra
            parser = OverridesParser.create(GlobalHydra.instance().config_loader())
            # The last override of a key counts.
            parsed = {each.get_key_element(): each for each in parser.parse_overrides(self._overrides)}
            choices = {key: _choices(each) for key, each in parsed.items()}
        self._fixed_keys = {key_of(key) for key, each in choices.items() if each and len(set(each)) == 1}
        if hydra_settings.runtime.choices["hydra/sweeper"] != "basic" or hydra_settings.sweeper.params:
            self._shares_folders = True
            return
        listed = (each for key, each in choices.items() if not key.startswith("hydra") or key == "hydra.searchpath")
        folders = [run_directory(load_config([*self._files, *run])) for run in itertools.product(*listed)]
        if not folders:
            raise ValueError("--multirun: the sweep has no values, or is no list, range or glob")
        self._shares_folders = len(set(folders)) < len(folders)

    def run(self, job: Callable[[list[str]], Path | None], arguments: list[str], settings: Any) -> float | None:
        """Run one, and return its last validation loss, or else its last loss, for a sweeper to minimise."""
        plugins = {kind for kind in ("launcher", "sweeper") if settings.runtime.choices[f"hydra/{kind}"] != "basic"}
        try:
            with exiting_on_error():
                if self._fixed_keys is None:  # a file, and no flag, asked for the sweep
                    self.check()
                folder = job(self._start(arguments, settings))
        except SystemExit as stop:
            if not plugins:
                raise
            # A plugin collects exceptions, and goes on with the other runs.
            number = settings.job.num + 1
            raise ValueError(f"run {number} of the sweep ended with status {stop.code}; its log says why") from None
        return _last_loss(folder) if plugins and folder and os.environ.get("RANK", "0") == "0" else None

    def _start(self, arguments: list[str], settings: Any) -> list[str]:
        """Announce a run, and return its `arguments` with a folder of its own."""
        swept = [each for each in arguments[len(self._files) :] if key_of(each) not in (self._fixed_keys or ())]
        name = ",".join(each.replace("'", "") if key_of(each) in PATH_KEYS else each for each in swept)
        if self._shares_folders:
            folder = run_directory(load_config(arguments)) / re.sub(r"[^\w.=,+-]+", "_", name)
            arguments = [*arguments, path_override("run.dir", folder)]
        if os.environ.get("RANK", "0") == "0":
            print(without_wandb_key(f"\nRun {settings.job.num + 1}: {name}"), flush=True)
        if "submitit" in settings.launcher._target_ and settings.launcher.nodes * settings.launcher.tasks_per_node > 1:
            from submitit.helpers import TorchDistributedEnvironment

            TorchDistributedEnvironment().export(set_cuda_visible_devices=False)  # each task is one rank
        return arguments


def _choices(override: Override) -> list[str]:
    """Return an override for each value of a list, range or glob, and none for an interval, which a plugin samples."""
    if not override.is_sweep_override():
        return [str(override.input_line)]
    values = override.sweep_string_iterator() if override.is_discrete_sweep() else ()
    return [f"{override.get_key_element()}={value}" for value in values]


def _last_loss(folder: Path) -> float:
    with (folder / "metrics.jsonl").open(encoding="utf-8") as lines:
        row = json.loads(collections.deque(lines, maxlen=1)[0])
    loss = row.get("val_loss", row["loss"])
    return float("inf") if loss is None else loss
