"""`megafp4 train`: one rank under a launcher, and otherwise as many as the layout needs."""

import os
from collections.abc import Sequence
from pathlib import Path

from megafp4.train.command.jobs import run_jobs


def main(arguments: Sequence[str], program: str) -> int:
    """Train with the Hydra overrides in `arguments`, and return the exit status."""
    return run_jobs(arguments, program, _run_one)


def _run_one(arguments: list[str]) -> Path:
    # Imported here, so that --help and tab completion do not wait for them.
    from megafp4.train.command.launch import asks_for_layout, launch
    from megafp4.train.command.rank import train_as_one_rank

    return (
        launch(arguments) if "RANK" not in os.environ and asks_for_layout(arguments) else train_as_one_rank(arguments)
    )
