"""The definition of `tensor_scale="pow2"`, under which codes are made before the amax is known.

A block is first quantized by itself, to codes and a *wide scale*: 16 bits that hold float32's 8 exponent bits, E4M3's
3 mantissa bits, and 5 bits of noise. Dividing by a power of two later changes only the exponent, except below E4M3's
normal range, where the scale is rounded again with that noise.
"""

from __future__ import annotations

import torch

from megafp4.format.minifloat import E4M3_NAN_BYTE, e4m3_byte, e4m3_value

#: A smaller block or tensor is scaled as if its largest magnitude were this, which keeps every factor a normal float.
SMALLEST_AMAX = 2.0**-100
NOISE_BITS = 5
_MANTISSA_BITS, _DROPPED_BITS = 23, 20
_WIDE_NAN = 0x7FF
# A block's largest magnitude is brought to [64, 128), where E4M3 has every candidate scale.
_NORMALIZED_EXPONENT = 6


def _exponent_field(value: torch.Tensor) -> torch.Tensor:
    return value.view(torch.int32) >> _MANTISSA_BITS & 0xFF


def _power_of_two(field: torch.Tensor) -> torch.Tensor:
    return (field << _MANTISSA_BITS).view(torch.float32)


def power_at_or_above(value: torch.Tensor) -> torch.Tensor:
    """Return the smallest power of two that is at least `value`, for each element of a positive float32 tensor."""
    return _power_of_two((value.view(torch.int32) + 2**_MANTISSA_BITS - 1) >> _MANTISSA_BITS)


def normalizer(largest: torch.Tensor) -> torch.Tensor:
    """Return the power of two that brings each block's `largest` magnitude into [64, 128), where it is quantized."""
    return _power_of_two(2 * 127 + _NORMALIZED_EXPONENT - _exponent_field(largest))


def widen(scale_byte: torch.Tensor, normalizer: torch.Tensor, noise: torch.Tensor | int) -> torch.Tensor:
    """Return the int16 wide scales of blocks that got the E4M3 `scale_byte` after being multiplied by `normalizer`.

    `noise` fills their low `NOISE_BITS` bits. The tensors have one element for each block.
    """
    bits = (e4m3_value(scale_byte) / normalizer).view(torch.int32) >> _DROPPED_BITS
    return torch.where(scale_byte == E4M3_NAN_BYTE, _WIDE_NAN << NOISE_BITS, bits << NOISE_BITS | noise).short()


def wide_value(wide_scales: torch.Tensor) -> torch.Tensor:
    """Return the float32 value of each of the int16 `wide_scales`."""
    return ((wide_scales.int() & 0xFFFF) >> NOISE_BITS << _DROPPED_BITS).view(torch.float32)


def narrow(wide_scales: torch.Tensor, tensor_scale: torch.Tensor, random: bool) -> torch.Tensor:
    """Return the E4M3 bytes of `wide_scales` divided by `tensor_scale`, a power of two.

    With `random`, a scale below E4M3's normal range is rounded with its noise, so that it keeps its mean.
    """
    scale = wide_value(wide_scales) / tensor_scale
    if random:
        dither = ((wide_scales % 2**NOISE_BITS + 0.5) / 2**NOISE_BITS - 0.5).float() * 2.0**-9
        scale = torch.where(scale < 2.0**-6, (scale + dither).clamp(min=0), scale)
    return torch.where(scale.isnan(), E4M3_NAN_BYTE, e4m3_byte(scale))
