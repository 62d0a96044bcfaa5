"""Ends a job that is stuck for good, as on a file system that hangs, so that it does not hold its GPUs for ever."""

import contextlib
import faulthandler
import os
import sys
import threading
import time
from collections.abc import Iterator

_TIMEOUTS = 6


@contextlib.contextmanager
def ending_if_stuck(timeout_seconds: float) -> Iterator[None]:
    """End this process if the calling thread does no work at all for six times `timeout_seconds`.

    One rank's is enough. It stands still too when it waits for another, and the others end when it does.
    """
    clock, done = time.pthread_getcpuclockid(threading.get_ident()), threading.Event()

    def watch() -> None:
        idle, worked = 0, 0
        while idle < _TIMEOUTS:
            # A read from a mapped file can hang with the interpreter's lock held, which stops this thread too.
            faulthandler.dump_traceback_later((_TIMEOUTS + 1) * timeout_seconds, exit=True, file=2)
            if done.wait(timeout_seconds):
                return faulthandler.cancel_dump_traceback_later()
            before, worked = worked, time.clock_gettime_ns(clock)
            idle = idle + 1 if worked == before else 0
        message = f"error: nothing has happened for {_TIMEOUTS} times parallel.timeout_seconds, as when a file system"
        print(f"{message} hangs; the same command resumes the run", file=sys.stderr, flush=True)
        os._exit(1)

    (thread := threading.Thread(target=watch, daemon=True)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()
