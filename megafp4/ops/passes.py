"""The steps of quantizing, for both layouts of a matrix at once: measure, (reduce,) encode. And the way back."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

import torch

from megafp4.backends import get_backend
from megafp4.format import BLOCK, UNSHARDED, Packed, Placement, QuantSpec, RowGroups
from megafp4.format.layout import block_count
from megafp4.ops import library
from megafp4.ops.groups import unpad_rows

T = TypeVar("T")
#: Something for the row-wise layout and for the transposed one; None where a layout is not wanted.
Layouts = tuple[T | None, T | None]


def _codes(specs: Layouts[QuantSpec]) -> list[int]:
    rowwise, transposed = specs
    return [-1 if rowwise is None else rowwise.code, -1 if transposed is None else transposed.code]


def measure(x: torch.Tensor, groups: RowGroups, specs: Layouts[QuantSpec], backend: str = "") -> Layouts[torch.Tensor]:
    """Each layout's amax, which a single-level spec does not have. Two that must be equal are one tensor."""
    rowwise, transposed = (spec if spec and spec.tensor_scale != "none" else None for spec in specs)
    if rowwise is None and transposed is None:
        return None, None
    shared = library.share_amax(rowwise, transposed)
    codes = _codes((rowwise, None if shared else transposed))
    amaxes = library.amax(x, groups.offsets, groups.padded_rows, codes, backend)
    return amaxes[0] if rowwise else None, amaxes[-1] if transposed else None


def raise_to_fused(
    amax: torch.Tensor | None, others: Sequence[torch.Tensor], spec: QuantSpec | None, backend: str = ""
) -> None:
    """Raise a matrix's row-wise amax, in place, to that of the matrices with which it shares a tensor scale."""
    if amax is not None and spec is not None and spec.tensor_scale == "tensor":
        for other in others:
            amax.clamp_(min=measure(other, RowGroups.dense(len(other)), (spec, None), backend)[0])


def encode(
    x: torch.Tensor,
    groups: RowGroups,
    specs: Layouts[QuantSpec],
    amaxes: Layouts[torch.Tensor] = (None, None),
    keys: Sequence[int] = (0, 0),
    draw: torch.Tensor | None = None,
    placement: Placement = UNSHARDED,
    backend: str = "",
) -> Layouts[Packed]:
    """An amax that is not given is measured first, in the same op."""
    if specs[0] is None and specs[1] is None:
        return None, None
    place = [*placement.rows, *placement.cols, placement.first_group]
    swizzle = not x.is_meta and get_backend(x.device, backend).swizzles(x.device)
    outputs = library.encode(
        x, groups.offsets, groups.padded_rows, _codes(specs), swizzle, *amaxes, keys, draw, place, backend
    )
    parts = 3 + swizzle
    return Packed(*outputs[:parts]) if specs[0] else None, Packed(*outputs[-parts:]) if specs[1] else None


def compare(
    x: torch.Tensor, groups: RowGroups, spec: QuantSpec, operand: Packed, transposed: bool, backend: str = ""
) -> torch.Tensor:
    """float64 [groups, SUMS] of an operand that was made from `x`."""
    return library.statistics(x, groups.offsets, groups.padded_rows, spec.code, operand[:3], transposed, backend)


def decode_rows(
    operand: Packed, group: int, rows: slice, cols: int, transposed: bool, dtype: torch.dtype, backend: str = ""
) -> torch.Tensor:
    """Some padded rows of one group, of the matrix that an operand was made from. They must start on a block."""
    codes, scales, tensor_scale, _ = operand
    if transposed:
        first, end = rows.start // BLOCK, block_count(rows.stop)
        codes, scales = codes[:, first * BLOCK // 2 : end * BLOCK // 2], scales[:, first:end]
        return library.dequantize(codes, scales, tensor_scale[group, None], rows.stop - rows.start, dtype, backend).t()
    tensor_scale = tensor_scale[:, rows] if tensor_scale.shape[1] > 1 else tensor_scale[group % len(tensor_scale), None]
    return library.dequantize(codes[rows], scales[rows], tensor_scale, cols, dtype, backend)


def decode(rowwise: Packed, groups: RowGroups, cols: int, backend: str = "") -> torch.Tensor:
    """The whole matrix that a row-wise operand was made from, in float32, to quantize it again."""
    codes, scales, tensor_scale, _ = rowwise
    if len(tensor_scale) > 1:
        tensor_scale = tensor_scale[groups.group_of_rows(padded=True)].t()
    return unpad_rows(library.dequantize(codes, scales, tensor_scale, cols, torch.float32, backend), groups, backend)
