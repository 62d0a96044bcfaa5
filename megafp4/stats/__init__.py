"""Measuring what quantization does to a tensor, and to the layers of a training run."""

from megafp4.stats.collector import Collector
from megafp4.stats.measure import tensor_stats

__all__ = ["Collector", "tensor_stats"]
