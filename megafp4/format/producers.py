"""Matrices that a quantizer computes as it reads them, so that they never pass through memory as floats."""

from __future__ import annotations

from typing import NamedTuple

import torch

from megafp4.format.layout import BLOCK, block_count, round_up

#: How many columns each of `SwiGLUGradient.row_dots` adds up.
DOT_COLUMNS = 64


class SwiGLU(NamedTuple):
    """silu(gate) * up, and each row times its weight if there are any.

    `gate` and `up` are [rows, width], with one dtype, the same strides, and contiguous rows. `row_weights` is float32.
    """

    gate: torch.Tensor
    up: torch.Tensor
    row_weights: torch.Tensor | None = None

    @property
    def like(self) -> tuple[tuple[int, int], torch.dtype, torch.device]:
        """The matrix's shape, dtype and device."""
        return (self.gate.shape[0], self.gate.shape[1]), self.gate.dtype, self.gate.device


class SwiGLUGradient(NamedTuple):
    """Some `columns` of the gradients of a `SwiGLU`'s gate and up, which lie side by side as [rows, 2 * width].

    `upstream` is the gradient of the activation, contiguous and in its dtype. `row_dots`, which needs all columns, is
    float32 [rows, width / DOT_COLUMNS, rounded up]. It is filled with parts that add up to the row weights' gradient.
    """

    activation: SwiGLU
    upstream: torch.Tensor
    columns: range
    row_dots: torch.Tensor | None = None

    @property
    def like(self) -> tuple[tuple[int, int], torch.dtype, torch.device]:
        """The matrix's shape, dtype and device."""
        return (self.upstream.shape[0], len(self.columns)), self.upstream.dtype, self.upstream.device


class DraftedRows(NamedTuple):
    """Rows of `cols` elements that were quantized before they knew their group. Row i is `records[order[i]]`.

    A record is bytes: the row's codes, its 16-bit wide scales, zeros up to `record_bytes`, and in the last four its
    float32 amax, from which its group gets the tensor scale that the floats would have given. The row-wise layout takes
    the codes as they are. The transposed one is made from their values, which are exact in bfloat16. `order` is int32.
    """

    records: torch.Tensor
    order: torch.Tensor
    cols: int

    @staticmethod
    def record_bytes(cols: int) -> int:
        """Return the length of a record. PyTorch's gather and NCCL move single bytes unless it is a multiple of 16."""
        return round_up(block_count(cols) * (BLOCK // 2 + 2) + 4, 16)

    @property
    def like(self) -> tuple[tuple[int, int], torch.dtype, torch.device]:
        """The matrix's shape, dtype and device."""
        return (self.order.shape[0], self.cols), torch.bfloat16, self.records.device


class Normalized(NamedTuple):
    """An RMS norm whose statistic is known: (x * row_factors) * gain in float32, rounded once.

    `x` is [rows, cols] with contiguous rows, `gain` is [cols] in its dtype, and `row_factors` is float32 [rows].
    """

    x: torch.Tensor
    gain: torch.Tensor
    row_factors: torch.Tensor

    @property
    def like(self) -> tuple[tuple[int, int], torch.dtype, torch.device]:
        """The matrix's shape, dtype and device."""
        return (self.x.shape[0], self.x.shape[1]), self.x.dtype, self.x.device


Producer = SwiGLU | SwiGLUGradient | DraftedRows | Normalized
