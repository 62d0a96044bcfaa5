"""Where training stands. The state is process-wide, since autograd runs backward passes on threads of its own."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import operator
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch


def hash64(*parts: object) -> int:
    """A signed 64-bit hash that is the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little", signed=True)


@dataclass(frozen=True)
class Position:
    seed: int
    step: int
    microbatch: int

    @functools.cached_property
    def draws(self) -> tuple[int, int]:
        """The noise draw of the whole step, for weights, and that of the microbatch."""
        return hash64(self.seed, self.step), hash64(self.seed, self.step, self.microbatch)


@dataclass
class _State:
    seed: int = 0
    restarts: int = 0
    position: Position | None = None
    device_draws: dict[torch.device, torch.Tensor] = field(default_factory=dict)


state = _State()


def manual_seed(seed: int) -> None:
    """Restart the rounding noise of every layer. Use the same seed on every rank."""
    state.seed = _whole_number("seed", seed)
    state.restarts += 1


def in_backward() -> bool:
    """Whether autograd is running. A layer's forward pass then is an activation recompute."""
    return torch._C._current_graph_task_id() != -1


def refuse_in_capture(action: str) -> None:
    """Setting up noise inside a CUDA graph would set it up again at each replay, which then repeats its noise."""
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(f"{action} before capturing a CUDA graph, or its replays would all draw the same noise")


def device_draws(device: torch.device) -> torch.Tensor:
    """The position's draws in device memory, rewritten at each move, so that a CUDA graph replays with new noise."""
    if device not in state.device_draws:
        refuse_in_capture("run one warm-up call under mf.step")
        with torch.inference_mode(False):
            state.device_draws[device] = torch.zeros(2, dtype=torch.int64, device=device)
        _move_to(state.position)
    return state.device_draws[device]


def _move_to(position: Position | None) -> None:
    state.position = position
    if position is not None:
        for draws in state.device_draws.values():
            for slot, value in zip(draws, position.draws, strict=True):
                slot.fill_(value)


def _whole_number(name: str, value: int) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, got {type(value).__name__}") from None


@contextlib.contextmanager
def step(step: int, microbatch: int = 0) -> Iterator[None]:
    """Key the noise and time the statistics, and promise that weights do not change while `step` stays the same."""
    refuse_in_capture("enter mf.step")
    outer = state.position
    _move_to(Position(state.seed, _whole_number("step", step), _whole_number("microbatch", microbatch)))
    try:
        yield
    finally:
        _move_to(outer)
