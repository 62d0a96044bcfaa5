"""Lets a job that is told to end finish its step and save."""

import signal
import threading
from typing import Any, Self

import torch
import torch.distributed as dist


class Termination:
    """While this is entered, SIGTERM only sets a flag."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._signalled = False
        self._before: Any = None

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._before = signal.signal(signal.SIGTERM, self._note)
        return self

    def __exit__(self, *_: object) -> None:
        if self._before is not None:
            signal.signal(signal.SIGTERM, self._before)

    def _note(self, *_: object) -> None:
        self._signalled = True

    def requested(self) -> bool:
        """Whether any rank has had the signal. Every rank must call it, so that all stop at the same step."""
        flag = torch.tensor(int(self._signalled), device=self._device)
        dist.all_reduce(flag)
        return bool(flag)
