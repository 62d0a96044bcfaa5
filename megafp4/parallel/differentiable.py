"""Collectives that autograd can run backwards."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist

from megafp4.parallel.collectives import Group


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, send: list[int], receive: list[int], group: Group) -> torch.Tensor:
        ctx.reverse = (receive, send, group)
        out = x.new_empty(sum(receive), *x.shape[1:])
        dist.all_to_all_single(out, x.contiguous(), receive, send, group=group)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        return _AllToAll.apply(gradient, *ctx.reverse), None, None, None


def all_to_all(x: torch.Tensor, send: list[int], receive: list[int], group: Group) -> torch.Tensor:
    """Exchange rows between all ranks. The backward pass sends their gradients the opposite way.

    Args:
        x: The rows to send, [sum(send), ...], ordered by the rank that gets them.
        send: How many rows go to each rank.
        receive: How many rows come from each rank.
        group: The process group, which must not be None.

    Returns:
        The received rows, [sum(receive), ...], ordered by the rank that sent them.
    """
    return _AllToAll.apply(x, send, receive, group)


class _SumGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, group: Group) -> torch.Tensor:
        ctx.group = group
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        total = gradient.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=ctx.group)
        return total, None


def sum_gradient(x: torch.Tensor, group: Group) -> torch.Tensor:
    """Pass a tensor on unchanged, and sum its gradient over the ranks in the backward pass.

    Args:
        x: A tensor that every rank holds and applies to its own tokens, such as a bias under sequence parallelism.
        group: The process group, which must not be None.

    Returns:
        A view of `x`.
    """
    return _SumGradient.apply(x, group)
