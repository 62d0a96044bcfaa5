"""A progress bar for work that turns out to be long."""

from collections.abc import Iterable
from typing import TypeVar

T = TypeVar("T")


def progress(items: Iterable[T], label: str) -> Iterable[T]:
    """Return `items`, and show on stderr how many are done once they have taken a few seconds."""
    from tqdm import tqdm  # here, so that the layers and `doctor` need only PyTorch

    return tqdm(items, label, delay=3, mininterval=1, leave=False)
