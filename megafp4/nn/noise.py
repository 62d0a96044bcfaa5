"""Which noise a layer's call gets.

Under `mf.step` that follows from the position alone. Outside it, a layer counts its own forward and backward passes,
on the device, so that a CUDA graph replays with new noise.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch

from megafp4 import clock


class Draw(NamedTuple):
    """A host part and a device part, both added to an operand's key."""

    host: int = 0
    device: torch.Tensor | None = None


NO_DRAW = Draw()


@functools.lru_cache(maxsize=2**16)
def _operand_key(layer: str, operand: str) -> int:
    return clock.hash64(layer, operand)


def operand_key(layer: str, operand: str, draw: Draw) -> int:
    return (_operand_key(layer, operand) + draw.host + 2**63) % 2**64 - 2**63


def capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def draws_at(position: clock.Position, device: torch.device) -> tuple[Draw, Draw]:
    """The draw for weights, which holds for the whole step, and the microbatch's."""
    if device.type == "cuda":
        # Asked for in eager calls too, so that the memory exists before a capture starts.
        on_device = clock.device_draws(device)
        if capturing(device):
            of_step, of_microbatch = on_device.clone()
            return Draw(device=of_step), Draw(device=of_microbatch)
    step, microbatch = position.draws
    return Draw(step), Draw(microbatch)


class PassCounter:
    """The draws of one layer outside `mf.step`."""

    def __init__(self) -> None:
        self._counts: torch.Tensor | None = None
        self._restarts = -1

    def _current(self, device: torch.device) -> torch.Tensor:
        if self._counts is not None and self._counts.device == device and self._restarts == clock.state.restarts:
            return self._counts
        clock.refuse_in_capture("run one warm-up call outside mf.step, after any mf.manual_seed,")
        with torch.inference_mode(False):
            if self._counts is None or self._counts.is_meta:
                self._counts = torch.zeros(2, dtype=torch.int64, device=device)
            self._counts = self._counts.to(device)
        if self._restarts != clock.state.restarts:
            self._counts.zero_()
            self._restarts = clock.state.restarts
        return self._counts

    def _draw(self, direction: int, device: torch.device, advance: bool) -> Draw:
        count = self._current(device)[direction]
        if advance:
            count += 1
        return Draw(clock.hash64(clock.state.seed, "passes", direction), count.clone())

    def forward(self, device: torch.device) -> Draw:
        return self._draw(0, device, advance=True)

    def upcoming_backward(self, device: torch.device) -> Draw:
        """For noise that only the backward pass sees. An evaluation or a recompute does not move it."""
        return self._draw(1, device, advance=False)

    def backward(self, device: torch.device) -> Draw:
        return self._draw(1, device, advance=True)
