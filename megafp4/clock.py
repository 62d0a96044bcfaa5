"""Where training stands, which rounding noise each call of a layer gets, and which call a recompute repeats.

Under `mf.step`, noise follows from the position alone. Outside it, a layer counts its own passes.
"""

from __future__ import annotations

import contextlib
import hashlib
import inspect
import itertools
import sys
import weakref
from collections import deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.autograd.function import BackwardCFunction
from torch.utils.checkpoint import _CheckpointFrame

from megafp4.format import NO_DRAW, Draw
from megafp4.format.checks import as_integer
from megafp4.setting import Setting


def hash64(*parts: object) -> int:
    """Return a signed 64-bit hash of `parts` that is the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little", signed=True)


class Draws(NamedTuple):
    """The noise of one call: the weight's, which holds for a whole step, and that of inputs and gradients."""

    weight: Draw = NO_DRAW
    tokens: Draw = NO_DRAW


NO_DRAWS = Draws()


class Position(NamedTuple):
    """What an `mf.step` block says. `backward_pass` is autograd's number for the pass that it began in, or -1."""

    seed: int
    step: int
    microbatch: int
    backward_pass: int = -1
    #: Which part of each sequence this process holds; see `set_sequence_part`.
    sequence_part: int = 0

    def draw(self, of_weight: bool) -> Draw:
        """Return the draw for weights, which holds for the whole step, or else that for inputs and gradients."""
        if self.sequence_part and not of_weight:
            return Draw(hash64(self.seed, self.step, self.microbatch, self.sequence_part))
        return Draw(hash64(self.seed, self.step) if of_weight else hash64(self.seed, self.step, self.microbatch))


@dataclass
class _State:
    seed: int = 0
    restarts: int = 0
    sequence_part: int = 0
    position: Setting[Position] = field(default_factory=Setting)
    # The position's draws in each GPU's memory, so that a CUDA graph replays with new noise.
    device_draws: dict[torch.device, torch.Tensor] = field(default_factory=dict)


state = _State()


def manual_seed(seed: int) -> None:
    """Restart the rounding noise of every layer from `seed`. Use the same one on every rank."""
    state.seed = as_integer("seed", seed)
    state.restarts += 1


def set_sequence_part(part: int) -> None:
    """Say which context-parallel rank this process is, so that under `mf.step` its tokens get noise of their own."""
    state.sequence_part = part


@contextlib.contextmanager
def step(step: int, microbatch: int = 0) -> Iterator[None]:
    """Tell the layers that run inside this block where training stands.

    Args:
        step: The optimizer step. It keys the noise, times the statistics, and has each weight quantized once.
        microbatch: Keys the noise of inputs and gradients. Give data-parallel ranks different ones.
    """
    _refuse_in_capture("enter mf.step")
    numbers = as_integer("step", step), as_integer("microbatch", microbatch)
    handle = state.position.enter(
        Position(state.seed, *numbers, torch._C._current_graph_task_id(), state.sequence_part)
    )
    try:
        _update_device_draws()
        yield
    finally:
        state.position.leave(handle)
        _update_device_draws()


def is_capturing(device: torch.device) -> bool:
    """Return whether work on `device` is being captured into a CUDA graph."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _refuse_in_capture(action: str) -> None:
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(f"{action} before capturing a CUDA graph, or its replays would all draw the same noise")


def _update_device_draws() -> None:
    if state.device_draws and (position := state.position.get()) is not None:
        for slots in list(state.device_draws.values()):
            for of_weight in (False, True):
                slots[int(of_weight)].fill_(position.draw(of_weight).host)


def _draw_at(position: Position, device: torch.device, of_weight: bool) -> Draw:
    if device.type == "cuda":
        # Made by eager calls too, so that the memory exists before a capture starts.
        if device not in state.device_draws:
            _refuse_in_capture("run one warm-up call under mf.step")
            with torch.inference_mode(False):
                state.device_draws[device] = torch.zeros(2, dtype=torch.int64, device=device)
            _update_device_draws()
        if is_capturing(device):
            return Draw(device=state.device_draws[device][int(of_weight)].clone())
    return position.draw(of_weight)


class PassCounter:
    """Counts a layer's passes outside `mf.step`, on the device, so that a CUDA graph replays with new noise."""

    def __init__(self) -> None:
        self._counts: torch.Tensor | None = None
        self._restarts = -1

    def draw(self, device: torch.device, backward: bool, advance: bool) -> Draw:
        """Return the draw at the count of forward or of `backward` passes, after adding one if `advance`."""
        counts = self._counts
        if counts is None or counts.device != device or self._restarts != state.restarts:
            _refuse_in_capture("run one warm-up call outside mf.step, after any mf.manual_seed,")
            with torch.inference_mode(False):
                counts = torch.zeros(2, dtype=torch.int64) if counts is None or counts.is_meta else counts
                counts = self._counts = counts.to(device)
            if self._restarts != state.restarts:
                counts.zero_()
            self._restarts = state.restarts
        count = counts[int(backward)].add_(1) if advance else counts[int(backward)]
        return Draw(hash64(state.seed, "passes", int(backward)), count.clone())


@dataclass(eq=False)
class Moment:
    """When a layer was called, and on which backend. A recompute gets the moment of the call that it repeats."""

    position: Position | None
    backend: str
    #: False for a recompute whose original call could not be told from others. It may draw no noise.
    is_known: bool = True
    #: The forward pass's draw outside `mf.step`.
    draw: Draw | None = None
    #: Whether the statistics have this call's input already.
    input_recorded: bool = False
    #: How many recomputes have taken this moment from among equal ones.
    repeats: int = 0


def unknown_recompute(layer: str) -> RuntimeError:
    """Return the error for a recompute of `layer` whose numbers depend on a moment that is not known."""
    return RuntimeError(
        f"{layer} is being recomputed, and cannot tell which of its calls this repeats, so it would draw other noise. "
        "Enter mf.step inside the function that is recomputed, or use torch.utils.checkpoint"
    )


def in_function_forward() -> bool:
    """Return whether an `autograd.Function`'s `forward` is running, as in a reentrant checkpoint's first pass."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def _running_functions() -> Iterator[BackwardCFunction]:
    """Yield the `ctx` of each `autograd.Function` whose `forward` is running. Only the call stack knows them."""
    frame = sys._getframe()
    while frame.f_back is not None:
        if frame.f_back.f_code is torch.autograd.Function.apply.__code__:
            first = next(iter(frame.f_locals.values()), None)
            first = first[0] if isinstance(first, tuple) and first else first  # a decorator's *args
            if isinstance(first, BackwardCFunction):
                yield first
        frame = frame.f_back


def _recomputed_by_hook(checkpoints: Collection[Any]) -> object | None:
    """Return which of these `ctx` a tensor's hook is recomputing, as in Megatron's `CheckpointWithoutOutput`.

    Autograd is then at some other node. What shows it is a running method of the object that owns the checkpoint.
    """
    frame = sys._getframe()
    while frame.f_back is not None:
        if frame.f_globals.get("__name__", "").startswith("megatron.") and "self" in frame.f_code.co_varnames:
            owner = frame.f_locals["self"]
            for checkpoint in checkpoints:
                # Megatron-Core 0.21 turned the reference around.
                if getattr(owner, "ctx", None) is checkpoint or getattr(checkpoint, "region", None) is owner:
                    return checkpoint
        frame = frame.f_back
    return None


def _open_checkpoints() -> tuple[list[object], object, object]:
    """Return the non-reentrant checkpoints that are recording, the one that is being recomputed, and its pack hook.

    PyTorch's saved-tensor hooks refer to their checkpoint: strongly while they record, and weakly in a recompute.
    """
    autograd, popped, recording = torch._C._autograd, [], list[object]()
    try:
        while (hooks := autograd._top_saved_tensors_default_hooks(True)) is not None:
            autograd._pop_saved_tensors_default_hooks()
            popped.append(hooks)
            if getattr(hooks[0], "__module__", None) == _CheckpointFrame.__module__:
                for value in (cell.cell_contents for cell in inspect.unwrap(hooks[0]).__closure__):
                    if isinstance(value, weakref.ref):
                        return recording, value(), hooks[0]
                    recording += [value] if isinstance(value, _CheckpointFrame) else []
        return recording, None, None
    finally:
        for hooks in reversed(popped):
            autograd._push_saved_tensors_default_hooks(*hooks)


class LayerClock:
    """Gives each call of one layer its moment and its noise.

    A call inside a checkpoint is filed under that checkpoint, and forgotten with it. A recompute takes the calls that
    are filed under the checkpoint which is running it, in their order.
    """

    def __init__(self, passes: PassCounter, latest_step: int | None = None) -> None:
        self.passes, self.latest_step = passes, latest_step
        self._by_checkpoint: weakref.WeakKeyDictionary[Any, list[Moment]] = weakref.WeakKeyDictionary()
        self._replays: weakref.WeakKeyDictionary[Any, Iterator[Moment]] = weakref.WeakKeyDictionary()
        # For other kinds of checkpoint: the calls that await a backward pass. Two are held in case no graph holds them.
        self._pending: weakref.WeakSet[Moment] = weakref.WeakSet()
        self._held: deque[Moment] = deque(maxlen=2)

    def begin_call(self, backend: str, in_order: bool) -> Moment:
        """Return the moment of a call that starts now. Without `in_order`, a recompute may skip or reorder calls."""
        moment = Moment(state.position.get(), backend)
        node, in_function = torch._C._current_autograd_node(), in_function_forward()
        if node is not None or in_function or torch._C._autograd._top_saved_tensors_default_hooks(True):
            recording, repeated, replay = _open_checkpoints()
            if repeated is not None or node is not None:
                moment = self._original(moment, repeated or node, replay or node, in_order)
            else:
                self._await_backward(moment)
            for checkpoint in (*recording, *(_running_functions() if in_function else ())):
                self._by_checkpoint.setdefault(checkpoint, []).append(moment)
        if moment.position is not None:
            self.latest_step = moment.position.step
        return moment

    def possible_positions(self) -> list[Position | None]:
        """Return the position of a call that starts now, and in a backward pass those of the calls it may repeat."""
        now = state.position.get()
        repeated = [moment.position for moment in self._pending] if torch._C._current_graph_task_id() != -1 else []
        return [now, *repeated] if now or not repeated else repeated

    def _await_backward(self, moment: Moment) -> None:
        self._pending.add(moment)
        held = self._held
        # Two calls at one position must not push out one at another, whose recompute would then take their noise.
        if not (
            len(held) == 2 and held[0] in self._pending and held[0].position != held[1].position == moment.position
        ):
            held.append(moment)

    def _original(self, new: Moment, checkpoint: object, replay: object, in_order: bool) -> Moment:
        if checkpoint not in self._by_checkpoint and (hooked := _recomputed_by_hook(self._by_checkpoint)) is not None:
            checkpoint = replay = hooked
        if checkpoint not in self._by_checkpoint:
            candidates = list(self._pending)
        elif in_order:
            return next(self._replays.setdefault(replay, itertools.cycle(self._by_checkpoint[checkpoint])))
        else:
            candidates = self._by_checkpoint[checkpoint]
        if new.position is not None and new.position.backward_pass == torch._C._current_graph_task_id() != -1:
            return new  # the recomputed code has entered `mf.step` itself
        if len({(call.position and call.position[:3], id(call.draw)) for call in candidates}) == 1:
            # In turn, so that each of them ends with a backward pass.
            original = min(candidates, key=lambda call: call.repeats)
            original.repeats += 1
            return original
        return Moment(new.position, new.backend, is_known=False)

    def forward_draws(self, moment: Moment, device: torch.device, changes_output: bool) -> Draws:
        """Return a forward pass's draws. Unless they change its output, an evaluation does not use them up."""
        if moment.position is not None:
            return Draws(_draw_at(moment.position, device, True), _draw_at(moment.position, device, False))
        moment.draw = moment.draw or self.passes.draw(device, backward=not changes_output, advance=changes_output)
        return Draws(moment.draw, moment.draw)

    def backward_draw(self, moment: Moment, device: torch.device) -> Draw:
        """Return the draw for the gradient of the call at `moment`."""
        if moment.position is None:
            return self.passes.draw(device, backward=True, advance=True)
        return _draw_at(moment.position, device, of_weight=False)

    def end_call(self, moment: Moment) -> None:
        """Note that the call at `moment` no longer awaits a backward pass."""
        if self._held:
            self._pending.discard(moment)
