"""An RMS norm that a compiled linear's quantizer can compute for itself, so that its result is never written."""

import torch
from torch import Tensor

from megafp4.format.producers import Normalized


def traced_rms_norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    """Return the norm over the last dimension, with a note for `norm_of`. Nothing may change the result in place.

    The compiler fuses the row factors with whatever makes `x`, such as a residual add. It drops the result if no op
    reads it, and still follows it in the backward pass.
    """
    factors = (x.float().square().mean(-1, keepdim=True) + eps).rsqrt()
    out = (x.float() * factors * gain.float()).to(x.dtype)
    if gain.dtype == x.dtype:
        out.megafp4_norm = Normalized(  # type: ignore[attr-defined]
            x.detach().flatten(0, -2), gain.detach(), factors.detach().flatten()
        )
    return out


def norm_of(x: Tensor) -> Normalized | None:
    """Return what computes `x`, if it is a result of `traced_rms_norm` in the graph that is being compiled."""
    return getattr(x, "megafp4_norm", None) if torch.compiler.is_dynamo_compiling() else None
