"""The `megafp4` command, as `python -m megafp4` or under `torchrun -m`."""

import sys

from megafp4.commands import main

if __name__ == "__main__":
    sys.exit(main())
