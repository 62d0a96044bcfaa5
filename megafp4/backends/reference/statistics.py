"""The definition of the sums behind the statistics, for one matrix whose sides are multiples of 16."""

from __future__ import annotations

import torch

from megafp4.backends.reference.blocks import CLIP_TOLERANCE
from megafp4.format import BLOCK
from megafp4.format.minifloat import E2M1_MAX, E4M3_NAN_BYTE, e2m1_value, e4m3_byte, e4m3_value, unpack_codes


def matrix_sums(
    values: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor, tensor_scale: torch.Tensor, width: int, tiled: bool
) -> torch.Tensor:
    """Compare a matrix with its quantized form, and return float64 sums in the order of `SUMS`.

    Args:
        values: The original values, after any rotation, with both sides padded to multiples of 16.
        codes: The packed codes, uint8 [rows, blocks * 8]. Further rows of `values` are padding, and do not count.
        scales: The blocks' E4M3 bytes, [rows, blocks].
        tensor_scale: The tensor scale, [1, 1], or that of each row, [rows, 1].
        width: How many columns are not padding.
        tiled: Whether each 16×16 tile shares a scale.
    """
    largest = values.abs().unflatten(1, (-1, BLOCK)).amax(dim=2)
    if tiled:
        largest = largest.unflatten(0, (-1, BLOCK)).amax(dim=1).repeat_interleave(BLOCK, dim=0)
    values, largest = values[: len(codes), :width], largest[: len(codes)]

    scale = e4m3_value(scales).repeat_interleave(BLOCK, dim=1)[:, :width]
    decoded = (e2m1_value(unpack_codes(codes))[:, :width] * scale).double() * tensor_scale.double()
    clipped = (values.abs() * CLIP_TOLERANCE > (E2M1_MAX * scale * tensor_scale).abs()) & (scale != 0)

    # The tensor scale stands for the amax and the ceiling, wherever they came from. It has been rounded, so next to a
    # tie both neighbours pass for the max rule's scale.
    ideal = largest / largest.new_full((), E2M1_MAX) / tensor_scale.abs()
    byte = scales & 0x7F
    rescaled = (byte < e4m3_byte(ideal * CLIP_TOLERANCE)) | (byte > e4m3_byte(ideal * (2 - CLIP_TOLERANCE)))

    terms = (
        torch.ones_like(values),
        torch.ones_like(scales),
        (values != 0) & (decoded == 0),
        clipped,
        byte == 0,
        rescaled & (byte != E4M3_NAN_BYTE),
        values.double().square(),
        (decoded - values).square(),
    )
    return torch.stack([*(term.sum(dtype=torch.float64) for term in terms), values.abs().amax().double()])
