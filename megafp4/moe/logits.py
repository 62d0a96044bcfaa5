"""A router's logits: a product that is summed and kept in a wider type than its operands have."""

from typing import Any

import torch
from torch import Tensor

from megafp4.backends import backend_name, get_backend
from megafp4.ops.library import operator


@operator(lambda a, b, _: a.new_empty(a.shape[0], b.shape[1], dtype=torch.float32))
def wide_product(a: Tensor, b: Tensor, backend: str) -> Tensor:
    """Return `Backend.wide_product`."""
    return get_backend(a.device, backend).wide_product(a, b)


class Logits(torch.autograd.Function):
    """`tokens @ weight.T` in `dtype`, which saves the tokens in their own.

    On a GPU, bfloat16 operands go to the tensor cores as they are, which changes no product. Their gradients are
    bfloat16 anyway, so there the logits' gradient is rounded to it first.
    """

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
        """Return [tokens, experts]."""
        ctx.save_for_backward(tokens if ctx.needs_input_grad[1] else None, weight)
        backend, ctx.tokens_dtype = backend_name(tokens.device), tokens.dtype
        is_narrow = tokens.dtype == weight.dtype == torch.bfloat16 and dtype == torch.float32
        ctx.dtype = torch.bfloat16 if is_narrow and backend.startswith("cuda") else dtype
        if ctx.dtype != dtype:
            return wide_product(tokens, weight.t(), backend)
        return tokens.to(dtype) @ weight.to(dtype).t()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        """Return the gradients of the tokens and of the weight."""
        (tokens, weight), (for_tokens, for_weight, _) = ctx.saved_tensors, ctx.needs_input_grad
        with torch.autocast(weight.device.type, enabled=False):
            gradient = gradient.to(ctx.dtype)
            d_tokens = (gradient @ weight.to(ctx.dtype)).to(ctx.tokens_dtype) if for_tokens else None
            return d_tokens, (gradient.t() @ tokens.to(ctx.dtype)).to(weight.dtype) if for_weight else None, None
