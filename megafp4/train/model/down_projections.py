"""Gives latent attention's two down projections one tensor scale, since a server stacks them into one matrix."""

import functools
from collections.abc import Iterator
from typing import Any

import torch

from megafp4.megatron.latent import LatentAttention


def _pairs(model: torch.nn.Module) -> Iterator[tuple[Any, Any]]:
    for module in model.modules():
        if isinstance(module, LatentAttention) and module.config.q_lora_rank is not None:
            yield module.linear_q_down_proj, module.linear_kv_down_proj


def share_weight_scales(gpt: torch.nn.Module) -> None:
    """Have each down projection of `gpt` take its weight's amax over the other's weight too."""

    def multiply(linear: Any, other: Any, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return linear.core(x, weight, fused_with=[other.weight])

    for first, second in _pairs(gpt):
        first.multiply = functools.partial(multiply, first, second)
        second.multiply = functools.partial(multiply, second, first)


def wait_for_both_weights(model: Any) -> None:
    """Under `overlap_param_gather`, have the data-parallel `model` gather both weights before the first is used.

    Megatron waits for a linear's weight only when that linear runs, so the first would read a stale one.
    """
    for first, second in _pairs(model):
        wait = second._forward_pre_hooks[model.remove_forward_pre_hook_handles[second].id]
        first.register_forward_pre_hook(functools.partial(wait, second))
