"""Lets a job that is told to end finish its step and save."""

import signal
import threading
from datetime import timedelta
from typing import Any, Self

import torch
import torch.distributed as dist


class Termination:
    """While this is entered, SIGTERM only sets a flag. Every rank must enter it."""

    def __init__(self, timeout: timedelta) -> None:
        self._timeout = timeout
        self._group: dist.ProcessGroup | None = None
        self._signalled = False
        self._before: Any = None

    def __enter__(self) -> Self:
        # The flag travels between the hosts. Through NCCL, reading it would wait for the step's last kernel.
        if dist.get_backend() != "gloo":
            self._group = dist.new_group(backend="gloo", timeout=self._timeout)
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
        flag = torch.tensor(int(self._signalled), device="cpu")
        dist.all_reduce(flag, group=self._group)
        return bool(flag)
