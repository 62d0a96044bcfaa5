"""What the open `with` blocks say to a layer: the step, the backend and the collector of statistics.

A recompute runs after those blocks have closed, or inside others. Autograd numbers its nodes as it makes them, so the
node that is running tells when the repeated call was made, and a log of contexts tells what was open then.
"""

from __future__ import annotations

import dataclasses
import math
import threading
import weakref
from collections import deque
from dataclasses import dataclass, field
from typing import Any, Literal

import torch

Setting = Literal["position", "backend", "collector"]
_LOGGED_CONTEXTS = 2**14


@dataclass(eq=False, slots=True)
class Context:
    """The settings under which one thread made autograd's nodes from number `start` to before number `end`."""

    position: Any
    backend: str | None
    collector: Any
    #: For each layer that needs it, its count of backward passes at that time.
    pass_counts: dict[Any, torch.Tensor] = field(default_factory=dict)
    thread: int = 0
    start: int = 0
    end: float = math.inf
    latest_call: int = 0
    version: int = -1
    is_logged: bool = False


@dataclass(slots=True)
class _Block:
    setting: Setting
    value: Any
    thread: int
    is_in_backward: bool


class _Recompute:
    """The context of the node that a backward pass is running. That pass holds it, and calls it as it ends."""

    def __init__(self, task: int) -> None:
        self.task, self.has_ended = task, False
        self.context: Context | None = None

    def __call__(self) -> None:
        self.has_ended = True


class _Shared:
    def __init__(self) -> None:
        self.blocks: dict[object, _Block] = {}
        self.log: deque[Context] = deque(maxlen=_LOGGED_CONTEXTS)
        self.version = 0
        #: That of the latest open block of any thread. Compiled code reads it, and is guarded on it.
        self.backend: str | None = None


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.context = Context(None, None, None)
        self.recomputes: list[weakref.ref[_Recompute]] = []


shared, _own = _Shared(), _PerThread()


def enter(setting: Setting, value: Any) -> object:
    """Open a block in which `setting` has this `value`, and return the handle that `leave` takes."""
    if in_function_forward() and not in_backward():
        current()  # a reentrant checkpoint's recompute starts in what was open outside this block
    handle = object()
    shared.blocks[handle] = _Block(setting, value, threading.get_ident(), in_backward())
    _note_change(setting)
    return handle


def leave(handle: object) -> None:
    """Close the block that `enter` gave this handle for. Blocks may end in any order."""
    _note_change(shared.blocks.pop(handle).setting)


def _note_change(setting: Setting) -> None:
    shared.version += 1
    context, now = _own.context, torch._C._autograd._get_sequence_nr()
    context.end, context.latest_call = min(context.end, now), now
    if setting == "backend":
        shared.backend = next((b.value for b in reversed(list(shared.blocks.values())) if b.setting == setting), None)


def start_new_context() -> None:
    """Have the next call start a new context, though no block has changed."""
    shared.version += 1


def keep_for_recompute(setting: Setting, value: Any) -> None:
    """Inside a reentrant checkpoint, have its recompute run with this `value`, without entering a block for it."""
    if in_function_forward():
        start_new_context()
        setattr(current(), setting, value)


def value_of(setting: Setting) -> Any:
    """Return the value of this thread's innermost open block, or None.

    A thread with no block of its own sees the latest open block of any thread, since autograd and `DataParallel` run
    layers on threads that the user never sees.
    """
    return _open_values().get(setting) if shared.blocks else None


def _open_values() -> dict[Setting, Any]:
    thread = threading.get_ident()
    of_any: dict[Setting, Any] = {}
    own: dict[Setting, Any] = {}
    for block in list(shared.blocks.values()):
        (own if block.thread == thread else of_any)[block.setting] = block.value
    return of_any | own


def in_backward() -> bool:
    """Return whether a backward pass is running, so that a layer's forward pass must be a recompute."""
    return torch._C._current_graph_task_id() != -1


def in_function_forward() -> bool:
    """Return whether an `autograd.Function`'s `forward` is running, as in a reentrant checkpoint's first pass."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def current() -> Context:
    """Return the context of a layer's call that starts now. In a backward pass, it is that of the repeated call."""
    if in_backward():
        return _repeated()
    context, now = _own.context, torch._C._autograd._get_sequence_nr()
    if context.version != shared.version:
        # A reentrant checkpoint makes its node before it calls a layer. Any other recomputes from a later one.
        is_closed = context.end != math.inf
        start = context.latest_call if is_closed or in_function_forward() else now
        context.end = min(context.end, start)
        context = _own.context = _from_open_blocks()
        context.thread, context.start, context.version = threading.get_ident(), start, shared.version
    context.latest_call = now
    # Without one of these, nothing can repeat the call.
    if not context.is_logged and (in_function_forward() or torch._C._autograd._top_saved_tensors_default_hooks(True)):
        context.is_logged = True
        shared.log.append(context)
    return context


def _from_open_blocks() -> Context:
    values = _open_values() if shared.blocks else {}
    return Context(values.get("position"), values.get("backend"), values.get("collector"))


def _repeated() -> Context:
    task, node = torch._C._current_graph_task_id(), torch._C._current_autograd_node()
    running = [each for reference in _own.recomputes if (each := reference()) is not None and not each.has_ended]
    if not running or running[-1].task != task:
        running.append(_Recompute(task))
        torch.autograd.Variable._execution_engine.queue_callback(running[-1])
    _own.recomputes = [weakref.ref(each) for each in running]
    # A pass inside a reentrant checkpoint's runs over nodes that the recompute has made.
    original = running[-2].context if len(running) > 1 else node and _logged(node._sequence_nr())
    context, thread = original or _from_open_blocks(), threading.get_ident()
    for block in list(shared.blocks.values()):
        if block.is_in_backward and block.thread == thread:  # the recomputed code has entered it
            context = dataclasses.replace(context, **{block.setting: block.value})
    running[-1].context = context
    return context


def _logged(node: int) -> Context | None:
    """Return the latest context in which a node of this number was made. Each thread numbers its own."""
    log, thread, of_other_thread = shared.log, threading.get_ident(), None
    runs_forward_passes = _own.context.thread == thread  # a GPU's backward passes have a thread of their own
    for index in range(1, len(log) + 1):  # not an iterator, which another thread's new entry would break
        context = log[-index]
        if context.start <= node < context.end:
            if context.thread == thread or not runs_forward_passes:
                return context
            of_other_thread = of_other_thread or context
    if of_other_thread is None and len(log) == _LOGGED_CONTEXTS and node < log[0].start:
        raise RuntimeError(f"a layer cannot repeat a call that was made over {_LOGGED_CONTEXTS} microbatches ago")
    return of_other_thread
