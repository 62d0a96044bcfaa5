"""The statistics of one operand, as sums that can be added over microbatches and ranks."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.nn.functional as F

from megafp4.backends.reference.blocks import rotate
from megafp4.format import NVFP4Tensor, Packed, RowGroups
from megafp4.ops.checks import as_matrix, check_float_tensor, check_same_device, check_type
from megafp4.ops.groups import pad_rows
from megafp4.ops.passes import decode_blocks


def error_sums(
    x: torch.Tensor, operand: Packed, groups: RowGroups, transposed: bool, hadamard: bool, backend: str = ""
) -> torch.Tensor:
    """float64 [elements, underflows, squared error] of an operand made from the matrix `x`. Padding adds nothing."""
    decoded = decode_blocks(operand, groups, transposed, backend)

    def as_operand(matrix: torch.Tensor) -> torch.Tensor:
        matrix = pad_rows(matrix, groups, backend)
        matrix = matrix.t() if transposed else matrix
        return F.pad(matrix, (0, decoded.shape[1] - matrix.shape[1]))

    original = rotate(as_operand(x)) if hadamard else as_operand(x).float()
    lost = (decoded == 0) & (original != 0)
    if hadamard:
        # The rotation spreads values into the padding.
        lost &= as_operand(torch.ones_like(x, dtype=torch.bool))
    underflows = lost.sum(dtype=torch.float64)
    squared_error = torch.linalg.vector_norm(decoded - original, dtype=torch.float64).square()
    return torch.stack([torch.full_like(underflows, x.numel()), underflows, squared_error])


def ratios(sums: Sequence[float]) -> dict[str, float]:
    elements, underflows, squared_error = sums
    return {"underflows%": 100 * underflows / max(elements, 1), "mse": squared_error / max(elements, 1)}


def tensor_stats(x: torch.Tensor, q: NVFP4Tensor) -> dict[str, float]:
    """`underflows%` and `mse` of `q`, which was quantized from `x`. For a transposed `q`, pass `x.T`."""
    check_float_tensor("x", x)
    check_type("q", q, NVFP4Tensor)
    check_same_device(x=x, q=q.codes)
    if x.shape != q.shape:
        raise ValueError(f"x must have q's shape {list(q.shape)}, got {list(x.shape)}; for a transposed q, pass x.T")
    matrix = as_matrix(x.detach())
    return ratios(error_sums(matrix, q.packed(), RowGroups.dense(len(matrix)), False, q.hadamard).tolist())
