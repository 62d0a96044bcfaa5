"""Ends a job that is stuck for good, as on a file system that hangs, so that it does not hold its GPUs for ever."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterator

_TIMEOUTS = 6
_open_waits = 0


@contextlib.contextmanager
def waiting_for_others() -> Iterator[None]:
    """Mark a wait for another process, which ends by itself if it is stuck, and so ends the wait."""
    global _open_waits
    _open_waits += 1
    try:
        yield
    finally:
        _open_waits -= 1


@contextlib.contextmanager
def ending_if_stuck(timeout_seconds: float) -> Iterator[None]:
    """End this process if the calling thread does no work at all for six times `timeout_seconds`."""
    clock, done = time.pthread_getcpuclockid(threading.get_ident()), threading.Event()

    def watch() -> None:
        idle, worked = 0, 0
        while idle < _TIMEOUTS:  # counted in waits, so that a suspended job loses only one
            if done.wait(timeout_seconds):
                return
            before, worked = worked, time.clock_gettime_ns(clock)
            idle = idle + 1 if worked == before and not _open_waits else 0
        message = f"error: nothing has happened for {_TIMEOUTS} times parallel.timeout_seconds, as when a file system"
        print(f"{message} hangs; the same command resumes the run", file=sys.stderr, flush=True)
        os._exit(1)

    (thread := threading.Thread(target=watch, daemon=True)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()
