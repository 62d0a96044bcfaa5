"""Printing, which only rank 0 does."""

import torch.distributed as dist

from megafp4.machine.secrets import without_wandb_key


def say(line: str) -> None:
    """Print `line` on rank 0, with any wandb API key in it hidden."""
    if not dist.is_initialized() or dist.get_rank() == 0:
        print(without_wandb_key(line), flush=True)


def say_fact(label: str, value: object) -> None:
    """Print `label` and `value` as one row of the run's two-column summary."""
    say(f"{label:<15}{value}")
