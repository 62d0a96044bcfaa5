import sys

from megafp4.train.cli import main

if __name__ == "__main__":
    sys.exit(main())
