"""Lets a job that is told to end, by a scheduler or by Ctrl-C, finish its step and save."""

import signal
import threading
import time
from typing import Any, Self

from megafp4.train.runtime.chores import largest_on_any_rank


class Termination:
    """A context in which SIGTERM and SIGINT only set a flag, so that the run can stop between steps."""

    def __init__(self) -> None:
        self._received, self._received_at = 0, 0.0
        self._previous_handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGINT):
                self._previous_handlers[number] = signal.signal(number, self._on_signal)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous_handlers.items():
            signal.signal(number, handler)

    def _on_signal(self, number: int, _frame: object) -> None:
        # A launcher may pass one Ctrl-C on twice. A later one is from a person who will not wait.
        if number == self._received == signal.SIGINT and time.monotonic() - self._received_at > 1:
            raise KeyboardInterrupt
        self._received, self._received_at = number, time.monotonic()

    def requested(self) -> signal.Signals | None:
        """Return the signal that any rank has had, if any. Every rank must call it, so that all stop at one step."""
        number = largest_on_any_rank(self._received)
        return signal.Signals(number) if number else None
