"""Causal attention within documents, on PyTorch's fused kernels. Tensors are [sequence, batch, heads, size]."""

import contextlib
import functools
import itertools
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


def can_pack(query: Tensor) -> bool:
    """Return whether flash attention takes these heads, and so all documents in one launch."""
    size = query.shape[3]
    return query.is_cuda and query.dtype in (torch.bfloat16, torch.float16) and size % 8 == 0 and size <= 256


def _packed(tensor: Tensor) -> Tensor:
    return tensor.transpose(0, 1).flatten(0, 1)


def _unpacked(tensor: Tensor, batch: int) -> Tensor:
    return tensor.unflatten(0, (batch, -1)).transpose(0, 1)


def _flash_options(lengths: list[int], device: torch.device) -> tuple[Any, ...]:
    """Return the queries' and the keys' bounds and largest length, no dropout, and that it is causal."""
    bounds = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)
    bounds = bounds.pin_memory().to(device, non_blocking=True)
    return bounds, bounds, max(lengths), max(lengths), 0.0, True


def _flash(query: Tensor, key: Tensor, value: Tensor, lengths: list[int], scale: float | None) -> tuple[Tensor, Tensor]:
    """Return the packed output, and the log of each softmax's sum. `varlen_attn` takes no grouped queries in 2.11."""
    arguments = *map(_packed, (query, key, value)), *_flash_options(lengths, query.device), False
    return torch.ops.aten._flash_attention_forward(*arguments, scale=scale)[:2]


def attention_by_document(
    query: Tensor, key: Tensor, value: Tensor, documents: DocumentLengths, **options: Any
) -> Tensor:
    """Run the causal kernel on each document alone, which needs no mask and skips the scores between documents."""
    lengths = [length for sequence in documents for length in sequence]
    if len(lengths) > len(documents) and can_pack(query) and not options.get("dropout_p"):
        return _unpacked(_flash(query, key, value, lengths, options["scale"])[0], len(documents))
    with sdpa_kernel(_LINEAR_MEMORY_KERNELS) if query.is_cuda else contextlib.nullcontext():
        if all(len(lengths) == 1 for lengths in documents):
            return attention(query, key, value, is_causal=True, **options)
        pieces = (_packed(tensor)[:, None].split(lengths) for tensor in (query, key, value))
        joined = torch.cat([attention(*each, is_causal=True, **options) for each in zip(*pieces, strict=True)])
    return _unpacked(joined[:, 0], len(documents))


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


def _lengths(positions: Tensor) -> list[int]:
    return [length for sequence in lengths_from_positions(positions) or () for length in sequence]


def _fake_packed(query: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    length, batch, heads = query.shape[:3]
    return query.new_empty(query.shape), query.new_empty(heads, batch * length, dtype=torch.float32)


@operator(_fake_packed)
def packed_attention(
    query: Tensor, key: Tensor, value: Tensor, positions: Tensor, scale: float | None
) -> tuple[Tensor, Tensor]:
    """Return `document_attention` where `can_pack` holds, and what spares the backward pass from repeating it."""
    refuse_capture(query.device)
    out, log_sums = _flash(query, key, value, _lengths(positions), scale)
    return _unpacked(out, query.shape[1]).contiguous(), log_sums


@operator(lambda gradient, *arguments: [each.new_empty(each.shape) for each in arguments[:3]])
def packed_attention_backward(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    log_sums: Tensor,
    positions: Tensor,
    scale: float | None,
) -> list[Tensor]:
    """Return the three gradients."""
    tensors, unused = map(_packed, (gradient, query, key, value, out)), query.new_empty(2, dtype=torch.uint64)
    options = _flash_options(_lengths(positions), query.device)
    gradients = torch.ops.aten._flash_attention_backward(*tensors, log_sums, *options, unused, unused, scale=scale)
    return [_unpacked(each, query.shape[1]).contiguous() for each in gradients]


def _keep_packed(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(*inputs[:3], *output, inputs[3])
    ctx.scale = inputs[4]


def _packed_gradients(ctx: Any, gradient: Tensor, _: Any) -> tuple[Tensor | None, ...]:
    return *packed_attention_backward(gradient, *ctx.saved_tensors, ctx.scale), None, None  # type: ignore[call-arg]


torch.library.register_autograd("megafp4::packed_attention", _packed_gradients, setup_context=_keep_packed)
