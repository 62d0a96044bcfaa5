"""The trainer's collector, and what it must know of the optimizer."""

from collections.abc import Collection
from typing import Any

import torch

from megafp4.stats import Collector
from megafp4.stats.gradients import GradientShard
from megafp4.train.config.schema import StatsConfig


def build_collector(config: StatsConfig, layers: Collection[str]) -> Collector:
    """`layers` names the linears of every pipeline stage."""
    if config.config is None:
        return Collector(config.every, config.per_expert)
    try:
        collector = Collector.from_yaml(config.config, config.per_expert)
        collector.check_layers(layers)
    except ValueError as error:
        raise ValueError(f"stats.config: {error}") from None
    return collector


def gradient_shards(optimizer: Any) -> GradientShard:
    """The distributed optimizer scatters the summed gradient. Outside a rank's shard lies only its own share."""

    def shard(weight: torch.Tensor) -> range:
        for part in optimizer.chained_optimizers:
            if weight in part.model_param_gbuf_map:
                owned = part._get_model_param_range_map(weight)["param"]
                return range(owned.start, owned.end)
        return range(0)

    return shard
