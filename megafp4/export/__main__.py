"""`python -m megafp4.export`."""

import sys

from megafp4.export import main

if __name__ == "__main__":
    sys.exit(main())
