"""One rank of a run, from its arguments to the training loop."""

import ctypes
import gc
import importlib
import logging
import os
import re
import signal
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

import torch

from megafp4.machine.gpus import usable_gpus
from megafp4.machine.secrets import without_wandb_key
from megafp4.recipe import recipe_from_dict
from megafp4.stats.sinks import choose_wandb_mode
from megafp4.train.command.errors import fail
from megafp4.train.command.jobs import run_jobs
from megafp4.train.command.loading import load_config_and_notice
from megafp4.train.config.layout import plan_layout
from megafp4.train.config.naming import run_directory
from megafp4.train.runtime.optional_packages import hide_unusable_apex, hide_unusable_transformer_engine

_PR_SET_PDEATHSIG = 1


def main(arguments: Sequence[str] | None = None) -> int:
    """Train as one rank, with the overrides in `arguments` or in `sys.argv`, and return the status of `run_jobs`."""
    return run_jobs(arguments, "torchrun -m megafp4.train", train_as_one_rank)


def train_as_one_rank(arguments: list[str]) -> Path:
    """Do this rank's part of the run that the Hydra `arguments` describe, and return its folder. It is a `Job`."""
    _end_with_torchrun()
    try:
        ranks = int(os.environ.get("WORLD_SIZE", "1"))
        config, notice = load_config_and_notice(arguments, ranks)
        recipe = recipe_from_dict(config.recipe)
        layout = plan_layout(config, ranks, nvfp4=recipe.enabled)
        if is_first_rank := os.environ.get("RANK", "0") == "0":
            choose_wandb_mode(config.wandb.mode)
            if notice:
                print(without_wandb_key(notice), flush=True)

        # Megatron's overlap of communication and compute relies on kernels starting in the order of their launch.
        # CUDA reads this as it starts, which looking for GPUs makes it do.
        os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")
        # Megatron is slow to import, so bad settings and unusable GPUs are refused first.
        if not usable_gpus() and torch.version.cuda and "CUDA_VISIBLE_DEVICES" not in os.environ and is_first_rank:
            print("No NVIDIA driver shows a GPU, so this runs on the CPU. A container needs --gpus all.", flush=True)
        prepare_megatron()
        _import_quickly("megafp4.train.loop")
        from megafp4.train.loop import train

        stopped_by = train(config, recipe, layout)
    except (ValueError, FloatingPointError, OSError, ModuleNotFoundError, RuntimeError) as error:
        fail(error, _explain(error) if isinstance(error, RuntimeError) else str(error))
    if stopped_by:
        raise SystemExit(128 + stopped_by)
    return run_directory(config)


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
