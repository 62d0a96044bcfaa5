"""A progress bar for work that turns out to be long."""

from collections.abc import Collection, Iterable
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")


def progress(items: Collection[T], label: str) -> Iterable[T]:
    """Return `items`, and show on stderr how many are done once they have taken a few seconds."""
    return tqdm(items, label, delay=3, mininterval=1, leave=False)
