"""The definition of what each `Producer` computes. PyTorch's `exp` differs between devices, so SiLU has its own."""

from __future__ import annotations

import torch
import torch.nn.functional as F

from megafp4.backends.reference.power_of_two import wide_value
from megafp4.format import BLOCK, block_count
from megafp4.format.minifloat import e2m1_value, unpack_codes
from megafp4.format.producers import DOT_COLUMNS, DraftedRows, Normalized, Producer, SwiGLU, SwiGLUGradient

#: Beyond this, the sigmoid is taken as constant, which keeps every step a normal float.
GATE_LIMIT = 80.0
_LOG2_E = float.fromhex("0x1.715476p0")
# Adding this rounds to a whole number, and leaves that number plus float32's exponent bias in the last bits.
_ROUNDER = 1.5 * 2**23 + 127
# 2^f on [-1/2, 1/2] to 1.1e-7 of its value, from the highest power of f down.
_POWER_OF_TWO = [
    float.fromhex(number)
    for number in ("0x1.5bba14p-10", "0x1.3cea88p-7", "0x1.c6b752p-5", "0x1.ebf9bcp-3", "0x1.62e42ap-1", "0x1p0")
]


def fused(a: torch.Tensor, b: torch.Tensor | float, c: torch.Tensor | float) -> torch.Tensor:
    """Return a * b + c of float32 numbers, rounded once."""
    product = a.double() * b  # exact
    total = product + c
    lost = (product - (total - (total - product))) + (c - (total - product))
    # An inexact sum is made odd, so that rounding it again cannot meet a false tie.
    nudge = (lost.abs() > 0) & (total.view(torch.int64) & 1 == 0)
    return torch.where(nudge, total.nextafter(lost * torch.inf), total).float()


def silu_and_slope(gate: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return SiLU and its derivative at each element of `gate`, in float32."""
    gate = gate.float().clamp(min=-GATE_LIMIT)
    limited = gate.clamp(max=GATE_LIMIT)
    # exp(-gate) = 2^whole * 2^fraction
    rounded = fused(limited, -_LOG2_E, _ROUNDER)
    fraction = fused(limited, -_LOG2_E, _ROUNDER - rounded)
    power = torch.full_like(gate, _POWER_OF_TWO[0])
    for coefficient in _POWER_OF_TWO[1:]:
        power = fused(power, fraction, coefficient)
    sigmoid = (power * (rounded.view(torch.int32) << 23).view(torch.float32) + 1).reciprocal()
    silu = gate * sigmoid
    return silu, fused(silu, 1 - sigmoid, sigmoid)


def _weighted(values: torch.Tensor, activation: SwiGLU) -> torch.Tensor:
    weights = activation.row_weights
    return (values if weights is None else values.float() * weights.unsqueeze(1)).to(activation.gate.dtype)


def _activation(activation: SwiGLU) -> torch.Tensor:
    # Each step is rounded to the dtype, as PyTorch and the servers round it.
    return _weighted(silu_and_slope(activation.gate)[0].to(activation.gate.dtype) * activation.up, activation)


def _gradient(gradient: SwiGLUGradient) -> torch.Tensor:
    activation, upstream, columns = gradient.activation, gradient.upstream.float(), gradient.columns
    (silu, slope), through_up = silu_and_slope(activation.gate), upstream * activation.up.float()
    if gradient.row_dots is not None:
        products = F.pad(through_up * silu, (0, -silu.shape[1] % DOT_COLUMNS))
        gradient.row_dots.copy_(products.view(*gradient.row_dots.shape, DOT_COLUMNS).sum(dim=-1))
    both = torch.cat([through_up * slope, upstream * silu], dim=1)
    return _weighted(both[:, columns.start : columns.stop], activation)


def record_fields(rows: DraftedRows) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return the codes, the wide scales and the amax of each of the `rows`."""
    blocks, records = block_count(rows.cols), rows.records[rows.order]
    codes, wide_scales = records[:, : blocks * (BLOCK // 2 + 2)].split([blocks * BLOCK // 2, blocks * 2], dim=1)
    return codes, wide_scales.view(torch.int16), records.view(torch.float32)[:, -1]


def produce(producer: Producer) -> torch.Tensor:
    """Return the matrix that `producer` stands for."""
    if isinstance(producer, SwiGLU):
        return _activation(producer)
    if isinstance(producer, SwiGLUGradient):
        return _gradient(producer)
    if isinstance(producer, Normalized):
        return (producer.x.float() * producer.row_factors.unsqueeze(1) * producer.gain.float()).to(producer.x.dtype)
    codes, wide_scales, _ = record_fields(producer)
    values = e2m1_value(unpack_codes(codes)) * wide_value(wide_scales).repeat_interleave(BLOCK, dim=1)
    return values[:, : producer.cols].bfloat16()
