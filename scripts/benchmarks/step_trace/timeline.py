"""The launches of a step, when the host made each, and when a B200 would be done with them."""

import contextlib
import time
from collections.abc import Iterator
from typing import NamedTuple

from megafp4.train.plan import b200

# What the driver takes of the host's time for one launch.
DRIVER_SECONDS = 3e-6


class Launch(NamedTuple):
    name: str
    bytes: float = 0
    flops: float = 0
    flop_rate: float = b200.BFLOAT16_FLOPS
    instructions: float = 0
    sent_bytes: float = 0

    @property
    def seconds(self) -> float:
        """Whichever of its resources takes longest. No two launches overlap."""
        return b200.KERNEL_SECONDS + max(
            self.bytes / b200.BYTES_PER_SECOND,
            self.flops / self.flop_rate,
            self.instructions / b200.INSTRUCTIONS_PER_SECOND,
            self.sent_bytes / b200.LINK_BYTES_PER_SECOND,
        )


class Timeline:
    """Its host's clock stands still while the tracing itself runs."""

    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        self.launches: list[Launch] = []
        self.host_seconds = self.device_done = self._waited = 0.0
        self._since, self.is_paused = time.thread_time(), False

    @contextlib.contextmanager
    def paused(self, overhead: float = 0.0) -> Iterator[None]:
        """`overhead` is what it has cost the tracing to get here."""
        if self.is_paused:
            yield
            return
        self.host_seconds += time.thread_time() - self._since - overhead
        self.is_paused = True
        try:
            yield
        finally:
            self._since, self.is_paused = time.thread_time(), False

    def add(self, launch: Launch) -> None:
        self.launches.append(launch)
        self.host_seconds += DRIVER_SECONDS
        self.device_done = max(self.device_done, self.host_seconds + self._waited) + launch.seconds

    def wait(self) -> None:
        """The host reads a result."""
        self._waited = max(self._waited, self.device_done - self.host_seconds)


timeline = Timeline()
