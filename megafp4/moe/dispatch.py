"""Moving tokens to their experts and back. No token is dropped, and each expert sees its tokens in order."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from megafp4.parallel import Group, all_gather_rows, all_to_all, rank_in, size_of


def _inverse(permutation: torch.Tensor) -> torch.Tensor:
    return permutation.scatter(0, permutation, torch.arange(len(permutation), device=permutation.device))


def _copy_to_experts(tokens: torch.Tensor, by_expert: torch.Tensor, top_k: int) -> torch.Tensor:
    return tokens.index_select(0, by_expert // top_k)


def _sum_over_experts(rows: torch.Tensor, by_token: torch.Tensor, top_k: int) -> torch.Tensor:
    copies = rows.index_select(0, by_token).view(rows.shape[0] // top_k, top_k, rows.shape[1])
    return copies.sum(dim=1).to(rows.dtype)  # a GPU's autocast sums in float32


class _Route(torch.autograd.Function):
    """Copies each token to its rows among the experts', or adds those rows up again. Each is the other's gradient.

    PyTorch's own gradient of the copy would add a token's rows with atomics, in no fixed order.
    """

    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, by_expert: torch.Tensor, by_token: torch.Tensor, top_k: int, copy: bool
    ) -> Any:
        ctx.save_for_backward(by_token if copy else by_expert)
        ctx.top_k, ctx.copy = top_k, copy
        return _copy_to_experts(x, by_expert, top_k) if copy else _sum_over_experts(x, by_token, top_k)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        opposite = _sum_over_experts if ctx.copy else _copy_to_experts
        return opposite(gradient, ctx.saved_tensors[0], ctx.top_k), None, None, None, None


class Dispatch:
    """Moves one batch's tokens to their experts, and the experts' outputs back.

    Rows are only ever gathered, so results and gradients are deterministic on any device.

    Args:
        experts: Each token's chosen experts, [tokens, top_k].
        num_experts: The number of experts on all ranks together.
        ep_group: The ranks that divide the experts evenly among them, or None. All of them must take part.

    Attributes:
        load: How many tokens of all ranks chose each expert, [num_experts].
        m_splits: The part of `load` that belongs to this rank's experts, [local experts].
    """

    def __init__(self, experts: torch.Tensor, num_experts: int, ep_group: Group) -> None:
        self._shape, self._group = experts.shape, ep_group
        chosen = experts.flatten()
        self._by_expert = chosen.argsort(stable=True)
        self._by_token = _inverse(self._by_expert)
        # bincount would wait for the device.
        counts = chosen.new_zeros(num_experts).scatter_add(0, chosen, torch.ones_like(chosen))
        self._ranks = ranks = size_of(ep_group)
        self.load = self.m_splits = counts
        if ranks == 1:
            return
        # [sender, receiver, the receiver's expert]
        traffic = all_gather_rows(counts, ep_group).wait().view(ranks, ranks, -1)
        rank = rank_in(ep_group)
        self.load, self.m_splits = traffic.sum(dim=0).flatten(), traffic[:, rank].sum(dim=0)
        rows = traffic.sum(dim=2).tolist()
        self._send, self._receive = rows[rank], [sender[rank] for sender in rows]
        local_experts = torch.arange(traffic.shape[2], device=chosen.device).repeat(ranks)
        arrivals = local_experts.repeat_interleave(traffic[:, rank].flatten(), output_size=sum(self._receive))
        self._arrivals_by_expert = arrivals.argsort(stable=True)

    def through(
        self, experts: Callable[..., torch.Tensor], tokens: torch.Tensor, weights: torch.Tensor
    ) -> torch.Tensor:
        """Return the weighted sum of each token's experts, [tokens, features].

        Args:
            experts: Takes this rank's rows sorted by expert, their `m_splits` and their weights. It returns the rows'
                weighted outputs.
            tokens: [tokens, features].
            weights: The router's weight for each chosen expert, [tokens, top_k].
        """
        rows = self._to_ranks(_Route.apply(tokens, self._by_expert, self._by_token, self._shape[1], True))
        row_weights = self._to_ranks(weights.flatten().index_select(0, self._by_expert))
        outputs = experts(rows, self.m_splits, row_weights)
        if self._ranks > 1:
            outputs = outputs.index_select(0, _inverse(self._arrivals_by_expert))
            outputs = all_to_all(outputs, self._receive, self._send, self._group)
        return _Route.apply(outputs, self._by_expert, self._by_token, self._shape[1], False)

    def _to_ranks(self, rows: torch.Tensor) -> torch.Tensor:
        if self._ranks == 1:
            return rows
        if torch.is_grad_enabled() and not rows.requires_grad:
            # Every rank must join the exchange of gradients, even one whose own tokens need none.
            rows.requires_grad_()
        return all_to_all(rows, self._send, self._receive, self._group).index_select(0, self._arrivals_by_expert)
