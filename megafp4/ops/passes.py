"""The steps of quantizing, for both layouts of a matrix at once: measure, (reduce,) encode. And the way back."""

from __future__ import annotations

from typing import TypeVar

import torch

from megafp4.backends import get_backend
from megafp4.format import BLOCK, Packed, Placement, QuantSpec, RowGroups
from megafp4.ops import library
from megafp4.ops.groups import unpad_rows

T = TypeVar("T")
#: Something for the row-wise layout and for the transposed one; None where a layout is not wanted.
Layouts = tuple[T | None, T | None]


def _codes(specs: Layouts[QuantSpec]) -> list[int]:
    return [-1 if spec is None else spec.code for spec in specs]


def _is_plain(spec: QuantSpec | None) -> bool:
    return spec is not None and spec.tensor_scale == "tensor" and not spec.hadamard


def measure(x: torch.Tensor, groups: RowGroups, specs: Layouts[QuantSpec], backend: str = "") -> Layouts[torch.Tensor]:
    """Each layout's amax, which a single-level spec does not have. Two that must be equal are one tensor."""
    rowwise, transposed = (spec if spec and spec.tensor_scale != "none" else None for spec in specs)
    if rowwise is None and transposed is None:
        return None, None
    shared = _is_plain(rowwise) and _is_plain(transposed)
    codes = _codes((rowwise, None if shared else transposed))
    amaxes = library.amax(x, groups.offsets, groups.padded_rows, codes, backend)
    return amaxes[0] if rowwise else None, amaxes[-1] if transposed else None


def encode(
    x: torch.Tensor,
    groups: RowGroups,
    specs: Layouts[QuantSpec],
    amaxes: Layouts[torch.Tensor],
    keys: tuple[int, int] = (0, 0),
    draw: torch.Tensor | None = None,
    placement: Placement = Placement(),  # noqa: B008
    backend: str = "",
) -> Layouts[Packed]:
    if specs[0] is None and specs[1] is None:
        return None, None
    given = [
        x.new_empty((groups.size, 1), dtype=torch.float32) if amax is None else amax
        for spec, amax in zip(specs, amaxes, strict=True)
        if spec is not None
    ]
    place = [*placement.rows, *placement.cols, placement.first_group]
    swizzle = not x.is_meta and get_backend(x.device, backend).swizzles(x.device)
    outputs = library.encode(
        x, groups.offsets, groups.padded_rows, _codes(specs), swizzle, given, keys, draw, place, backend
    )
    parts = 3 + swizzle
    return Packed(*outputs[:parts]) if specs[0] else None, Packed(*outputs[-parts:]) if specs[1] else None


def compare(
    x: torch.Tensor, groups: RowGroups, spec: QuantSpec, operand: Packed, transposed: bool, backend: str = ""
) -> torch.Tensor:
    """float64 [groups, SUMS] of an operand that was made from `x`."""
    return library.statistics(x, groups.offsets, groups.padded_rows, spec.code, operand[:3], transposed, backend)


def decode_blocks(operand: Packed, groups: RowGroups, transposed: bool, backend: str = "") -> torch.Tensor:
    """Every element of an operand as it lies, padding included, in float32."""
    codes, scales, tensor_scale, _ = operand
    cols = scales.shape[1] * BLOCK
    if len(tensor_scale) == 1:
        return library.dequantize(codes, scales, tensor_scale, cols, torch.float32, backend)
    of_rows = tensor_scale[groups.group_of_rows(padded=True)]
    if not transposed:
        return library.dequantize(codes, scales, of_rows.t(), cols, torch.float32, backend)
    return library.dequantize(codes, scales, tensor_scale.new_ones(1, 1), cols, torch.float32, backend) * of_rows.t()


def decode(operand: Packed, groups: RowGroups, cols: int, transposed: bool, backend: str = "") -> torch.Tensor:
    """An operand's values in the shape of the matrix that it was made from."""
    blocks = decode_blocks(operand, groups, transposed, backend)
    return unpad_rows((blocks.t() if transposed else blocks)[: groups.padded_rows, :cols], groups, backend)
