"""Reads the routers' balancing loss, which Megatron adds to the gradient without returning it."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from megatron.core.transformer.moe.router import TopKRouter

from megafp4.train.config.schema import ModelConfig


class BalancingLoss:
    """Watches the routers in this rank's `chunks` of a `model` with experts.

    Attributes:
        terms: What this rank's routers have computed since the list was cleared. Over all ranks, those of a microbatch
            add up to its mean loss a layer, without `load_balancing_weight`: 1 for an even load.
        value: The mean over the last batch, which `run_batch` sets.
    """

    def __init__(self, chunks: torch.nn.Module, model: ModelConfig) -> None:
        self.terms: list[torch.Tensor] = []
        self.value = 0.0
        self._layers = model.num_layers - model.dense_layers
        for router in (module for module in chunks.modules() if isinstance(module, TopKRouter)):
            attach = router.attach_and_log_load_balancing_loss
            router.attach_and_log_load_balancing_loss = functools.partial(self._record, attach)

    def _record(
        self, attach: Callable[..., Any], scores: torch.Tensor, weight: float, loss: torch.Tensor, *args: Any, **kw: Any
    ) -> Any:
        self.terms.append(loss.detach() / (weight * self._layers))
        return attach(scores, weight, loss, *args, **kw)
