"""Moving tokens to their experts and back. No token is dropped, and each expert sees its tokens in order."""

from __future__ import annotations

import torch

from megafp4.parallel import Group, all_gather_rows, all_to_all, rank_in, size_of


def _inverse(permutation: torch.Tensor) -> torch.Tensor:
    return torch.empty_like(permutation).scatter_(
        0, permutation, torch.arange(len(permutation), device=permutation.device)
    )


class Dispatch:
    """Moves one batch's tokens to their experts, and the experts' outputs back.

    Rows only ever move by permutation, so gradients are deterministic on any device.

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
        # bincount would wait for the device.
        counts = chosen.new_zeros(num_experts).scatter_add_(0, chosen, torch.ones_like(chosen))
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

    def to_experts(self, tokens: torch.Tensor) -> torch.Tensor:
        """Send `tokens`, [tokens, features], to their experts, and return the rows for this rank's, sorted by expert.

        The result is [sum(m_splits), features].
        """
        copies = tokens.unsqueeze(1).expand(*self._shape, tokens.shape[1]).flatten(0, 1)
        rows = copies.index_select(0, self._by_expert)
        if self._ranks == 1:
            return rows
        if torch.is_grad_enabled() and not rows.requires_grad:
            # Every rank must join the exchange of gradients, even one whose own tokens need none.
            rows.requires_grad_()
        return all_to_all(rows, self._send, self._receive, self._group).index_select(0, self._arrivals_by_expert)

    def from_experts(self, rows: torch.Tensor) -> torch.Tensor:
        """Send the experts' output `rows`, [sum(m_splits), features], back, and return [tokens, top_k, features]."""
        if self._ranks > 1:
            rows = rows.index_select(0, _inverse(self._arrivals_by_expert))
            rows = all_to_all(rows, self._receive, self._send, self._group)
        return rows.index_select(0, _inverse(self._by_expert)).view(*self._shape, rows.shape[1])
