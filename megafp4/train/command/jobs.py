"""Runs a command as a Hydra app, so that its flags, its tab completion and its launchers and sweepers all work."""

import logging
import os
import re
import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from unittest.mock import patch

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode

from megafp4.train.command.arguments import config_source, key_of, overrides_in, parse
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
    files = [f"--{flag.replace('_', '-')}={value}" for flag, value in vars(parse(arguments)[0]).items() if value]
    words = overrides_in(arguments, sweeps=bool({"-m", "--multirun"} & set(arguments)))
    # Hydra wants the overrides in one piece.
    overrides = [word for word in words if re.match(r"~|[^-].*=", word)]
    flags = [word for word in words if word not in overrides] + [f"--config-dir={source.others}"] * bool(source.others)
    reading = errors_in_one_line()
    if not {"-h", "--help", "-sc"} & set(flags):  # those need no PyTorch, which takes seconds to import
        from megafp4.train.command.composing import checked_files
        from megafp4.train.command.sweeps import Sweep

        reading, sweep = checked_files(), Sweep(files, overrides)

    @hydra.main(source.folder, source.name, version_base="1.3")
    def run(_: Any) -> float | None:
        # A job composes its settings again, since those that it does not name depend on the run that it finds.
        settings = HydraConfig.get()
        own = [*files, *(each for each in overrides if key_of(each) == "hydra.searchpath"), *settings.overrides.task]
        if settings.mode == RunMode.MULTIRUN:
            return sweep.run(job, own, settings)
        with exiting_on_error():  # or Hydra would add a line of its own
            job(own)
        return None

    store_base_config()
    plugins = logging.getLogger("hydra_plugins")  # they say where their jobs' logs are, and which run was best
    plugins.handlers, plugins.level = [logging.StreamHandler(sys.stdout)], logging.INFO
    os.environ["HYDRA_FULL_ERROR"] = "1"  # so that its errors are raised, and not printed
    with reading, patch.object(sys, "argv", [program.split()[0], *overrides, *flags]):
        run()
