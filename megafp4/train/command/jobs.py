"""Runs a command as a Hydra app, so that its flags, its tab completion and its launchers and sweepers all work."""

import logging
import os
import re
import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, cast
from unittest.mock import patch

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import OmegaConf

from megafp4.train.command.arguments import config_source, file_flags, key_of, overrides_in, search_path
from megafp4.train.command.base import store_base_config
from megafp4.train.command.errors import errors_in_one_line, exiting_on_error

#: Takes the arguments of one run, and returns its folder if it has one. It fails by raising `SystemExit`.
Job = Callable[[list[str]], Path | None]


def run_jobs(arguments: Sequence[str] | None, program: str, job: Job) -> int:
    """Call `job` for each run that `arguments` or `sys.argv` ask for, until one fails or is stopped.

    Returns:
        The exit status: 0 if all finished, 128 plus the number of a signal that stopped one, and 1 after an error.
    """
    try:
        with exiting_on_error():
            _run_hydra(sys.argv[1:] if arguments is None else arguments, program, job)
    except SystemExit as stop:
        return int(stop.code or 0)
    except KeyboardInterrupt:  # outside of the steps, where there is nothing to save, or a second one
        return 128 + signal.SIGINT
    return 0


def _run_hydra(arguments: Sequence[str], program: str, job: Job) -> None:
    source = config_source(arguments)
    files, is_sweep = file_flags(arguments), bool({"-m", "--multirun"} & set(arguments))
    words = overrides_in(arguments, sweeps=is_sweep)
    # Hydra wants the overrides in one piece.
    overrides = [word for word in words if re.match(r"~|[^-].*=", word)]
    flags = [word for word in words if word not in overrides] + [f"--config-dir={each}" for each in source.others[:1]]
    # Hydra first composes without the run that a job may find, whose recipe may lack a key that the default has.
    overrides = [re.sub(r"^\+(?=recipe\.)", "++", each) for each in overrides]
    reading = errors_in_one_line()
    if not {"-h", "--help", "-sc"} & set(flags):  # those need no PyTorch, which takes seconds to import
        from megafp4.train.command.composing import checked_files
        from megafp4.train.command.sweeps import Sweep

        reading, sweep = checked_files(), Sweep(files, overrides)
        if is_sweep:
            sweep.check()

    @hydra.main(source.folder, source.name, version_base="1.3")
    def run(_: Any) -> float | None:
        # A job composes its settings again, since those that it does not name depend on the run that it finds.
        settings = HydraConfig.get()
        typed = cast(list[str], OmegaConf.to_container(settings.overrides.task, resolve=False))
        own = [*files, *(each for each in overrides if key_of(each) == "hydra.searchpath"), *typed]
        if settings.mode == RunMode.MULTIRUN:
            return sweep.run(job, own, settings)
        with exiting_on_error():  # or Hydra would add a line of its own
            job(own)
        return None

    store_base_config()
    plugins = logging.getLogger("hydra_plugins")  # they say where their jobs' logs are, and which run was best
    plugins.handlers, plugins.level = [logging.StreamHandler(sys.stdout)], logging.INFO
    os.environ["HYDRA_FULL_ERROR"] = "1"  # so that its errors are raised, and not printed
    with reading, patch.object(sys, "argv", [program.split()[0], *search_path(source.others[1:]), *overrides, *flags]):
        run()
