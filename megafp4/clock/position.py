"""Where training stands, and the numbers that key the rounding noise there.

Under `mf.step`, noise follows from the position alone. Outside it, each layer counts its own backward passes.
"""

from __future__ import annotations

import contextlib
import hashlib
import weakref
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from megafp4.clock import context
from megafp4.format.checks import as_integer
from megafp4.machine.pytorch import disable_modes


def hash64(*parts: object) -> int:
    """Return a signed 64-bit hash of `parts` that is the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little", signed=True)


@dataclass(eq=False, slots=True)
class Position:
    """What an `mf.step` block says.

    Attributes:
        sequence_part: Which part of each sequence this process holds; see `set_sequence_part`.
        is_per_replica: Whether the microbatch was left out, so that data-parallel replicas must tell themselves apart.
        table: For a block inside a CUDA graph, where its replays find the `noise_table` of their own step.
    """

    seed: int
    step: int
    microbatch: int
    sequence_part: int = 0
    is_per_replica: bool = False
    table: torch.Tensor | None = None
    _token_draw: int | None = None

    @property
    def weight_draw(self) -> int:
        """The draw for weights, which holds for the whole step."""
        return hash64(self.seed, self.step)

    @property
    def token_draw(self) -> int:
        """The draw for inputs and gradients."""
        if self._token_draw is None:
            part = (self.sequence_part,) if self.sequence_part else ()
            self._token_draw = hash64(self.seed, self.step, self.microbatch, *part)
        return self._token_draw


class CountedDraws(NamedTuple):
    """What a layer adds its count of backward passes to outside `mf.step`, for the draw of each pass."""

    forward: int
    backward: int

    @staticmethod
    def of_seed(seed: int) -> CountedDraws:
        """Return them for `seed`. A forward pass comes before the backward pass that counts it, hence the 1."""
        return CountedDraws(hash64(seed, "passes", 0) + 1, hash64(seed, "passes", 1))


class PassCounter:
    """Counts a layer's backward passes outside `mf.step`, on its device, so that each replay has new noise."""

    def __init__(self, count: int = 0) -> None:
        # Real even in a model of fake tensors. Not a scalar, which on a CPU the compiler would take for a number.
        with torch.inference_mode(False), disable_modes():
            self.count = at_fixed_address(torch.full((1,), count, dtype=torch.int64, device="cpu"))
        state.counters.add(self)

    def move_to(self, device: torch.device) -> None:
        """Keep the count on `device`."""
        with torch.inference_mode(False):
            self.count = at_fixed_address(self.count.to(device))

    def __int__(self) -> int:
        with disable_modes():
            return int(self.count)

    def restart(self, count: int) -> None:
        """Go on from `count`."""
        self.count.fill_(count)
        context.start_new_context()


def at_fixed_address(tensor: torch.Tensor) -> torch.Tensor:
    """Return `tensor`, marked so that the compiler's CUDA graphs use it where it lies, and not a copy."""
    # As `torch._dynamo.mark_static_address` does, whose import takes seconds.
    vars(tensor)["_dynamo_static_input_type"] = "unguarded"
    return tensor


@dataclass
class _State:
    seed: int = 0
    counted_draws: CountedDraws = field(default_factory=lambda: CountedDraws.of_seed(0))
    sequence_part: int = 0
    #: Whether a layer has been captured into a CUDA graph.
    has_captured: bool = False
    latest_step: int | None = None
    counters: weakref.WeakSet[PassCounter] = field(default_factory=weakref.WeakSet)
    #: The layers whose recipes change at some step. Each step is passed to their `reach_step`.
    switching: weakref.WeakSet[Any] = field(default_factory=weakref.WeakSet)
    #: The open block's `noise_table` on each device that can capture graphs, where their replays read it.
    tables: dict[torch.device, torch.Tensor] = field(default_factory=dict)


state = _State()


def manual_seed(seed: int) -> None:
    """Restart the rounding noise of every layer from `seed`. Use the same one on every rank."""
    state.seed = as_integer("seed", seed)
    state.counted_draws = CountedDraws.of_seed(state.seed)
    for counter in list(state.counters):
        counter.restart(0)
    _update_tables()


def set_sequence_part(part: int) -> None:
    """Say which context-parallel rank this process is, so that under `mf.step` its tokens get noise of their own."""
    state.sequence_part = part


class _LeftOut(int):
    """An argument's default, as opposed to an equal number that the caller chose."""


def step(step: int, microbatch: int = _LeftOut(0)) -> contextlib.AbstractContextManager[None]:
    """Tell the layers that run inside this block where training stands.

    Args:
        step: The optimizer step. It keys the noise, and times the statistics and a recipe's switches.
        microbatch: Keys the noise of inputs and gradients. Give data-parallel ranks different ones. If it is left
            out, the ranks of DDP and FSDP2 differ by themselves.
    """
    is_left_out = type(microbatch) is _LeftOut
    step, microbatch = as_integer("step", step), 0 if is_left_out else as_integer("microbatch", microbatch)
    return at(Position(state.seed, step, microbatch, state.sequence_part, is_left_out))


def position_at(step: int, microbatch: int, table: torch.Tensor | None = None) -> Position:
    """Return the position of `mf.step(step, microbatch)`."""
    return Position(state.seed, step, microbatch, state.sequence_part, False, table)


class at(contextlib.ContextDecorator):
    """Runs a block at `position`."""

    def __init__(self, position: Position) -> None:
        self._position = position
        self._handles: list[object] = []

    def __enter__(self) -> None:
        position = self._position
        if state.tables and position.table is None and any(map(is_capturing, state.tables)):
            raise RuntimeError("enter mf.step before capturing a CUDA graph, or its replays would draw the same noise")
        state.latest_step = position.step
        if state.switching:
            for layer in list(state.switching):
                layer.reach_step(position.step)
        self._handles.append(context.enter("position", position))
        if state.tables:
            _update_tables()

    def __exit__(self, *_: object) -> None:
        context.leave(self._handles.pop())
        if state.tables:
            _update_tables()


def noise_table(position: Position | None) -> list[list[int]]:
    """Return the numbers from which a replayed graph makes its draws at `position`, or outside `mf.step`.

    The first row has the draws of the weight, the input and the gradient, and then 1 if passes are to be counted. The
    others say which of those get a layer's offset: the one for a left-out microbatch, and the one outside `mf.step`.
    """
    if position is None:
        forward, backward = state.counted_draws
        return [[forward, forward, backward, 1], [0, 0, 0, 0], [0, 1, 1, 0]]
    draws, offset = [position.weight_draw, position.token_draw, position.token_draw, 0], int(position.is_per_replica)
    return [draws, [0, offset, offset, 0], [0, 0, 0, 0]]


def on_host(numbers: list[Any], device: torch.device) -> torch.Tensor:
    """Return `numbers` as int64, in memory from which a copy to `device` does not wait for that device's work."""
    tensor = torch.tensor(numbers, dtype=torch.int64, device="cpu")
    return tensor.pin_memory() if device.type == "cuda" else tensor


def keep_table_on(device: torch.device) -> None:
    """Have the open block's `noise_table` in the memory of `device` from now on."""
    if device not in state.tables:
        if is_capturing(device):
            raise RuntimeError("run one warm-up call before capturing a CUDA graph")
        with torch.inference_mode(False):
            state.tables[device] = torch.empty(3, 4, dtype=torch.int64, device=device)
        _update_tables()


def _update_tables() -> None:
    for device, table in list(state.tables.items()):
        if not is_capturing(device):
            table.copy_(on_host(noise_table(context.value_of("position")), device), non_blocking=True)


#: The emulator's graph that is being captured, if there is one.
emulated_captures: list[Any] = []


def is_capturing(device: torch.device) -> bool:
    """Return whether work on `device` is being captured into a CUDA graph."""
    return bool(emulated_captures) or (device.type == "cuda" and torch.cuda.is_current_stream_capturing())
