"""Where this installation has the shipped recipes, and the trainer's other config files."""

from pathlib import Path


def config_dir() -> Path:
    """Return the folder of the Hydra configs, which is inside the package in a wheel and beside it in a checkout."""
    package = Path(__file__).resolve().parents[1]
    installed = package / "configs"
    return installed if installed.is_dir() else package.parent / "configs"
