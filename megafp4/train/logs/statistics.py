"""Sets up the collection of quantization statistics for a run."""

from collections.abc import Collection
from typing import Any

import torch

from megafp4.stats import Collector
from megafp4.stats.gradients import GradientShard
from megafp4.train.config.schema import StatsConfig


def build_collector(config: StatsConfig, layers: Collection[str]) -> Collector:
    """Return the statistics collector that `config` asks for.

    `layers` names the linears of every pipeline stage, which a statistics file's layer patterns are checked against.
    """
    if config.config is None:
        return Collector(config.every, config.per_expert)
    try:
        collector = Collector.from_yaml(config.config, config.per_expert)
        collector.check_layers(layers)
    except ValueError as error:
        raise ValueError(f"stats.config: {error}") from None
    return collector


def gradient_shards(optimizer: Any) -> GradientShard:
    """Return a function from a weight to the range of its flattened gradient that this rank owns.

    Megatron's distributed `optimizer` scatters the summed gradient. Outside that range, a rank's buffer holds only its
    own contribution to the sum.
    """

    def shard(weight: torch.Tensor) -> range:
        for part in optimizer.chained_optimizers:
            if weight in part.model_param_gbuf_map:
                owned = part._get_model_param_range_map(weight)["param"]
                return range(owned.start, owned.end)
        return range(0)

    return shard
