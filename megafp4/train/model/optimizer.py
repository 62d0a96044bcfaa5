"""Megatron's AdamW, its learning-rate schedule, and an update that skips non-finite gradients."""

import math
from typing import Any

from megatron.core import optimizer as megatron_optimizer
from megatron.core.optimizer.clip_grads import clip_grad_by_total_norm_fp32
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler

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
    return megatron_optimizer.get_megatron_optimizer(settings, models)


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


def update_weights(optimizer: Any, config: OptimizerConfig, loss: float) -> tuple[float, bool]:
    """Clip the gradients and update the weights, unless the gradients or the loss are not finite.

    Megatron's own `step` looks for non-finite gradients under float16 only. The norm and the loss are the same on all
    ranks, so all skip together.

    Args:
        optimizer: The result of `build_optimizer`.
        config: The settings for clipping.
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
    optimizer.step_with_ready_grads()
    return grad_norm, True
