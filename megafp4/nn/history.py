"""Telling which earlier call an activation recompute repeats, so that it gets the same noise."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass

import torch

from megafp4 import clock
from megafp4.nn.noise import Draw

# Far more calls than a pipeline keeps waiting for their backward pass.
_REMEMBERED_CALLS = 256
_COMPILED_NODES = ("CompiledFunction", "megafp4_linear_forward")


@dataclass
class ForwardPass:
    """`order` is the number that autograd would give its next node. `draw` is set only outside `mf.step`."""

    order: int
    position: clock.Position | None
    draw: Draw | None = None
    input_recorded: bool = False


class History:
    def __init__(self) -> None:
        self._passes: deque[ForwardPass] = deque(maxlen=_REMEMBERED_CALLS)
        self._nested: deque[ForwardPass] = deque()

    def begin(self) -> ForwardPass:
        """A new forward pass; or during a backward pass, the one that is being recomputed."""
        new = ForwardPass(torch._C._autograd._get_sequence_nr(), clock.state.position)
        node = torch._C._current_autograd_node()
        if node is None:
            self._passes.append(new)
            self._nested.clear()
            return new
        # A checkpoint within a checkpoint runs without gradients in the outer recompute, and once more in its own.
        # Its node is new by then, and says nothing of the original call.
        if torch.is_grad_enabled():
            return self._nested.popleft() if self._nested else self._repeated_by(node) or new
        self._nested.append(self._repeated_by(node) or new)
        return self._nested[-1]

    def _repeated_by(self, node: torch.autograd.graph.Node) -> ForwardPass | None:
        # A reentrant checkpoint's node is made before the calls that it repeats. Any other kind of recompute is set
        # off by a node that came after them.
        order = node._sequence_nr()
        before = next((earlier for earlier in reversed(self._passes) if earlier.order <= order), None)
        after = next((later for later in self._passes if later.order > order), None)
        # A compiled graph's node is made just before its calls too.
        within = after is not None and after.order == order + 1 and any(kind in node.name() for kind in _COMPILED_NODES)
        return after or before if within or "Checkpoint" in node.name() else before or after
