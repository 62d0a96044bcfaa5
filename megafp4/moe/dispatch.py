"""Planning where a batch's tokens go. No token is dropped, and each expert sees its tokens in order."""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.nn.functional as F

from megafp4.moe.route import Exchange, Move, Route, inverse
from megafp4.nn import LinearCore
from megafp4.parallel import Group, all_gather_rows, rank_in, size_of

# What a rank asks of the senders beside its counts: floats as well as 4 bits, or floats alone.
_BOTH, _FLOATS = 1, 2


class Dispatch:
    """Moves one batch's tokens to their experts, and the experts' outputs back.

    Args:
        experts: Each token's chosen experts, [tokens, top_k].
        num_experts: The number of experts on all ranks together.
        ep_group: The ranks that divide the experts evenly among them, or None. All of them must take part.
        shard_group: The ranks that bring different tokens and hold different parts of the same experts, as under
            Megatron's expert tensor parallelism; or None.
        receiver: Between ranks, the core of the experts' first linear if that may get its rows in 4 bits; or None.

    Attributes:
        load: How many tokens of all ranks chose each expert, [num_experts].
        m_splits: The part of `load` that belongs to this rank's experts, [local experts].
        route: The way that the tokens take.
        sends_floats: Whether one of several ranks has no `receiver`, so that all must send floats.
    """

    def __init__(
        self,
        experts: torch.Tensor,
        num_experts: int,
        ep_group: Group,
        shard_group: Group = None,
        receiver: LinearCore | None = None,
    ) -> None:
        chosen = experts.flatten()
        by_expert = chosen.argsort(stable=True)
        # bincount would wait for the device.
        self.load = self.m_splits = chosen.new_zeros(num_experts).scatter_add(0, chosen, torch.ones_like(chosen))
        alone = size_of(ep_group) == size_of(shard_group) == 1
        self.sends_floats = False
        exchange = None if alone else self._plan_exchange(ep_group, shard_group, experts.shape[1], receiver)
        self.route = Route(by_expert.int(), inverse(by_expert).view(experts.shape), exchange)

    def _plan_exchange(self, ep_group: Group, shard_group: Group, top_k: int, receiver: LinearCore | None) -> Exchange:
        """Tell the ranks each other's counts, and widen `load` and `m_splits` to all of them."""
        (ranks, shards), rank, shard = map(size_of, (ep_group, shard_group)), rank_in(ep_group), rank_in(shard_group)
        wish = _FLOATS if receiver is None else _BOTH * receiver.may_record_statistics()
        told = F.pad(self.load, (0, 1), value=wish).unsqueeze(0)
        for group in (ep_group, shard_group):
            told = all_gather_rows(told, group).wait() if size_of(group) > 1 else told
        # [the sender's shard, sender, receiver, the receiver's expert]
        traffic = told[:, :-1].view(shards, ranks, ranks, -1)
        arriving = traffic[:, :, rank]
        self.load, self.m_splits = traffic.sum(dim=(0, 1)).flatten(), arriving.sum(dim=(0, 1))

        # One read, since each waits for the device.
        by_sender = torch.cat([traffic.sum(dim=3).flatten(0, 1), told[:, -1:]], dim=1).tolist()
        self.sends_floats = any(sender[-1] == _FLOATS for sender in by_sender)
        own, received = shard * ranks + rank, [sender[rank] for sender in by_sender]
        by_shard = [received[first : first + ranks] for first in range(0, len(received), ranks)]
        local_experts = torch.arange(arriving.shape[2], device=told.device).repeat(shards * ranks)
        arrivals = local_experts.repeat_interleave(arriving.flatten(), output_size=sum(received))
        return Exchange(
            ep_group,
            send=by_sender[own][:-1],
            receive=by_shard[shard],
            shard_group=shard_group,
            pooled=[sum(rows) for rows in by_shard],
            by_expert=arrivals.argsort(stable=True).int(),
            first_token=sum(sum(sender[:-1]) for sender in by_sender[:own]) // top_k,
            measured=any(sender[-1] for sender in by_sender),
        )

    def joining(self, x: torch.Tensor) -> torch.Tensor:
        """Return `x` so that this rank joins the exchange of its gradient, even if its own part needs none."""
        must_join = self.route.exchange is not None and torch.is_grad_enabled() and not x.requires_grad
        return x.detach().requires_grad_() if must_join else x

    def row_weights(self, weights: torch.Tensor) -> torch.Tensor:
        """Return the router's `weights`, [tokens, top_k], as those of the rows of this rank's experts, [rows]."""
        each_by_itself = self.route._replace(by_token=self.route.by_token.view(-1, 1))
        return Move.apply(self.joining(weights).reshape(-1, 1), True, *each_by_itself).squeeze(1)

    def through(
        self, experts: Callable[..., torch.Tensor], tokens: torch.Tensor, weights: torch.Tensor
    ) -> torch.Tensor:
        """Return the weighted sum of each token's experts, [tokens, features]. The tokens travel as floats.

        Args:
            experts: Takes this rank's rows sorted by expert, their `m_splits` and their weights. It returns the rows'
                weighted outputs.
            tokens: [tokens, features].
            weights: The router's weight for each chosen expert, [tokens, top_k].
        """
        return self.to_tokens(experts(*self.to_experts(tokens, weights)))

    def to_experts(self, tokens: torch.Tensor, weights: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Return what `through` passes to its `experts`."""
        row_weights = self.row_weights(weights)
        return Move.apply(self.joining(tokens), True, *self.route), self.m_splits, row_weights

    def to_tokens(self, rows: torch.Tensor) -> torch.Tensor:
        """Return the sum of each token's `rows`, which are the outputs of this rank's experts."""
        return Move.apply(rows, False, *self.route)
