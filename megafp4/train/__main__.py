"""Runs one rank of the trainer, as `python -m megafp4.train [overrides]` or under torchrun."""

import sys

from megafp4.train.command.rank import main

if __name__ == "__main__":
    sys.exit(main())
