"""Planning where a batch's tokens go. No token is dropped, and each expert sees its tokens in order."""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.nn.functional as F

from megafp4.clock import context
from megafp4.moe.route import Exchange, Route, inverse
from megafp4.ops.library import operator
from megafp4.parallel import Group, all_gather_rows, group_named, name_of, rank_in, size_of
from megafp4.stats.collector import is_collecting

# What a rank asks of the senders beside its counts: floats as well as 4 bits, or floats alone.
_BOTH, _FLOATS = 1, 2


def _order_of_arrivals(counts: torch.Tensor, rows: int) -> torch.Tensor:
    """Return the order that sorts `rows` rows by expert, given their `counts` as [senders, experts]."""
    experts = torch.arange(counts.shape[1], device=counts.device).repeat(len(counts))
    return experts.repeat_interleave(counts.flatten(), output_size=rows).argsort(stable=True).int()


@operator(lambda load, group, rows: (torch.empty_like(load), load.new_empty(rows, dtype=torch.int32)))
def pool_rows(load: torch.Tensor, group: str, rows: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the sum of the `load` of the ranks of `group`, and the order that sorts all their `rows` by expert."""
    counts = all_gather_rows(load.unsqueeze(0), group_named(group)).wait()
    return counts.sum(dim=0), _order_of_arrivals(counts, rows)


class Dispatch:
    """Moves one batch's tokens to their experts, and the experts' outputs back.

    Args:
        experts: Each token's chosen experts, [tokens, top_k].
        num_experts: The number of experts on all ranks together.
        ep_group: The ranks that divide the experts evenly among them, or None. All of them must take part.
        shard_group: The ranks that bring different tokens and hold different parts of the same experts, as under
            Megatron's expert tensor parallelism; or None. Without `ep_group`, they must bring as many tokens each.
        takes_four_bits: Whether this rank's experts may get their rows in 4 bits from other ranks.

    Attributes:
        load: How many tokens of all ranks chose each expert, [num_experts].
        m_splits: The part of `load` that belongs to this rank's experts, [local experts].
        route: The way that the tokens take.
        sends_floats: Whether one of several ranks does not take 4 bits, so that all must send floats.
    """

    def __init__(
        self,
        experts: torch.Tensor,
        num_experts: int,
        ep_group: Group,
        shard_group: Group = None,
        takes_four_bits: bool = False,
    ) -> None:
        chosen = experts.flatten()
        by_expert = chosen.argsort(stable=True)
        # bincount would wait for the device.
        self.load = self.m_splits = chosen.new_zeros(num_experts).scatter_add(0, chosen, torch.ones_like(chosen))
        self.sends_floats, exchange = False, None
        if ep_group is not None and size_of(ep_group) * size_of(shard_group) > 1:
            exchange = self._plan_exchange(ep_group, shard_group, experts.shape[1], takes_four_bits)
        elif size_of(shard_group) > 1:
            self.m_splits, pooled = pool_rows(self.load, name_of(shard_group), chosen.shape[0] * size_of(shard_group))
            self.load, exchange = self.m_splits, Exchange.among_shards(shard_group, pooled, experts.shape[0])
        self.route = Route(by_expert.int(), inverse(by_expert).view(experts.shape), exchange)

    def _plan_exchange(self, ep_group: Group, shard_group: Group, top_k: int, takes_four_bits: bool) -> Exchange:
        """Tell the ranks each other's counts, and widen `load` and `m_splits` to all of them."""
        (ranks, shards), rank, shard = map(size_of, (ep_group, shard_group)), rank_in(ep_group), rank_in(shard_group)
        wish = _BOTH * is_collecting(context.current()) if takes_four_bits else _FLOATS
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
        return Exchange(
            ep_group,
            send=by_sender[own][:-1],
            receive=by_shard[shard],
            shard_group=shard_group,
            pooled=[sum(rows) for rows in by_shard],
            by_expert=_order_of_arrivals(arriving.flatten(0, 1), sum(received)),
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
        return each_by_itself.move(self.joining(weights).reshape(-1, 1), True).squeeze(1)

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
        return self.route.move(self.joining(tokens), True), self.m_splits, row_weights

    def to_tokens(self, rows: torch.Tensor) -> torch.Tensor:
        """Return the sum of each token's `rows`, which are the outputs of this rank's experts."""
        return self.route.move(rows, False)
