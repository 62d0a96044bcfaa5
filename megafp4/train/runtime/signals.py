"""Lets a job that is told to end finish its step and save."""

import signal
import threading
from datetime import timedelta
from typing import Any, Self

import torch
import torch.distributed as dist


class Termination:
    """A context in which SIGTERM only sets a flag, so that the run can stop between steps.

    Every rank must enter it. `timeout` is how long `requested` may wait for the other ranks.
    """

    def __init__(self, timeout: timedelta) -> None:
        self._timeout = timeout
        self._group: dist.ProcessGroup | None = None
        self._signalled = False
        self._previous_handler: Any = None

    def __enter__(self) -> Self:
        # The flag travels between the hosts. Through NCCL, reading it would wait for the step's last kernel.
        if dist.get_backend() != "gloo":
            self._group = dist.new_group(backend="gloo", timeout=self._timeout)
        if threading.current_thread() is threading.main_thread():
            self._previous_handler = signal.signal(signal.SIGTERM, self._on_signal)
        return self

    def __exit__(self, *_: object) -> None:
        if self._previous_handler is not None:
            signal.signal(signal.SIGTERM, self._previous_handler)

    def _on_signal(self, *_: object) -> None:
        self._signalled = True

    def requested(self) -> bool:
        """Return whether any rank has had the signal. Every rank must call it, so that all stop at the same step."""
        flag = torch.tensor(int(self._signalled), device="cpu")
        dist.all_reduce(flag, group=self._group)
        return bool(flag)
