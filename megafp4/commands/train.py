"""`megafp4 train`: one rank under a launcher, and otherwise as many as the layout needs."""

import os
from collections.abc import Sequence

from megafp4.train import cli, launch


def main(arguments: Sequence[str], program: str) -> int:
    """Train with the Hydra overrides in `arguments`, and return the exit status."""
    overrides = cli.parse_overrides(arguments, program)
    if "RANK" in os.environ or not launch.asks_for_layout(overrides):
        return cli.main(overrides)
    return launch.main(overrides)
