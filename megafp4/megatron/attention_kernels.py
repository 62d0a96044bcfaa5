"""Causal attention within documents, on PyTorch's fused kernels. Tensors are [sequence, batch, heads, size]."""

import contextlib
import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from megafp4.clock import is_capturing
from megafp4.megatron.documents import DocumentLengths, lengths_from_positions
from megafp4.ops.library import operator

# PyTorch's remaining kernel would build the mask and the scores.
_LINEAR_MEMORY_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]


def attention(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
    """Call PyTorch's attention with these `options`."""
    context = F.scaled_dot_product_attention(
        query.permute(1, 2, 0, 3),
        key.permute(1, 2, 0, 3),
        value.permute(1, 2, 0, 3),
        enable_gqa=query.shape[2] != key.shape[2],
        **options,
    )
    return context.permute(2, 0, 1, 3)


def attention_by_document(
    query: Tensor, key: Tensor, value: Tensor, documents: DocumentLengths, **options: Any
) -> Tensor:
    """Run the causal kernel on each document alone, which needs no mask and skips the scores between documents."""
    with sdpa_kernel(_LINEAR_MEMORY_KERNELS) if query.is_cuda else contextlib.nullcontext():
        if all(len(lengths) == 1 for lengths in documents):
            return attention(query, key, value, is_causal=True, **options)
        lengths = [length for sequence in documents for length in sequence]
        pieces = (tensor.transpose(0, 1).flatten(0, 1)[:, None].split(lengths) for tensor in (query, key, value))
        joined = torch.cat([attention(*each, is_causal=True, **options) for each in zip(*pieces, strict=True)])
    return joined[:, 0].unflatten(0, (len(documents), -1)).transpose(0, 1)


def refuse_capture(device: torch.device) -> None:
    """Raise if a CUDA graph is being captured, whose replays would all get the documents of this call."""
    if is_capturing(device):
        raise ValueError("a CUDA graph cannot follow the documents in packed_seq_params: leave attention out of it")


def _at_positions(positions: Tensor | None, scale: float | None) -> Any:
    documents = () if positions is None else lengths_from_positions(positions)
    assert documents is not None
    return functools.partial(attention_by_document, documents=documents, scale=scale)


@operator(lambda query, key, value, *_: query.new_empty(*query.shape[:3], value.shape[3]))
def document_attention(
    query: Tensor, key: Tensor, value: Tensor, positions: Tensor | None, scale: float | None
) -> Tensor:
    """Return `attention_by_document` for `positions` on the host, so that one graph serves documents of any lengths.

    None means whole sequences.
    """
    if positions is not None:
        refuse_capture(query.device)
    return _at_positions(positions, scale)(query, key, value).contiguous()


@operator(lambda gradient, *arguments: [each.new_empty(each.shape) for each in arguments[:3]])
def document_attention_backward(
    gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, positions: Tensor | None, scale: float | None
) -> list[Tensor]:
    """Return the three gradients. It repeats the forward pass, since what the kernels save differs with the lengths."""
    pull_back = torch.func.vjp(_at_positions(positions, scale), query, key, value)[1]
    return [each.contiguous() for each in pull_back(gradient)]


def _keep_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.scale = inputs[4]


def _gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    query, key, value, positions = ctx.saved_tensors
    return *document_attention_backward(gradient, query, key, value, positions, ctx.scale), None, None


torch.library.register_autograd("megafp4::document_attention", _gradients, setup_context=_keep_inputs)
