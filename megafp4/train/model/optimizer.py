"""Megatron's AdamW, its learning-rate schedule, and an update that clips and skips without waiting for the device."""

from typing import Any

import torch
import torch.distributed as dist
from megatron.core import optimizer as megatron_optimizer
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler

from megafp4.megatron import compat
from megafp4.train.config.schema import OptimizerConfig


def build_optimizer(config: OptimizerConfig, models: list[Any]) -> Any:
    """Return Megatron's AdamW with the settings in `config`, for the `models` from `wrap_for_training`."""
    settings = megatron_optimizer.OptimizerConfig(
        optimizer="adam",
        lr=config.lr,
        min_lr=config.lr * config.final_lr_share,
        adam_beta1=config.beta1,
        adam_beta2=config.beta2,
        adam_eps=config.eps,
        weight_decay=config.weight_decay,
        clip_grad=config.max_grad_norm,
        use_distributed_optimizer=config.distributed,
        overlap_param_gather=models[0].ddp_config.overlap_param_gather,
        bf16=models[0].config.bf16,
        params_dtype=models[0].config.params_dtype,
    )
    optimizer = megatron_optimizer.get_megatron_optimizer(settings, models)
    for part in optimizer.chained_optimizers:
        # Of the Adams that Megatron may choose, only this one takes the decision to skip from the device.
        adam = torch.optim.AdamW([{"params": []}], fused=True)  # it would refuse the shards, which are views
        adam.param_groups = [adam.defaults | group | {"fused": True} for group in part.optimizer.param_groups]
        part.optimizer = adam
    return optimizer


def build_scheduler(config: OptimizerConfig, optimizer: Any, steps: int) -> OptimizerParamScheduler:
    """Return Megatron's scheduler of `optimizer`'s learning rate and weight decay, for a run of `steps` steps."""
    warmup_steps = round(config.warmup_share * steps)
    return OptimizerParamScheduler(
        optimizer,
        init_lr=0.0,
        max_lr=config.lr,
        min_lr=config.lr * config.final_lr_share,
        lr_warmup_steps=warmup_steps,
        lr_decay_steps=max(steps, warmup_steps + 1),  # a very short run may be all warm-up, which Megatron refuses
        lr_decay_style="WSD" if config.schedule == "wsd" else config.schedule,
        wsd_decay_steps=max(1, round(config.decay_share * steps)),
        lr_wsd_decay_style="linear",
        start_wd=config.weight_decay,
        end_wd=config.weight_decay,
        wd_incr_steps=steps,
        wd_incr_style="constant",
    )


def set_learning_rate(scheduler: OptimizerParamScheduler, step: int) -> float:
    """Give the optimizer the learning rate of `step`, counted from 1, and return it. No earlier call is needed."""
    scheduler.step(step - scheduler.num_steps)
    return scheduler.get_lr({})


def update_weights(optimizer: Any, config: OptimizerConfig, is_skipped: torch.Tensor) -> torch.Tensor:
    """Clip the gradients and update the weights, unless the step is skipped. Return the norm before clipping.

    Megatron's own `step` reads the norm on the host, and looks for non-finite gradients under float16 only.

    Args:
        optimizer: The result of `build_optimizer`.
        config: The settings for clipping.
        is_skipped: A flag on the device, the same on all ranks. This sets it if the norm is not finite.
    """
    optimizer.prepare_grads()
    norm = _gradient_norm(optimizer, is_skipped.device)
    is_skipped |= ~norm.isfinite()
    for part in optimizer.chained_optimizers:
        part.optimizer.found_inf = is_skipped.float()
        if config.max_grad_norm:
            part.optimizer.grad_scale = ((norm + 1e-6) / config.max_grad_norm).clamp(min=1).float()
    optimizer.step_with_ready_grads()
    return norm


def _gradient_norm(optimizer: Any, device: torch.device) -> torch.Tensor:
    squares = torch.zeros(len(optimizer.chained_optimizers), dtype=torch.float64, device=device)
    for part, square in zip(optimizer.chained_optimizers, squares.split(1), strict=True):
        if gradients := compat.gradients_for_norm(part):
            square += torch.stack(torch._foreach_norm(gradients)).double().square().sum()
        dist.all_reduce(square, group=part.get_grad_stats_parallel_group())
    return squares.sum().sqrt()
