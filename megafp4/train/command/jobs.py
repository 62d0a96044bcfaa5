"""Runs a command as a Hydra app, so that its flags, its tab completion and its launchers and sweepers all work."""

import collections
import contextlib
import itertools
import json
import logging
import os
import re
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn
from unittest.mock import patch

import hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.types import RunMode

from megafp4.stats.sinks import without_wandb_key
from megafp4.train.command.arguments import config_source, key_of, overrides_in, parse
from megafp4.train.command.composing import checked_files, store_base_config
from megafp4.train.command.loading import load_config
from megafp4.train.config.naming import run_directory
from megafp4.train.config.quoting import path_override
from megafp4.train.config.values import PATH_KEYS

_SECONDS_FOR_FIRST_RANK_TO_REPORT = 10

#: Takes the arguments of one run, and returns its folder if it has one. It fails by raising `SystemExit`.
Job = Callable[[list[str]], Path | None]


def run_jobs(arguments: Sequence[str] | None, program: str, job: Job) -> int:
    """Call `job` for each run that `arguments` or `sys.argv` ask for, until one fails or is stopped.

    Returns:
        The exit status: 0 if all finished, 128 plus the number of a signal that stopped one, and 1 after an error.
    """
    try:
        with _exiting_on_error():
            _run_hydra(sys.argv[1:] if arguments is None else arguments, program, job)
    except SystemExit as stop:
        return int(stop.code or 0)
    except KeyboardInterrupt:  # outside of the steps, where there is nothing to save, or a second one
        return 128 + signal.SIGINT
    return 0


def fail(error: Exception, message: str | None) -> NoReturn:
    """Print `message` as one line, and exit. Without a message, raise `error`."""
    if message is None or os.environ.get("MEGAFP4_TRACEBACK"):
        raise error
    if os.environ.get("LOCAL_RANK", "0") != "0":
        # Usually every rank has the same error. torchrun ends this one once the first has reported it.
        time.sleep(_SECONDS_FOR_FIRST_RANK_TO_REPORT)
    print(without_wandb_key(f"error: {message}"), file=sys.stderr, flush=True)
    raise SystemExit(1)


@contextlib.contextmanager
def _exiting_on_error() -> Iterator[None]:
    try:
        yield
    except (ValueError, OSError, ModuleNotFoundError) as error:
        fail(error, str(error))


def _run_hydra(arguments: Sequence[str], program: str, job: Job) -> None:
    source = config_source(arguments)
    files = [f"--{flag.replace('_', '-')}={value}" for flag, value in vars(parse(arguments)[0]).items() if value]
    words = overrides_in(arguments, sweeps=bool({"-m", "--multirun"} & set(arguments)))
    # Hydra wants the overrides in one piece.
    overrides = [word for word in words if re.match(r"~|[^-].*=", word)]
    flags = [word for word in words if word not in overrides] + [f"--config-dir={source.others}"] * bool(source.others)
    sweep = _Sweep(files, overrides)

    @hydra.main(source.folder, source.name, version_base="1.3")
    def run(_: Any) -> float | None:
        # A job composes its settings again, since those that it does not name depend on the run that it finds.
        settings = HydraConfig.get()
        own = [*files, *(each for each in overrides if key_of(each) == "hydra.searchpath"), *settings.overrides.task]
        if settings.mode == RunMode.MULTIRUN:
            return sweep.run(job, own, settings)
        with _exiting_on_error():  # or Hydra would add a line of its own
            job(own)
        return None

    store_base_config()
    plugins = logging.getLogger("hydra_plugins")  # they say where their jobs' logs are, and which run was best
    plugins.handlers, plugins.level = [logging.StreamHandler(sys.stdout)], logging.INFO
    os.environ["HYDRA_FULL_ERROR"] = "1"  # so that its errors are raised, and not printed
    with checked_files(), patch.object(sys, "argv", [program.split()[0], *overrides, *flags]):
        run()


class _Sweep:
    """The runs of a `--multirun`, whose command has these flags for config `files` and these `overrides`."""

    def __init__(self, files: list[str], overrides: list[str]) -> None:
        self._files, self._overrides = files, overrides
        self._fixed_keys: set[str] | None = None
        self._shares_folders = False

    def run(self, job: Job, arguments: list[str], settings: Any) -> float | None:
        """Run one, and return its last validation loss, or else its last loss, for a sweeper to minimise."""
        plugins = {kind for kind in ("launcher", "sweeper") if settings.runtime.choices[f"hydra/{kind}"] != "basic"}
        try:
            with _exiting_on_error():
                if self._fixed_keys is None:
                    self._check(is_listed="sweeper" not in plugins and not settings.sweeper.params)
                folder = job(self._start(arguments, settings))
        except SystemExit as stop:
            if not plugins:
                raise
            # A plugin collects exceptions, and goes on with the other runs.
            raise ValueError(f"run {settings.job.num + 1} of the sweep ended with status {stop.code}") from None
        return _last_loss(folder) if plugins and folder and os.environ.get("RANK", "0") == "0" else None

    def _start(self, arguments: list[str], settings: Any) -> list[str]:
        """Announce a run, and return its `arguments` with a folder of its own."""
        swept = [each for each in settings.overrides.task if key_of(each) not in (self._fixed_keys or ())]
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

    def _check(self, is_listed: bool) -> None:
        """Read the settings of all runs, if the command lists them, and note whether two would share a folder."""
        parsed = OverridesParser.create(GlobalHydra.instance().config_loader()).parse_overrides(self._overrides)
        self._fixed_keys = {each.key_or_group for each in parsed if not each.is_sweep_override()}
        if not is_listed:
            self._shares_folders = True
            return
        choices = [
            [f"{each.get_key_element()}={value}" for value in each.sweep_string_iterator()]
            if each.is_sweep_override()
            else [str(each.input_line)]
            for each in parsed
            if not each.is_hydra_override() or each.key_or_group == "hydra.searchpath"
        ]
        folders = [run_directory(load_config([*self._files, *run])) for run in itertools.product(*choices)]
        self._shares_folders = len(set(folders)) < len(folders)


def _last_loss(folder: Path) -> float:
    with (folder / "metrics.jsonl").open(encoding="utf-8") as lines:
        row = json.loads(collections.deque(lines, maxlen=1)[0])
    loss = row.get("val_loss", row["loss"])
    return float("inf") if loss is None else loss
