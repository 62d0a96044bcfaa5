"""The command line of one rank."""

import argparse
import ctypes
import gc
import importlib
import logging
import os
import re
import signal
import sys
import time
import warnings
from collections.abc import Callable, Sequence

from megafp4.gpus import usable_gpus
from megafp4.recipe import recipe_from_dict
from megafp4.stats.sinks import choose_wandb_mode, without_wandb_key
from megafp4.train.config.command_line import add_arguments, jobs_of
from megafp4.train.config.layout import plan_layout
from megafp4.train.config.loading import load_config_and_notice
from megafp4.train.runtime.optional_packages import hide_unusable_apex, hide_unusable_transformer_engine

_SECONDS_FOR_FIRST_RANK_TO_REPORT = 10
_PR_SET_PDEATHSIG = 1


def parse_jobs(arguments: Sequence[str] | None, program: str) -> list[list[str]]:
    """Return the Hydra overrides of each run that `arguments` ask for, or `sys.argv` if that is None.

    With --help or --cfg, print the usage of `program` or the settings, and exit.
    """
    parser = argparse.ArgumentParser(prog=program, description="Train a model in NVFP4.", add_help=False)
    add_arguments(parser)
    return jobs_of(parser, parser.parse_intermixed_args(arguments))


def run_jobs(arguments: Sequence[str] | None, program: str, run_one: Callable[[list[str]], int]) -> int:
    """Call `run_one` with the overrides of each run of `parse_jobs`, until one fails or is stopped.

    Returns:
        The exit status: 0 if all finished, 128 plus the number of a signal that stopped one, and 1 after an error.
    """
    try:
        jobs = parse_jobs(arguments, program)
    except (ValueError, OSError, ModuleNotFoundError) as error:
        return _report(error, str(error))
    try:
        for number, overrides in enumerate(jobs, start=1):
            if len(jobs) > 1 and os.environ.get("RANK", "0") == "0":
                print(without_wandb_key(f"\nRun {number} of {len(jobs)}: {' '.join(overrides)}"), flush=True)
            if status := run_one(overrides):
                return status
    except KeyboardInterrupt:  # outside of the steps, where there is nothing to save, or a second one
        return 128 + signal.SIGINT
    return 0


def main(arguments: Sequence[str] | None = None) -> int:
    """Train as one rank, with the overrides in `arguments` or in `sys.argv`, and return the status of `run_jobs`."""
    return run_jobs(arguments, "torchrun -m megafp4.train", train_as_one_rank)


def train_as_one_rank(overrides: list[str]) -> int:
    """Do this rank's part of the run that the Hydra `overrides` describe, and return its exit status."""
    _end_with_torchrun()
    try:
        ranks = int(os.environ.get("WORLD_SIZE", "1"))
        config, notice = load_config_and_notice(overrides, ranks)
        recipe = recipe_from_dict(config.recipe)
        layout = plan_layout(config, ranks, nvfp4=recipe.enabled)
        if os.environ.get("RANK", "0") == "0":
            choose_wandb_mode(config.wandb.mode)
            if notice:
                print(without_wandb_key(notice), flush=True)

        # Megatron's overlap of communication and compute relies on kernels starting in the order of their launch.
        # CUDA reads this as it starts, which looking for GPUs makes it do.
        os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")
        # Megatron is slow to import, so bad settings and unusable GPUs are refused first.
        usable_gpus()
        prepare_megatron()
        _import_quickly("megafp4.train.loop")
        from megafp4.train.loop import train

        stopped_by = train(config, recipe, layout)
    except (ValueError, FloatingPointError, OSError, ModuleNotFoundError, RuntimeError) as error:
        return _report(error, _explain(error) if isinstance(error, RuntimeError) else str(error))
    return 128 + stopped_by if stopped_by else 0


def _report(error: Exception, message: str | None) -> int:
    """Print `message` as one line and return the exit status. Without a message, raise `error`."""
    if message is None or os.environ.get("MEGAFP4_TRACEBACK"):
        raise error
    if os.environ.get("LOCAL_RANK", "0") != "0":
        # Usually every rank has the same error. torchrun ends this one once the first has reported it.
        time.sleep(_SECONDS_FOR_FIRST_RANK_TO_REPORT)
    print(without_wandb_key(f"error: {message}"), file=sys.stderr, flush=True)
    return 1


def _import_quickly(module: str) -> None:
    """Import `module` with the garbage collector paused, and keep the collector from all objects that exist by then.

    Modules live as long as the process. Walking them costs seconds: during the import, in training and at the exit.
    """
    if module in sys.modules or not gc.isenabled():  # a second call would keep the first run's garbage for good
        return
    gc.disable()
    try:
        importlib.import_module(module)
        gc.freeze()
    finally:
        gc.enable()


def _explain(error: RuntimeError) -> str | None:
    """Return a line for the user if `error` is a lack of host memory or a lost rank, and None otherwise.

    PyTorch reports the first, and gloo the second, as a plain RuntimeError.
    """
    if asked := re.search(r"can't allocate memory: you tried to allocate (\d+) bytes", str(error)):
        return f"out of memory, for {int(asked[1]) / 2**30:,.1f} GiB more: use a smaller model or batch, or more ranks"
    found = re.search(r"Connection (closed|reset) by peer|Broken pipe|Timed out waiting \d+ms", str(error))
    if found is None or "gloo" not in str(error):
        return None
    return f"rank {os.environ.get('RANK')} lost another rank ({found[0]}); the same command resumes the run"


def prepare_megatron() -> None:
    """Silence Megatron's warnings and hide the optional packages that it cannot use. Call it before importing it."""
    _silence_megatron()
    hidden = {"NVIDIA apex": hide_unusable_apex(), "TransformerEngine": hide_unusable_transformer_engine()}
    for package, reason in hidden.items():
        if reason and os.environ.get("RANK", "0") == "0":
            print(f"{package} is installed but not used: {reason}", flush=True)


def _end_with_torchrun() -> None:
    """Have the system kill this rank when torchrun dies.

    torchrun starts each rank in a session of its own, so killing it would leave the ranks holding the run folder.
    """
    if sys.platform == "linux" and "TORCHELASTIC_RUN_ID" in os.environ:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))


def _silence_megatron() -> None:
    """Drop the warnings that Megatron gives on every rank, about missing packages and old PyTorch calls."""
    warnings.filterwarnings("ignore", module=r"megatron\.")
    warnings.filterwarnings("ignore", message=r"`torch\.distributed\..*` is deprecated", category=FutureWarning)
    # Its barriers name no GPU. They come after ours, which do, and NCCL keeps to that one.
    warnings.filterwarnings("ignore", message=r"barrier\(\): using the device under current context")
    logging.getLogger("megatron").setLevel(logging.ERROR)
