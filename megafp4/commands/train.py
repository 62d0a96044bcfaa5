"""`megafp4 train`: one rank under a launcher, and otherwise as many as the layout needs."""

import os
from collections.abc import Sequence

from megafp4.train import cli, launch


def main(arguments: Sequence[str], program: str) -> int:
    """Train with the Hydra overrides in `arguments`, and return the exit status."""
    return cli.run_jobs(arguments, program, _run_one)


def _run_one(overrides: list[str]) -> int:
    if "RANK" in os.environ or not launch.asks_for_layout(overrides):
        return cli.train_as_one_rank(overrides)
    return launch.launch(overrides)
