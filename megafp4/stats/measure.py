"""The statistics of one operand, from sums that can be merged over microbatches, experts and ranks."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from megafp4.backends import SUMS
from megafp4.format import BLOCK, NVFP4Tensor, QuantSpec
from megafp4.format.checks import check_float_tensor, check_same_device, check_type
from megafp4.format.layout import as_matrix
from megafp4.ops import library

STATISTICS = ("underflows%", "mse", "snr_db", "clipped%", "zero_scale_blocks%", "amax", "rescaled_blocks%")


def merge(sums: torch.Tensor) -> torch.Tensor:
    """Merge `sums`, [parts, ..., len(SUMS)], over its first dimension: the amax by its maximum, the rest by adding."""
    return torch.cat([sums[..., :-1].sum(dim=0), sums[..., -1:].amax(dim=0)], dim=-1)


def _decibels(signal: float, noise: float) -> float:
    if noise == 0:
        return math.inf
    ratio = signal / noise
    return -math.inf if ratio == 0 else 10 * math.log10(ratio)


def statistics(row: Sequence[float]) -> dict[str, float]:
    """Return each of `STATISTICS` by name, computed from one `row` of sums in the order of `SUMS`."""
    sums = dict(zip(SUMS, row, strict=True))
    elements, blocks = max(sums["elements"], 1), max(sums["blocks"], 1)
    return {
        "underflows%": 100 * sums["underflows"] / elements,
        "mse": sums["squared_error"] / elements,
        "snr_db": _decibels(sums["signal"], sums["squared_error"]),
        "clipped%": 100 * sums["clipped"] / elements,
        "zero_scale_blocks%": 100 * sums["zero_scale_blocks"] / blocks,
        "amax": sums["amax"],
        "rescaled_blocks%": 100 * sums["rescaled_blocks"] / blocks,
    }


def _shares_scales_in_tiles(scales: torch.Tensor) -> bool:
    """Return whether the block `scales`, [rows, blocks], look like those of 16×16 tiles.

    A tensor does not record its block shape. If rows agree by chance, the max rule gives their tile that scale too.
    """
    return torch.equal(scales, scales[::BLOCK].repeat_interleave(BLOCK, dim=0)[: len(scales)])


def tensor_stats(x: torch.Tensor, q: NVFP4Tensor) -> dict[str, float]:
    """Measure what quantization did to one tensor.

    Args:
        x: The original values, with the shape of `q`. If `q` was made with `transpose=True`, pass `x.T`.
        q: The quantized tensor.

    Returns:
        The values of "underflows%", "mse", "snr_db", "clipped%", "zero_scale_blocks%", "amax" and "rescaled_blocks%",
        by name. docs/statistics.md defines them.
    """
    check_float_tensor("x", x)
    check_type("q", q, NVFP4Tensor)
    check_same_device(x=x, q=q.codes)
    if x.shape != q.shape:
        raise ValueError(f"x must have q's shape {list(q.shape)}, got {list(x.shape)}; for a transposed q, pass x.T")
    matrix, operand = as_matrix(x.detach()), q.packed()
    per_row = operand.tensor_scale.numel() != 1
    tiled = not per_row and _shares_scales_in_tiles(operand.scales)
    spec = QuantSpec(
        block=(BLOCK if tiled else 1, BLOCK), hadamard=bool(q.hadamard), tensor_scale="row" if per_row else "tensor"
    )
    return statistics(library.statistics(matrix, spec.code, operand.tensors())[0].tolist())
