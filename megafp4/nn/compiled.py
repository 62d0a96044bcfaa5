"""A layer's passes as two opaque ops, which is how `torch.compile` sees them.

Noise, weight caches, recipe switches and statistics all change from step to step. Inside an op they need no guards.
"""

from __future__ import annotations

import itertools
import weakref
from typing import Any

import torch

from megafp4.nn.function import backward_pass, forward_pass
from megafp4.ops.defining import register

# A replayed CUDA graph would skip the Python inside.
_TAGS = (torch.Tag.cudagraph_unsafe, torch.Tag.pt2_compliant_tag)
_cores: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_numbers = itertools.count()


def new_handle(core: object) -> torch.Tensor:
    """How an op finds a core. It is a tensor so that a model's equal blocks share one compiled graph."""
    number = next(_numbers)
    _cores[number] = core
    with torch.inference_mode(False):
        return torch.tensor(number, device="cpu")


def _forward(
    handle: torch.Tensor,
    x: torch.Tensor,
    weight: torch.Tensor,
    fused_with: list[torch.Tensor],
    m_splits: torch.Tensor | None,
    rows: int,
    dtype: torch.dtype,
    needs: list[bool],
) -> tuple[torch.Tensor, torch.Tensor]:
    """The output, and a ticket that keeps what the backward pass needs alive for as long as autograd keeps it."""
    x = x.contiguous()
    call = _cores[int(handle)].begin_call(x, weight, fused_with, m_splits, dtype, grad_enabled=needs[2])
    out, context, saved = forward_pass(call, x, weight.contiguous(), needs[0], needs[1])
    ticket = torch.zeros(1, device="cpu")
    # The compiler may reuse the memory of x, since it does not know that it is kept.
    vars(ticket.untyped_storage())["kept"] = context, [part.clone() if part is x else part for part in saved]
    return out, ticket


def _backward(ticket: torch.Tensor, dy: torch.Tensor, weight: torch.Tensor, *_: Any) -> list[torch.Tensor]:
    kept = vars(ticket.untyped_storage()).get("kept")
    if kept is None:
        raise RuntimeError("a compiled NVFP4 layer cannot run under saved-tensor hooks that copy CPU tensors")
    context, saved = kept
    return [gradient for gradient in backward_pass(context, saved, weight.contiguous(), dy) if gradient is not None]


def _fake_forward(
    handle: Any, x: torch.Tensor, weight: torch.Tensor, fused_with: Any, m_splits: Any, rows: int, dtype: Any, _: Any
) -> tuple[torch.Tensor, torch.Tensor]:
    return x.new_empty(rows, weight.shape[-2], dtype=dtype), torch.empty(1, device="cpu")


def _fake_backward(
    ticket: Any, dy: torch.Tensor, weight: torch.Tensor, rows: int, dtype: torch.dtype, needs: list[bool]
) -> list[torch.Tensor]:
    gradients = dy.new_empty(rows, weight.shape[-1], dtype=dtype), weight.new_empty(weight.shape)
    return list(itertools.compress(gradients, needs))


# `needs` says whether x and the weight want gradients, and whether gradients are enabled.
linear_forward = register(
    "linear_forward(Tensor handle, Tensor x, Tensor weight, Tensor[] fused_with, Tensor? m_splits, SymInt rows, "
    "ScalarType dtype, bool[] needs) -> (Tensor, Tensor)",
    _forward,
    _fake_forward,
    _TAGS,
)
_linear_backward = register(
    "linear_backward(Tensor ticket, Tensor dy, Tensor weight, SymInt rows, ScalarType dtype, bool[] needs) -> Tensor[]",
    _backward,
    _fake_backward,
    _TAGS,
)


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[torch.Tensor, torch.Tensor]) -> None:
    _, x, weight, fused_with, *_, ctx.needs = inputs
    ctx.rows, ctx.dtype, ctx.others = x.shape[0], x.dtype, len(fused_with)
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(output[1], weight)


def _differentiate(ctx: Any, dy: torch.Tensor, _: Any) -> tuple[Any, ...]:
    ticket, weight = ctx.saved_tensors
    gradients = iter(_linear_backward(ticket, dy, weight, ctx.rows, ctx.dtype, ctx.needs))
    dx, dw = (next(gradients) if needed else None for needed in ctx.needs[:2])
    return None, dx, dw, [None] * ctx.others, None, None, None, None


torch.library.register_autograd("megafp4::linear_forward", _differentiate, setup_context=_keep)
