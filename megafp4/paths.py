"""Finding the package's configuration files, and flushing files to the disk."""

import os
from pathlib import Path


def config_dir() -> Path:
    """Return the folder of the Hydra configs, which is inside the package in a wheel and beside it in a checkout."""
    package = Path(__file__).resolve().parent
    installed = package / "configs"
    return installed if installed.is_dir() else package.parent / "configs"


def sync(path: Path) -> None:
    """Wait until the file `path`, or the entries of the folder `path`, have been written to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
