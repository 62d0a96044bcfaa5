"""Runs one global batch through Megatron's pipeline schedule."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.pipeline_parallel import get_forward_backward_func

import megafp4 as mf
from megafp4.megatron import document_params
from megafp4.megatron.context_parallel import own_places
from megafp4.train.config.layout import Layout


class Batch(NamedTuple):
    """One global batch, in host memory. Every rank has all of it, and takes its own part.

    Attributes:
        tokens: Token ids, [sequences, length + 1]. The extra token is the label of the last one.
        positions: Each token's position in its document, in the same shape; or None to attend across documents.
    """

    tokens: torch.Tensor
    positions: torch.Tensor | None = None


class Microbatch(NamedTuple):
    """This rank's part of one microbatch. Its tensors are [sequences, length / cp], on the rank's device.

    Attributes:
        number: Its place in the global batch. It keys the rounding noise, so data-parallel ranks draw different noise.
        inputs: The token ids that go in.
        labels: The token that follows each of those.
        loss_weights: The factor on each label's loss, or None if they are all 1.
        documents: Megatron's `packed_seq_params`, or None.
    """

    number: int
    inputs: torch.Tensor
    labels: torch.Tensor
    loss_weights: torch.Tensor | None
    documents: Any


def run_batch(models: list[Any], batch: Batch, layout: Layout, step: int, backward: bool) -> float:
    """Run one global batch through the model, and return its mean loss on every rank.

    Args:
        models: This rank's chunks of the model, from `wrap_for_training`.
        batch: The whole batch.
        layout: How the run is spread over ranks.
        step: The step's number, which chooses the rounding noise.
        backward: Whether to also replace the contents of the model's gradient buffers with this batch's gradient.
    """
    device = next(models[0].parameters()).device
    microbatches = own_microbatches(batch, layout, device)

    def forward(remaining: Iterator[Microbatch], chunk: Any) -> tuple[torch.Tensor, Callable[..., Any]]:
        part = next(remaining)
        with mf.step(step, microbatch=part.number):
            output = chunk(part.inputs, None, None, labels=part.labels, packed_seq_params=part.documents)
        return output, functools.partial(_mean_loss, part.loss_weights, layout.cp)

    for model in models if backward else []:
        model.zero_grad_buffer()
    with torch.set_grad_enabled(backward):
        losses = get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=[iter(microbatches) for _ in models],
            model=models,
            num_microbatches=layout.microbatches,
            seq_length=batch.tokens.shape[1] - 1,
            micro_batch_size=layout.micro_batch_size,
            forward_only=not backward,
        )

    # Only the last stage has losses, and its tensor-parallel ranks all have the same ones.
    total = torch.zeros((), dtype=torch.float64, device=device)
    if losses and parallel_state.get_tensor_model_parallel_rank() == 0:
        total += torch.stack(losses).double().sum()
    dist.all_reduce(total)
    return total.item() / (layout.microbatches * layout.dp)


def own_microbatches(batch: Batch, layout: Layout, device: torch.device) -> list[Microbatch]:
    """Return the microbatches of `batch` that this rank runs, with only its own tokens under context parallelism."""
    size = layout.micro_batch_size
    numbers = range(parallel_state.get_data_parallel_rank(), layout.microbatches * layout.dp, layout.dp)
    places = own_places(batch.tokens.shape[1] - 1, parallel_state.get_context_parallel_group(), torch.device("cpu"))

    def own_parts(whole: torch.Tensor) -> list[torch.Tensor]:
        parts = whole.unflatten(0, (-1, size))[numbers.start :: numbers.step].index_select(2, places)
        # A copy from pageable memory would wait for the previous step's kernels.
        return list(parts.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else parts)

    weights: list[Any] = [None] * len(numbers)
    documents: list[Any] = [None] * len(numbers)
    if batch.positions is not None:
        # A document's first token could only be predicted from the document before, so it is no label.
        is_label = (batch.positions[:, 1:] > 0).float()
        # Scaled over the whole batch, so that every label counts the same in any layout.
        weights = own_parts(is_label * (is_label.numel() / is_label.sum().clamp(min=1)))
        documents = [document_params(batch.positions[number * size : (number + 1) * size, :-1]) for number in numbers]
    columns = numbers, own_parts(batch.tokens[:, :-1]), own_parts(batch.tokens[:, 1:]), weights, documents
    return [Microbatch(*fields) for fields in zip(*columns, strict=True)]


def _mean_loss(weights: torch.Tensor | None, cp: int, token_losses: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return this rank's share of a microbatch's mean loss twice: for the backward pass, and for the log."""
    token_losses = token_losses.float()
    loss = (token_losses if weights is None else token_losses * weights).mean() / cp
    return loss, loss.detach().clone()  # the schedule scales the first in place
