"""One function for each kernel beside the quantizers: it allocates the result, and calls a backend.

None checks its arguments or goes through PyTorch's dispatcher. Layers call them directly, and `ops` wraps them.
"""

from __future__ import annotations

import torch

from megafp4.backends.base import SUMS, Backend
from megafp4.format import BLOCK, Layout, Packed, QuantizedOperand, RowGroups


def multiply_floats(
    backend: Backend,
    a: torch.Tensor,
    b: torch.Tensor,
    groups: RowGroups,
    dtype: torch.dtype,
    total: torch.Tensor | None = None,
    scale: torch.Tensor | None = None,
    rounds_once: bool = False,
) -> torch.Tensor:
    """Return a @ b for each group times its `scale` in `dtype`, or add it to `total`; see `Backend.float_product`.

    With `rounds_once` or a `scale`, a dense product does not pass through the operands' dtype on its way.
    """
    dense = groups.offsets is None
    total = total[0] if total is not None and dense else total
    if scale is None and rounds_once and dense and total is None and dtype != a.dtype:
        return backend.wide_product(a, b).to(dtype)
    if scale is None:
        return backend.float_product(a, b, groups, total).to(dtype if total is None else total.dtype)
    # PyTorch's grouped product comes in bfloat16.
    result = backend.wide_product(a, b) if dense else backend.float_product(a, b, groups, None)
    if not dense:
        scale = scale[groups.group_of_rows(padded=False)] if b.dim() == 3 else scale[:, :, None]
    if total is not None:
        return total.addcmul_(result, scale)
    return torch.mul(result, scale, out=result if result.dtype == dtype else torch.empty_like(result, dtype=dtype))


def dequantize(backend: Backend, packed: Packed, cols: int, dtype: torch.dtype) -> torch.Tensor:
    """Return the values of one group as [rows of its codes, cols]."""
    out = packed.codes.new_empty((packed.codes.shape[0], cols), dtype=dtype)
    backend.dequantize(packed, out)
    return out


def decode_matrix(backend: Backend, operand: QuantizedOperand) -> torch.Tensor:
    """Return the values of an operand's row-wise layout as float32 [rows, cols], to quantize them again."""
    assert operand.rowwise is not None
    (codes, scales, scale, _), groups = operand.rowwise.packed, operand.groups
    scale = scale[groups.group_of_rows(padded=True)].t() if len(scale) > 1 else scale
    padded = dequantize(backend, Packed(codes, scales, scale), operand.shape[-1], torch.float32)
    return move_rows(backend, padded, groups, to_padded=False)


def decode_layout(
    backend: Backend, operand: QuantizedOperand, transposed: bool, dtype: torch.dtype, scaled: bool
) -> torch.Tensor:
    """Return all groups of one layout as values, laid out as in `Form.DECODED`. `scaled` applies the tensor scale."""
    layout = operand.transposed if transposed else operand.rowwise
    assert layout is not None
    (codes, scales, scale), groups = (part.contiguous() for part in layout.packed.tensors()[:3]), operand.groups
    out = scales.new_empty((len(scales) if transposed else groups.rows, scales.shape[1] * BLOCK), dtype=dtype)
    backend.decode_operand(codes, scales, scale if scaled else None, groups, operand.shape[-1], transposed, out)
    return out


def compare(backend: Backend, x: torch.Tensor, groups: RowGroups, layout: Layout, transposed: bool) -> torch.Tensor:
    """Return the statistics of a layout that was made from `x` [rows, cols], as float64 [groups, SUMS]."""
    codes, scales, scale = (part.contiguous() for part in layout.packed.tensors()[:3])
    if len(codes) != len(scales):  # Form.COMPACT
        codes = move_rows(backend, codes, groups, to_padded=True)
    sums = x.new_empty((groups.size, len(SUMS)), dtype=torch.float64)
    backend.statistics(x.contiguous(), groups, layout.spec, Packed(codes, scales, scale), transposed, sums)
    return sums


def move_rows(backend: Backend, x: torch.Tensor, groups: RowGroups, to_padded: bool) -> torch.Tensor:
    """Return the matrix `x` with zero rows as its groups' padding; or unless `to_padded`, without them."""
    if groups.offsets is None:
        return x
    out = x.new_empty(groups.padded_rows if to_padded else groups.rows, x.shape[1])
    backend.pad_rows(x.contiguous(), out, groups, to_padded)
    return out


def group_offsets(
    backend: Backend, splits: torch.Tensor, rows: int, capacity: int, align: int
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Return `RowGroups.offsets` for int64 `splits` [groups], which the host does not read, and perhaps the ends."""
    out = splits.new_empty(2, len(splits) + 1)
    return out, backend.group_offsets(splits.contiguous(), out, rows, capacity, align)
