"""The command line of one rank."""

import argparse
import ctypes
import dataclasses
import gc
import importlib
import logging
import os
import re
import signal
import sys
import time
import warnings
from collections.abc import Sequence

from omegaconf import OmegaConf

from megafp4.gpus import usable_gpus
from megafp4.recipe import recipe_from_dict
from megafp4.stats.sinks import choose_wandb_mode, without_wandb_key
from megafp4.train.config.layout import plan_layout
from megafp4.train.config.loading import load_config, load_config_and_notice
from megafp4.train.runtime.optional_packages import hide_unusable_apex, hide_unusable_transformer_engine

_SECONDS_FOR_FIRST_RANK_TO_REPORT = 10
_PR_SET_PDEATHSIG = 1


def parse_overrides(arguments: Sequence[str] | None, program: str) -> list[str]:
    """Return the Hydra overrides among `arguments`, or among `sys.argv` if that is None.

    With --help, print the usage of `program` and the settings that the overrides lead to, and exit.
    """
    parser = argparse.ArgumentParser(prog=program, description="Train a model in NVFP4.", add_help=False)
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="Hydra overrides; see docs/training.md")
    parser.add_argument("-h", "--help", action="store_true", help="show this and every setting")
    parsed = parser.parse_intermixed_args(arguments)
    if parsed.help:
        print(parser.format_help(), OmegaConf.to_yaml(dataclasses.asdict(load_config(parsed.overrides))), sep="\n")
        parser.exit()
    return parsed.overrides


def main(arguments: Sequence[str] | None = None) -> int:
    """Train as one rank, with the overrides in `arguments` or in `sys.argv`.

    Returns:
        The exit status: 0 if the run finished, 143 if SIGTERM stopped it, and 1 after an error printed as one line.
    """
    _end_with_torchrun()
    try:
        config, notice = load_config_and_notice(parse_overrides(arguments, "torchrun -m megafp4.train"))
        recipe = recipe_from_dict(config.recipe)
        layout = plan_layout(config, int(os.environ.get("WORLD_SIZE", "1")), nvfp4=recipe.enabled)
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

        finished = train(config, recipe, layout)
    except (ValueError, FloatingPointError, OSError, ModuleNotFoundError, RuntimeError) as error:
        message = _explain(error) if isinstance(error, RuntimeError) else str(error)
        if message is None or os.environ.get("MEGAFP4_TRACEBACK"):
            raise
        if os.environ.get("LOCAL_RANK", "0") != "0":
            # Usually every rank has the same error. torchrun ends this one once the first has reported it.
            time.sleep(_SECONDS_FOR_FIRST_RANK_TO_REPORT)
        print(without_wandb_key(f"error: {message}"), file=sys.stderr, flush=True)
        return 1
    return 0 if finished else 128 + signal.SIGTERM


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
