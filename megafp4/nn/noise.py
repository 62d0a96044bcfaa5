"""The noise of one call of a layer: as numbers on the host, or for a graph as a small tensor on the device.

That tensor is int64 [4]: the draws of the weight, the input and the gradient, and 1 if the backward pass is counted.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch
import torch.distributed as dist

from megafp4 import clock
from megafp4.clock import Position, context, hash64
from megafp4.clock.context import Context
from megafp4.format import NO_DRAW, Draw
from megafp4.format.layout import make
from megafp4.recipe import Recipe

# Adding a Python number would wrap it anew at each call.
_ONE = torch.ones((), dtype=torch.int64, device="cpu")


class Identity(NamedTuple):
    """What tells a layer's noise and statistics from those of an equal layer.

    Attributes:
        name: The layer's name.
        copy: 0, or for a deep copy, a number that no other copy has.
        replica: Its data-parallel rank, where DDP or FSDP2 has said so.
        first_rank: The first of the ranks that hold its shards, if it is sharded.
    """

    name: str
    copy: int = 0
    replica: int | None = None
    first_rank: int | None = None

    def key(self, operand: str) -> int:
        """Return the key of one `operand`'s noise. Under `mf.step`, a copy with a name keeps its original's."""
        return hash64(self.name, operand) + (self.copy if "#" in self.name else 0)

    def offset_in_step(self) -> int:
        """Return what is added to the draw for tokens under an `mf.step` that leaves out the microbatch."""
        return _offset(self.replica or 0, 0)

    def offset_outside_step(self) -> int:
        """Return what is added to the draw for tokens outside `mf.step`."""
        rank = self.first_rank if self.replica is None else self.replica
        return _offset(_ranks.default() if rank is None else rank, self.copy)


@functools.lru_cache(maxsize=4096)
def _offset(rank: int, copy: int) -> int:
    return hash64(rank, copy) >> 1 if rank or copy else 0


class _Ranks:
    """Ranks are taken for data-parallel, except those that shard a layer: they also see one batch in the others."""

    first_of_shards: int | None = None

    def default(self) -> int:
        if self.first_of_shards is not None:
            return self.first_of_shards
        return dist.get_rank() if dist.is_initialized() else 0


_ranks = _Ranks()


def note_shards(group: dist.ProcessGroup) -> int:
    """Note that the ranks of `group` hold the shards of a layer, and return the first of them."""
    first = _ranks.first_of_shards = dist.get_global_rank(group, 0)
    return first


class Draws(NamedTuple):
    """The noise of a forward pass: the weight's, which holds for a whole step, and the input's."""

    weight: Draw = NO_DRAW
    tokens: Draw = NO_DRAW


NO_DRAWS = Draws()


def forward_draws(identity: Identity, now: Context, passes: torch.Tensor, recipe: Recipe) -> Draws:
    """Return the draws of a forward pass. `passes` is the layer's count of backward passes."""
    if now.position is not None:
        return Draws(Draw(now.position.weight_draw), _token_draw(identity, now.position))
    bases, count = clock.state.counted_draws, _count_at(identity, now, passes)
    draw = bases.forward if recipe.has_random_output else bases.backward
    return Draws(Draw(draw, count), Draw(draw + identity.offset_outside_step(), count))


def gradient_draw(identity: Identity, position: Position | None, passes: torch.Tensor) -> Draw:
    """Return the draw of a backward pass. Outside `mf.step`, this counts it in `passes`."""
    if position is not None:
        return _token_draw(identity, position)
    return make(Draw, (clock.state.counted_draws.backward + identity.offset_outside_step(), passes.add_(_ONE)))


def on_device(draw: Draw, device: torch.device) -> Draw:
    """Return `draw` for the kernels of `device`."""
    return draw if draw.device is None else Draw(draw.host, draw.device.to(device))


def _token_draw(identity: Identity, position: Position) -> Draw:
    return make(Draw, (position.token_draw + (identity.offset_in_step() if position.is_per_replica else 0), None))


def _count_at(identity: Identity, now: Context, passes: torch.Tensor) -> torch.Tensor:
    """Return the count as it stands. A recompute gets the one that its first pass had."""
    if not context.in_backward() or identity not in now.pass_counts:
        now.pass_counts[identity] = passes.clone()
    return now.pass_counts[identity]


def noise_tensor(identity: Identity, now: Context, passes: torch.Tensor, recipe: Recipe) -> torch.Tensor:
    """Return a call's noise on the device of `passes`. A replay makes it anew, for the step around that replay."""
    device, position = passes.device, now.position
    offsets = identity.offset_in_step(), identity.offset_outside_step()
    if position is not None and position.table is not None:
        noise = position.table[0].clone()
    elif clock.is_capturing(device):
        table = clock.state.tables[device]
        noise = table[0].clone()
        for row, offset in enumerate(offsets, start=1):
            noise = noise.add_(table[row], alpha=offset) if offset else noise
    else:
        columns = zip(*clock.noise_table(position), strict=True)
        sums = [draw + in_step * offsets[0] + outside * offsets[1] for draw, in_step, outside in columns]
        noise = clock.on_host([(each + 2**63) % 2**64 - 2**63 for each in sums], device).to(device, non_blocking=True)
    if recipe.has_random_forward_pass:
        count = _count_at(identity, now, passes)
        noise[:2] += noise[3] * (count if recipe.has_random_output else count + noise[2] - noise[1])
    return noise


def forward_draws_in(noise: torch.Tensor | None) -> Draws:
    """Return the draws of a forward pass, from a `noise_tensor`."""
    return NO_DRAWS if noise is None else Draws(Draw(0, noise[0]), Draw(0, noise[1]))


def gradient_draw_in(noise: torch.Tensor, passes: torch.Tensor) -> torch.Tensor:
    """Return the draw of a backward pass, from a `noise_tensor`. Outside `mf.step`, this counts it in `passes`."""
    passes.add_(noise[3])
    return noise[2] + noise[3] * passes
