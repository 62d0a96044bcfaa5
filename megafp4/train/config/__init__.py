"""The trainer's settings: their types, how they are read, and the layout over ranks that follows from them."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from megafp4.train.config.loading import load_config, run_directory

__all__ = ["load_config", "run_directory"]


def __getattr__(name: str) -> Any:
    # Imported on first use: `loading` reads run folders and pretrained models, whose modules import `schema` from here.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from megafp4.train.config import loading

    return getattr(loading, name)
