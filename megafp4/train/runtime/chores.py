"""Lets one rank take its time over a chore, such as logging or removing a checkpoint, without timing the others out."""

import contextlib
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import torch
import torch.distributed as dist

from megafp4.train.runtime.watchdog import waiting_for_others

_SECONDS_BETWEEN_SIGNS_OF_LIFE = 0.25

# Over gloo even on GPUs: through NCCL, reading a result would wait for the step's last kernel.
_hosts: dist.ProcessGroup | None = None


@contextlib.contextmanager
def unhurried() -> Iterator[None]:
    """End the block on all ranks together, however long one of them takes. Every rank must enter it.

    A thread on each rank keeps telling the others whether the rank is done. So only a rank that has died or frozen
    runs into the timeout. The block itself must not use `largest_on_any_rank`, or wait for another rank.
    """
    if _hosts is None:
        yield
        return
    done = threading.Event()

    def keep_in_touch() -> None:
        while largest_on_any_rank(not done.wait(_SECONDS_BETWEEN_SIGNS_OF_LIFE)):
            pass

    with ThreadPoolExecutor(1) as thread:
        in_touch = thread.submit(keep_in_touch)
        try:
            yield
        finally:
            done.set()
            with waiting_for_others():
                thread.shutdown()
    in_touch.result()


def largest_on_any_rank(value: int) -> int:
    """Return the largest of all ranks' `value`, without waiting for a GPU. Every rank must call it."""
    if _hosts is None:
        return value
    largest = torch.tensor(int(value), device="cpu")
    dist.all_reduce(largest, dist.ReduceOp.MAX, group=_hosts)
    return int(largest)


def connect_hosts(timeout: timedelta) -> None:
    """Make the group that this module's functions use, within a default process group that exists."""
    global _hosts
    _hosts = dist.new_group(backend="gloo", timeout=timeout) if dist.get_world_size() > 1 else None
