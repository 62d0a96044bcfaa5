"""Starts the trainer on this machine, with as many ranks as its layout needs. scripts/train.sh runs this."""

import logging
import os
import signal
import sys
from collections.abc import Sequence

import torch
from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from megafp4.gpus import usable_gpus
from megafp4.recipe import recipe_from_dict
from megafp4.train.cli import parse_overrides
from megafp4.train.config.layout import plan_layout, ranks_needed
from megafp4.train.config.loading import load_config

_LAYOUT_KEYS = {"parallel", "parallel.tp", "parallel.cp", "parallel.pp", "parallel.ep", "parallel.dp"}


def plan_launch(overrides: Sequence[str], gpus: int) -> tuple[int, list[str]]:
    """Choose how many ranks to start: two tensor-parallel ones, unless a layout is asked for or there is one GPU.

    Args:
        overrides: The user's Hydra overrides.
        gpus: The number of usable GPUs, or 0 to train on the CPU.

    Returns:
        The number of ranks, and the overrides to give each of them.
    """
    # The first release took "parallel.cp=1" and kept its two ranks, which are part of a default run folder's name.
    settings = (override.lstrip("+") for override in overrides)
    asks_for_layout = any(each.partition("=")[0] in _LAYOUT_KEYS and each != "parallel.cp=1" for each in settings)
    overrides = list(overrides) if asks_for_layout or gpus == 1 else ["parallel.tp=2", *overrides]
    config = load_config(overrides)
    ranks = ranks_needed(config)
    plan_layout(config, ranks, nvfp4=recipe_from_dict(config.recipe).enabled)
    if 0 < gpus < ranks:
        raise ValueError(f"this layout needs {ranks} GPUs, and there are {gpus}; CUDA_VISIBLE_DEVICES= uses the CPU")
    return ranks, overrides


def main() -> int:
    """Start the ranks that the overrides in `sys.argv` need, wait for them, and return the job's exit status."""
    try:
        ranks, overrides = plan_launch(parse_overrides(None, "scripts/train.sh"), usable_gpus())
    except (ValueError, ModuleNotFoundError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    # torchrun would give each rank one thread, however many cores there are.
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, torch.get_num_threads() // ranks)))
    # A rank that fails says why. torchrun's account of ending the others would bury that.
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    try:
        torchrun.main(
            ["--standalone", "--local-addr=localhost", f"--nproc-per-node={ranks}", "-m", "megafp4.train", *overrides]
        )
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        if failure.exitcode < 0:
            print(f"error: rank {rank} was ended by {failure.signal_name()}", file=sys.stderr)
        return 128 + signal.SIGTERM if failure.exitcode == 128 + signal.SIGTERM else 1
    except SignalException as error:
        return 128 + error.sigval
    return 0


if __name__ == "__main__":
    sys.exit(main())
