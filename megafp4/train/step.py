"""Runs one global batch through Megatron's pipeline schedule."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.pipeline_parallel import get_forward_backward_func

import megafp4 as mf
from megafp4.train.config.layout import Layout


def run_batch(model: Any, batch: torch.Tensor, layout: Layout, step: int, backward: bool) -> float:
    """Run one global batch through the model, and return its mean loss on every rank.

    Args:
        model: This rank's model, from `wrap_for_training`.
        batch: Token ids, [sequences, length + 1]. Every rank passes the whole batch, and takes its own microbatches.
        layout: How the run is spread over ranks.
        step: The step's number, which chooses the rounding noise.
        backward: Whether to also replace the contents of the model's gradient buffers with this batch's gradient.
    """
    microbatches = list(enumerate(batch.split(layout.micro_batch_size)))
    own_microbatches = microbatches[parallel_state.get_data_parallel_rank() :: layout.dp]

    def forward(remaining: Iterator[tuple[int, torch.Tensor]], stage: Any) -> tuple[torch.Tensor, Callable[..., Any]]:
        # The index in the whole batch keys the rounding noise, so data-parallel ranks draw different noise.
        index, tokens = next(remaining)
        with mf.step(step, microbatch=index):
            output = stage(tokens[:, :-1].contiguous(), None, None, labels=tokens[:, 1:].contiguous())
        return output, _mean_loss

    if backward:
        model.zero_grad_buffer()
    with torch.set_grad_enabled(backward):
        losses = get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=iter(own_microbatches),
            model=[model],
            num_microbatches=layout.microbatches,
            seq_length=batch.shape[1] - 1,
            micro_batch_size=layout.micro_batch_size,
            forward_only=not backward,
        )

    # Only the last stage has losses, and its tensor-parallel ranks all have the same ones.
    total = torch.zeros((), dtype=torch.float64, device=batch.device)
    if losses and parallel_state.get_tensor_model_parallel_rank() == 0:
        total += torch.stack(losses).double().sum()
    dist.all_reduce(total)
    return total.item() / len(microbatches)


def _mean_loss(token_losses: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    loss = token_losses.float().mean()
    return loss, loss.detach().clone()  # the schedule scales the first in place
