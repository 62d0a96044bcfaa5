"""Megatron's AdamW, its learning-rate schedule, and an update that skips non-finite gradients."""

import math
from typing import Any

from megatron.core import optimizer as megatron_optimizer
from megatron.core.optimizer.clip_grads import clip_grad_by_total_norm_fp32

from megafp4.train.config.schema import OptimizerConfig


def build_optimizer(config: OptimizerConfig, model: Any) -> Any:
    """Return Megatron's AdamW with the settings in `config`, for a `model` from `wrap_for_training`."""
    settings = megatron_optimizer.OptimizerConfig(
        optimizer="adam",
        lr=config.lr,
        adam_beta1=config.beta1,
        adam_beta2=config.beta2,
        adam_eps=config.eps,
        weight_decay=config.weight_decay,
        clip_grad=config.max_grad_norm,
        use_distributed_optimizer=config.distributed,
        bf16=model.config.bf16,
        params_dtype=model.config.params_dtype,
    )
    return megatron_optimizer.get_megatron_optimizer(settings, [model])


def learning_rate(config: OptimizerConfig, step: int, steps: int) -> float:
    """Return the learning rate at `step` of `steps`, counted from 1: a linear warm-up, then a cosine decay."""
    warmup_steps = round(config.warmup_share * steps)
    if step <= warmup_steps:
        return config.lr * step / warmup_steps
    cosine = (1 + math.cos(math.pi * (step - warmup_steps) / (steps - warmup_steps))) / 2
    return config.lr * (config.final_lr_share + (1 - config.final_lr_share) * cosine)


def update_weights(optimizer: Any, config: OptimizerConfig, lr: float, loss: float) -> tuple[float, bool]:
    """Clip the gradients and update the weights, unless the gradients or the loss are not finite.

    Megatron's own `step` looks for non-finite gradients under float16 only. The norm and the loss are the same on all
    ranks, so all skip together.

    Args:
        optimizer: The result of `build_optimizer`.
        config: The settings for clipping and weight decay.
        lr: This step's learning rate.
        loss: This step's loss.

    Returns:
        The gradients' norm before clipping, and whether the weights were updated.
    """
    optimizer.prepare_grads()
    grad_norm = float(optimizer.get_grad_norm())
    if not (math.isfinite(grad_norm) and math.isfinite(loss)):
        return grad_norm, False
    if config.max_grad_norm:
        for part in optimizer.chained_optimizers:
            clip_grad_by_total_norm_fp32(part.get_parameters(), config.max_grad_norm, grad_norm)
    for group in optimizer.param_groups:
        group.update(lr=lr, weight_decay=config.weight_decay * group["wd_mult"])  # Megatron exempts norms
    optimizer.step_with_ready_grads()
    return grad_norm, True
