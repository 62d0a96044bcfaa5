"""`python -m megafp4.doctor`."""

import sys

from megafp4.doctor.command import main

if __name__ == "__main__":
    sys.exit(main())
