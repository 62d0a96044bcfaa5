"""Adding up the layers' statistics over microbatches and ranks."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from megafp4.clock import Position
from megafp4.ops.checks import as_integer
from megafp4.parallel import Group
from megafp4.stats.measure import ratios

# Process-wide, since autograd runs backward passes on threads of its own.
_active: list[Collector | None] = [None]


def collector_at(position: Position | None) -> Collector | None:
    """The collector that a layer should record to, if any. Outside `mf.step`, every call is recorded."""
    collector = _active[-1]
    return collector if collector is not None and (position is None or collector.due(position.step)) else None


class Collector:
    """Inside `with collector:`, layers record on every `every`-th step; 0 records nothing."""

    def __init__(self, every: int = 10) -> None:
        self.every = as_integer("every", every, minimum=0)
        self._sums: dict[tuple[str, str], torch.Tensor] = {}

    def __enter__(self) -> Collector:
        _active.append(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _active.pop()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Record nothing, as for a validation pass."""
        _active.append(None)
        try:
            yield
        finally:
            _active.pop()

    def due(self, step: int) -> bool:
        return self.every > 0 and step % self.every == 0

    def has(self, layer: str, tensor: str) -> bool:
        return (layer, tensor) in self._sums

    def add(self, layer: str, tensor: str, sums: torch.Tensor) -> None:
        key = (layer, tensor)
        self._sums[key] = self._sums[key] + sums if key in self._sums else sums

    def reduce(self, group: Group = None) -> dict[str, float]:
        """{"stats/<layer>/<tensor>/<statistic>": value} since the last call.

        Every rank of `group` must call it; the default is all ranks.
        """
        rows = torch.stack(list(self._sums.values())).tolist() if self._sums else []
        by_rank: list[Any] = [dict(zip(self._sums, rows, strict=True))]
        self._sums = {}
        if dist.is_initialized() and dist.get_world_size(group) > 1:
            # Pipeline stages hold different layers, so the names travel with the sums.
            local, by_rank = by_rank[0], [None] * dist.get_world_size(group)
            dist.all_gather_object(by_rank, local, group=group)
        values: dict[str, float] = {}
        for layer, tensor in sorted({key for sums in by_rank for key in sums}):
            parts = [sums[layer, tensor] for sums in by_rank if (layer, tensor) in sums]
            total = [sum(column) for column in zip(*parts, strict=True)]
            if total[0]:
                values |= {f"stats/{layer}/{tensor}/{name}": value for name, value in ratios(total).items()}
        return values
