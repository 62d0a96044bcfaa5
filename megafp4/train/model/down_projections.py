"""Gives latent attention's two down projections one tensor scale, since a server stacks them into one matrix."""

import torch

from megafp4.megatron.latent import LatentAttention


def share_weight_scales(gpt: torch.nn.Module) -> None:
    """Have each down projection of `gpt` take its weight's amax over the other's weight too."""
    for module in gpt.modules():
        if isinstance(module, LatentAttention) and module.config.q_lora_rank is not None:
            first, second = module.linear_q_down_proj, module.linear_kv_down_proj
            first.fused_with, second.fused_with = (second,), (first,)
