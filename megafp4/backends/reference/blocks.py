"""The definition of NVFP4 quantization, for one matrix whose sides are multiples of 16.

All of it is float32, each operation rounded by itself. Every native kernel gives these bytes.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

from megafp4.backends.reference import power_of_two
from megafp4.backends.reference.noise import Noise
from megafp4.format import BLOCK, QuantSpec
from megafp4.format.minifloat import (
    E2M1_MAX,
    E2M1_SIGN,
    E4M3_MAX_BYTE,
    E4M3_NAN_BYTE,
    e2m1_code,
    e2m1_round,
    e2m1_step,
    e4m3_byte,
    e4m3_value,
)

HADAMARD_SIGNS = (1, 1, 1, -1, 1, -1, -1, -1, -1, -1, -1, 1, -1, 1, -1, -1)
SEARCH_SHIFTS = {"search": (-2, -1, 1, 2, 3, 4, 5, 6), "search4": (-1, 4, 5)}
# A scale this close below the ideal one misses it by float32 rounding alone, and does not count as clipping.
CLIP_TOLERANCE = 1 - 2**-20
FLOAT32_MAX = torch.finfo(torch.float32).max


def _divide(a: torch.Tensor | float, b: torch.Tensor | float, like: torch.Tensor) -> torch.Tensor:
    # With a Python number on either side, PyTorch may multiply by a reciprocal instead, which rounds twice.
    a, b = (value if isinstance(value, torch.Tensor) else like.new_full((), value) for value in (a, b))
    return a / b


def rotate(x: torch.Tensor) -> torch.Tensor:
    """Return `x`, [..., blocks * 16], with each block of 16 multiplied by the Hadamard rotation, as float32.

    The rotation spreads an outlier over its block. The result for a bfloat16 input is rounded to bfloat16 again.
    """
    values = x.float().unflatten(-1, (x.shape[-1] // BLOCK, BLOCK))
    values = values * values.new_tensor(HADAMARD_SIGNS)
    for distance in (1, 2, 4, 8):
        first, second = values.unflatten(-1, (BLOCK // 2 // distance, 2, distance)).unbind(-2)
        values = torch.stack([first + second, first - second], dim=-2).flatten(-3)
    values = (values * 0.25).flatten(-2)
    return values.bfloat16().float() if x.dtype == torch.bfloat16 else values


class TensorScale(NamedTuple):
    """A tensor's scale in both directions. All three fields are float32, and have the same shape.

    Attributes:
        amax: The largest magnitude, from which the scale was made.
        encode: The factor that brings the values into the range of code × block scale.
        decode: Its reciprocal, which is the tensor scale that is stored. It is NaN where the amax is not finite.
    """

    amax: torch.Tensor
    encode: torch.Tensor
    decode: torch.Tensor


def tensor_scale(spec: QuantSpec, amax: torch.Tensor) -> TensorScale:
    """Return the tensor scale that `spec` gives to each element of `amax`, a float32 tensor of any shape."""
    full_range = E2M1_MAX * spec.ceiling
    if spec.tensor_scale == "none":
        amax = torch.full_like(amax, full_range)
    if spec.power_of_two:
        exact = _divide(amax.clamp(min=power_of_two.SMALLEST_AMAX), full_range, amax)
        encode = _divide(1.0, power_of_two.power_at_or_above(exact), amax)
    else:
        encode = _divide(full_range, amax, amax).clamp(max=FLOAT32_MAX)
    encode = torch.where(amax == 0, 1.0, encode)
    return TensorScale(amax, encode, torch.where(amax.isfinite(), _divide(1.0, encode, amax), torch.nan))


def _scaled(magnitudes: torch.Tensor, scale_byte: torch.Tensor, tensor: TensorScale) -> torch.Tensor:
    """Return `magnitudes` divided by their block's scale and the tensor scale, and clipped to E2M1's range."""
    factor = _divide(1.0, e4m3_value(scale_byte) * tensor.decode, magnitudes).clamp(max=FLOAT32_MAX)
    return (magnitudes * factor).clamp(max=E2M1_MAX)


def _sum_in_order(terms: torch.Tensor) -> torch.Tensor:
    total = terms[..., :1]
    for index in range(1, BLOCK):
        total = total + terms[..., index : index + 1]
    return total


def _integer_error(
    magnitudes: torch.Tensor, scale: torch.Tensor, first_byte: torch.Tensor, tensor: TensorScale
) -> torch.Tensor:
    """Return each block's squared error under `scale`, counted in whole numbers.

    The numbers are so small that float16 pairs on a GPU and int16 on a CPU hold them exactly.
    """
    # The unit is an eighth of the distance from the first candidate to the next E4M3 value.
    per_unit = ((127 + 13 - (first_byte.int() >> 3).clamp(min=1)) << 23).view(torch.float32)
    sizes, scale = (magnitudes * tensor.encode * per_unit).clamp(max=1023).round(), scale * per_unit
    distances = sizes - e2m1_round((sizes / scale).nan_to_num(0.0)) * scale
    return (distances * distances / 64).round().sum(dim=-1, keepdim=True).clamp(max=2048)


def _block_error(
    spec: QuantSpec, magnitudes: torch.Tensor, byte: torch.Tensor, first_byte: torch.Tensor, tensor: TensorScale
) -> torch.Tensor:
    """Return the error that each block would have under the scale `byte`, as [rows, blocks, 1]."""
    scale, scaled = e4m3_value(byte), _scaled(magnitudes, byte, tensor)
    if spec.unbiased:
        # The variance that random rounding would add. Choosing by the error of the noise drawn would be biased.
        step = e2m1_step(scaled)
        below = torch.floor(scaled / step) * step
        return _sum_in_order((scaled - below) * (below + step - scaled)) * (scale * scale)
    if spec.error == "integer_mse":
        return _integer_error(magnitudes, scale, first_byte, tensor)
    decoded = e2m1_round(scaled) * scale
    if spec.fast_math:
        difference = decoded - magnitudes * tensor.encode
    else:
        difference = _divide(decoded * tensor.amax, E2M1_MAX * spec.ceiling, decoded) - magnitudes
    return _sum_in_order(difference * difference if spec.error == "mse" else difference.abs())


def _over_tile(per_row: torch.Tensor, combine: str) -> torch.Tensor:
    """Combine the 16 rows of each tile by halves, and give every row the result."""
    rows = per_row.unflatten(0, (per_row.shape[0] // BLOCK, BLOCK))
    while rows.shape[1] > 1:
        rows = getattr(torch, combine)(*rows.chunk(2, dim=1))
    return rows.squeeze(1).repeat_interleave(BLOCK, dim=0)


def _candidates(spec: QuantSpec, largest: torch.Tensor, tensor: TensorScale) -> list[torch.Tensor]:
    """Return the E4M3 bytes that the scale rule tries for blocks whose largest magnitudes are `largest`."""
    if spec.scale_rule in ("max", "search4"):
        ideal = largest * (tensor.encode * (1 / E2M1_MAX))
    else:
        ideal = _divide(largest, E2M1_MAX, largest) * tensor.encode
    nearest = e4m3_byte(ideal)
    candidates = [nearest]
    if spec.scale_rule == "4over6":
        candidates.append(e4m3_byte(ideal * 1.5))
    for shift in SEARCH_SHIFTS.get(spec.scale_rule, ()):
        candidates.append((nearest.int() + shift).clamp(0, E4M3_MAX_BYTE).to(torch.uint8))
    if spec.unbiased:
        clips = (e4m3_value(nearest) < ideal * CLIP_TOLERANCE) & (nearest < E4M3_MAX_BYTE)
        candidates = [torch.maximum(candidate, nearest + clips) for candidate in candidates]
    return candidates


def _choose_scale(
    spec: QuantSpec, magnitudes: torch.Tensor, largest: torch.Tensor, tensor: TensorScale
) -> torch.Tensor:
    """Return each block's candidate scale with the least error, [rows, blocks, 1]. The earliest wins a tie."""

    def error_of(byte: torch.Tensor) -> torch.Tensor:
        error = _block_error(spec, magnitudes, byte, first, tensor)
        return _over_tile(error, "add") if spec.tiled else error

    first, *others = _candidates(spec, largest, tensor)
    best = first
    if others:
        best_error = error_of(best)
        for candidate in others:
            error = error_of(candidate)
            better = error < best_error
            best, best_error = torch.where(better, candidate, best), torch.where(better, error, best_error)
    return best


def _codes(spec: QuantSpec, scaled: torch.Tensor, negative: torch.Tensor, noise: Noise | None) -> torch.Tensor:
    """Round the `scaled` magnitudes to E2M1 codes: to the nearest, or at random if there is `noise`."""
    if noise is None:
        return e2m1_code(e2m1_round(scaled), negative)
    if spec.rounding != "unbiased_fast":
        return e2m1_code(e2m1_round(scaled, (noise.elements.float() + 0.5) / 65536 - 0.5), negative)
    # At this size, the bits of a float16 are an E2M1 code with 9 bits of fraction.
    code_and_fraction = (scaled * 2.0**-14).half().view(torch.int16)
    return (((code_and_fraction + noise.elements) >> 9) + E2M1_SIGN * negative).to(torch.uint8)


def quantize_matrix(
    values: torch.Tensor, spec: QuantSpec, amax: torch.Tensor, noise: Noise | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Quantize a matrix in blocks of 16 along its rows.

    Args:
        values: The matrix, float32 [rows, cols], already rotated if `spec` asks for that.
        spec: How to quantize it.
        amax: The largest magnitude, [1], or that of each row, [rows]. A power-of-two tensor scale does not use it.
        noise: The noise for random rounding, or None to round to the nearest.

    Returns:
        The codes, uint8 [rows, cols] and not yet packed, and the blocks' scales, [rows, cols / 16]. The scales are E4M3
        bytes, or under a power-of-two tensor scale the int16 wide scales that `power_of_two` describes.
    """
    blocks = values.unflatten(1, (values.shape[1] // BLOCK, BLOCK))
    magnitudes = blocks.abs()
    largest = magnitudes.amax(dim=-1, keepdim=True)
    if spec.tiled:
        largest = _over_tile(largest, "maximum")
    if spec.power_of_two:
        largest = largest.clamp(min=power_of_two.SMALLEST_AMAX)
        normalizer = power_of_two.normalizer(largest)
        magnitudes, largest = magnitudes * normalizer, largest * normalizer
        amax = values.new_full((1,), E2M1_MAX * spec.ceiling)  # that of the tensor scale 1
    tensor = tensor_scale(spec, amax.reshape(-1, 1, 1))
    scale = _choose_scale(spec, magnitudes, largest, tensor)
    # E2M1 has no NaN, so non-finite input shows through the scale.
    finite = largest.isfinite() & tensor.amax.isfinite()
    codes = torch.where(finite, _codes(spec, _scaled(magnitudes, scale, tensor), blocks.signbit(), noise), 0)
    scale = torch.where(finite, scale, E4M3_NAN_BYTE)
    if spec.power_of_two:
        scale = power_of_two.widen(scale, normalizer, 0 if noise is None else noise.scales)
    return codes.flatten(1), scale.squeeze(-1)
