"""Counting the zeros in each expert's weight gradient."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch

#: The part of a weight's flattened gradient that is complete on this rank.
GradientShard = Callable[[torch.Tensor], range]


class ExpertWeights(NamedTuple):
    """A stack of experts' weights whose gradient a recorded backward pass has added to.

    Attributes:
        weight: The stack, [experts, out, in].
        in_main_grad: Whether its gradient is `weight.main_grad`, as under Megatron, instead of `weight.grad`.
    """

    weight: torch.Tensor
    in_main_grad: bool

    def gradient(self) -> torch.Tensor | None:
        """Return the gradient as it stands now, [experts, out, in], or None if there is none."""
        if self.in_main_grad:
            return getattr(self.weight, "main_grad", None)
        return self.weight.grad if self.weight.is_leaf else None


def count_zeros(gradient: torch.Tensor, shard: range | None) -> torch.Tensor:
    """Return each expert's number of elements and of zeros in `gradient`, [experts, out, in], as float64 [experts, 2].

    With a `shard`, only that range of the flattened gradient counts.
    """
    flat, size = gradient.detach().reshape(-1), gradient.shape[1:].numel()
    shard = range(len(flat)) if shard is None else shard
    # One expert at a time, since a mask of the whole stack would take gigabytes.
    parts = [flat[max(start, shard.start) : min(start + size, shard.stop)] for start in range(0, len(flat), size)]
    nonzero = torch.stack([part.count_nonzero() for part in parts])
    elements = (torch.arange(len(parts) + 1, device=flat.device) * size).clamp(shard.start, shard.stop).diff()
    return torch.stack([elements, elements - nonzero], dim=1).double()
