"""Making a write survive a power cut."""

import os
from pathlib import Path


def sync(path: Path) -> None:
    """Wait until the file `path`, or the entries of the folder `path`, have been written to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
