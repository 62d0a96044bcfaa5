"""Where the shipped files are."""

from pathlib import Path


def config_dir() -> Path:
    """The hydra configs: inside the package in a wheel, beside it in a checkout."""
    package = Path(__file__).resolve().parent
    installed = package / "configs"
    return installed if installed.is_dir() else package.parent / "configs"
