"""A process-wide value that `with` blocks set, safely from several threads."""

from __future__ import annotations

import threading
from typing import Generic, TypeVar

T = TypeVar("T")


class Setting(Generic[T]):
    """The value of the calling thread's innermost open block.

    A thread with no block of its own sees the latest open block of any thread, since autograd and `DataParallel` run
    layers on threads that the user never sees. Blocks may end in any order.
    """

    def __init__(self) -> None:
        self._open_blocks: dict[object, tuple[int, T]] = {}

    def get(self) -> T | None:
        """Return the value that holds for this thread, or None if no block is open."""
        if not self._open_blocks:
            return None
        blocks, this_thread = list(self._open_blocks.values()), threading.get_ident()
        for thread, value in reversed(blocks):
            if thread == this_thread:
                return value
        return blocks[-1][1] if blocks else None

    def enter(self, value: T) -> object:
        """Open a block in which `value` holds, and return the handle that `leave` takes."""
        handle = object()
        self._open_blocks[handle] = threading.get_ident(), value
        return handle

    def leave(self, handle: object) -> None:
        """Close the block that `enter` gave this handle for."""
        del self._open_blocks[handle]
