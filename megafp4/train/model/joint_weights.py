"""Pairs of linears whose weights are read together: latent attention's down projections, and an expert's two."""

import functools
from typing import Any

import torch

from megafp4.megatron.experts import GroupedExperts
from megafp4.megatron.latent import LatentAttention


def _down_projections(module: torch.nn.Module) -> list[Any]:
    if isinstance(module, LatentAttention) and module.config.q_lora_rank is not None:
        return [module.linear_q_down_proj, module.linear_kv_down_proj]
    return []


def share_down_projection_scales(gpt: torch.nn.Module) -> None:
    """Quantize the weights of each layer's two down projections with one tensor scale, as a server stores them."""

    def multiply(linear: Any, other: Any, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return linear.core(x, weight, fused_with=[other.weight])

    for pair in filter(None, map(_down_projections, gpt.modules())):
        for linear, other in (pair, pair[::-1]):
            linear.multiply = functools.partial(multiply, linear, other)


def gather_pairs_together(model: Any) -> None:
    """Have Megatron's data-parallel `model`, under `overlap_param_gather`, wait for both of a pair before either runs.

    It would wait in a hook on each linear. A down projection would then read the other's stale weight, and experts
    with hooks on their linears cannot run them as one pass.
    """
    for parent in model.modules():
        is_experts = isinstance(parent, GroupedExperts)
        for linear in [parent.linear_fc1, parent.linear_fc2] if is_experts else _down_projections(parent):
            wait = linear._forward_pre_hooks.pop(model.remove_forward_pre_hook_handles[linear].id)
            parent.register_forward_pre_hook(functools.partial(wait, linear))
