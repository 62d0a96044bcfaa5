"""The one quantized copy of its weight that a layer keeps under `mf.step`. docs/api.md states the rules."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from megafp4 import clock
from megafp4.format import QuantizedOperand
from megafp4.nn.operands import ResolvedLayer

_optimizer_steps = 0
_writes: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()


# Fused optimizers and Megatron's write to weights without changing their version. A compiled step must not trace this.
@register_optimizer_step_post_hook
@torch._disable_dynamo
def _count_optimizer_step(*_: Any) -> None:
    global _optimizer_steps
    _optimizer_steps += 1


def _count_writes(tensor: torch.Tensor) -> int | None:
    """Return a number that grows whenever the tensor's memory has been written to, even through `.data`.

    A lazy clone marks memory as copy-on-write, and the next write clears the mark. Nothing is copied, since the clone
    is gone by then. Memory that PyTorch does not own, such as a NumPy array's, cannot be marked, and gives None.
    """
    storage = tensor.untyped_storage()
    if not storage.resizable():  # as once NumPy has a view of it, which writes without clearing the mark
        return None
    if not torch._C._is_cow_tensor(tensor):  # type: ignore[attr-defined]
        try:
            torch._lazy_clone(tensor)
        except RuntimeError:
            return None
        vars(storage)["resize_"] = functools.partial(_unmark_and_resize, weakref.proxy(storage))
        _writes[storage] = _writes.get(storage, 0) + 1
    return _writes.get(storage, 0)


def _unmark_and_resize(storage: Any, size: int) -> Any:
    """Stand in for a marked storage's `resize_`, with which FSDP frees and refills a weight.

    PyTorch 2.13 keeps a part of the mark when it swaps the memory, and then fails an assertion at every write.
    """
    storage.data_ptr()  # counts as a write
    vars(storage).pop("resize_", None)
    return storage.resize_(size)


class WeightCache:
    """Holds one weight's layouts, for as long as that weight's memory lives and they are sure to be its own."""

    def __init__(self) -> None:
        self._entry: weakref.WeakKeyDictionary[torch.UntypedStorage, Any] = weakref.WeakKeyDictionary()

    def clear(self) -> None:
        """Drop the copy."""
        if self._entry:
            self._entry.clear()

    def get(
        self,
        empty: QuantizedOperand,
        weights: Sequence[torch.Tensor],
        layer: ResolvedLayer,
        at: clock.Position,
        trains: bool,
    ) -> QuantizedOperand | None:
        """Return the copy of `weights[0]`; or `empty`, which the caller fills; or None if it cannot have one.

        The other `weights` share its tensor scale. `at` is where training stands, and `trains` is False in evaluation.
        """
        # Ranks that reduce the amax together must all miss together, and a rank sees only its own writes.
        can_watch, all_watched = not layer.weight.shared, True
        key: list[Any] = [layer]
        for weight in weights:
            base = weight._base if weight._base is not None else weight
            writes = _count_writes(weight) if can_watch and not base.requires_grad else None
            # A temporary tensor's version says nothing of what was written through another.
            if writes is None and not (isinstance(base, torch.nn.Parameter) or (base.requires_grad and base.is_leaf)):
                return None
            version = (id(base), 0 if weight.is_inference() else weight._version) if writes is None else writes
            place = weight.storage_offset(), weight.shape, weight.stride(), weight.dtype
            key += weakref.ref(weight.untyped_storage()), place, version
            all_watched &= writes is not None
        if not all_watched or layer.weight.random:
            key += at.seed, at.step, clock.state.restarts, _optimizer_steps, trains
        storage = weights[0].untyped_storage()
        cached_key, cached = self._entry.get(storage, (None, None))
        if cached_key == key:
            return cached
        if cached is None:
            self._entry.clear()  # of another weight
        self._entry[storage] = key, empty
        return empty
