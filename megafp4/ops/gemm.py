"""Matrix products of packed operands. Accumulation is float32, and the tensor scales are applied after it."""

from __future__ import annotations

import torch
import torch.nn.functional as F

from megafp4.backends import get_backend
from megafp4.format import BLOCK, GroupedNVFP4Tensor, NVFP4Tensor, Packed, RowGroups
from megafp4.format.checks import check_float_dtype, check_float_tensor, check_same_device, check_type
from megafp4.format.layout import as_matrix
from megafp4.ops import library
from megafp4.ops.groups import Splits, gemm_alignment, read_splits, row_groups


def _multiply(a: Packed | torch.Tensor, b: Packed, groups: RowGroups, over: bool, dtype: torch.dtype) -> torch.Tensor:
    left = a.tensors() if isinstance(a, Packed) else [F.pad(a, (0, -a.shape[1] % BLOCK)) if a.shape[1] % BLOCK else a]
    return library.gemm(left, b.tensors(), *groups[:3], over, dtype)


def _check_pair(a_width: int, b_width: int, a_rotated: bool, b_rotated: bool) -> None:
    if a_width != b_width:
        raise ValueError(f"a and b must agree in the contracted dimension, got {a_width} and {b_width}")
    if a_rotated != b_rotated:
        raise ValueError("the Hadamard rotation cancels only if both a and b have it, but just one has hadamard=True")


def gemm(a: NVFP4Tensor | torch.Tensor, b: NVFP4Tensor, out_dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """Return a @ b.T as [..., n], for `a` [..., k] in NVFP4 or floating point, and `b` [n, k].

    It has no gradient; the layers in `megafp4.nn` do.
    """
    check_type("b", b, NVFP4Tensor)
    check_float_dtype("out_dtype", out_dtype)
    if len(b.shape) != 2:
        raise ValueError(f"b must have two dimensions, got shape {list(b.shape)}")
    left: Packed | torch.Tensor
    if isinstance(a, NVFP4Tensor):
        left, rotated, storage = a.packed(), a.hadamard, a.codes
    else:
        check_float_tensor("a", a)
        left, rotated, storage = as_matrix(a.detach()), False, a
    _check_pair(a.shape[-1], b.shape[1], rotated, b.hadamard)
    check_same_device(a=storage, b=b.codes)
    out = _multiply(left, b.packed(), RowGroups.dense(a.shape[:-1].numel()), False, out_dtype)
    return out.view(*a.shape[:-1], b.shape[0])


def nvfp4_gemm(
    a: torch.Tensor, w_packed: torch.Tensor, w_scale: torch.Tensor, global_scale: torch.Tensor | float
) -> torch.Tensor:
    """Return `a` [..., k] @ w.T in float32, for w = `w_packed` [n, k/2] × `w_scale` [n, k/16] × `global_scale`."""
    try:
        weight = NVFP4Tensor(w_packed, w_scale, global_scale)
    except (TypeError, ValueError) as error:
        raise type(error)(f"w_packed (codes), w_scale (scales) and global_scale (tensor_scale): {error}") from None
    return gemm(a, weight)


def _same_splits(a: RowGroups, b: RowGroups) -> bool:
    assert a.offsets is not None and b.offsets is not None
    if (a.size, a.rows, a.padded_rows) != (b.size, b.rows, b.padded_rows):
        return False
    # On a GPU the comparison would wait for it. The kernel follows a's offsets, which fit both buffers.
    return a.offsets.device.type != "cpu" or torch.equal(a.offsets, b.offsets)


def _stacked_weights(b: GroupedNVFP4Tensor) -> tuple[Packed, int]:
    """Return `b` as one matrix for each group, and their contracted dimension."""
    count = len(b)
    rows = b.groups.rows // count
    if b.m_splits != [rows] * count:
        raise ValueError(f"b must have groups of equal size to be grouped over rows, got {b.m_splits}")
    codes, scales, tensor_scale, _ = b.packed
    # Splits that stayed on a GPU leave spare rows at the end.
    used = count * b.extents[0][1].stop if count > 1 else b.groups.padded_rows
    if b.transposed:
        trimmed = Packed(codes[:, : used // 2], scales[:, : used // BLOCK], tensor_scale)
    else:
        trimmed = Packed(codes[:used], scales[:used], tensor_scale[:, :used] if b.per_row else tensor_scale)
    return trimmed.stacked(count, rows, b.transposed), rows if b.transposed else b.width


def grouped_gemm(
    a: GroupedNVFP4Tensor | torch.Tensor,
    b: GroupedNVFP4Tensor,
    out_dtype: torch.dtype = torch.float32,
    *,
    m_splits: Splits | None = None,
    accumulate_into: torch.Tensor | None = None,
) -> torch.Tensor:
    """Return a[i] @ b[i].T for every group i, in one call.

    Over rows: `a` is row-wise, or floating point with `m_splits`; `b` has equal groups; the result is [rows, n].
    Over the contraction: both are transposed, with the same splits; the result is [groups, m, n], zero for an empty
    group. It can be added to `accumulate_into`.
    """
    check_type("b", b, GroupedNVFP4Tensor)
    for name, operand in (("a", a), ("b", b)):
        try:
            if isinstance(operand, GroupedNVFP4Tensor):
                operand.check()
        except (TypeError, ValueError) as error:
            raise type(error)(f"{name}'s {error}") from None
    check_float_dtype("out_dtype", out_dtype)
    left: Packed | torch.Tensor
    if isinstance(a, GroupedNVFP4Tensor):
        if m_splits is not None:
            raise ValueError("m_splits is only for a floating-point a; a quantized one has its own")
        check_same_device(a=a.packed.codes, b=b.packed.codes)
        if a.transposed:
            return _over_contraction(a, b, out_dtype, accumulate_into)
        left, groups, width, rotated = a.packed, a.groups, a.width, a.hadamard
    else:
        check_float_tensor("a", a)
        check_same_device(a=a, b=b.packed.codes)
        if m_splits is None:
            raise ValueError("a floating-point a needs m_splits")
        left, width, rotated = as_matrix(a.detach()), a.shape[-1], False
        groups = row_groups(read_splits(m_splits), len(left), gemm_alignment(a.device), a.device)
    if accumulate_into is not None:
        raise ValueError("accumulate_into is only for a GEMM grouped over the contraction")
    if groups.size != len(b):
        raise ValueError(f"a and b must have as many groups, got {groups.size} and {len(b)}")
    right, b_width = _stacked_weights(b)
    _check_pair(width, b_width, rotated, b.hadamard)
    return _multiply(left, right, groups, False, out_dtype)


def _over_contraction(
    a: GroupedNVFP4Tensor, b: GroupedNVFP4Tensor, out_dtype: torch.dtype, total: torch.Tensor | None
) -> torch.Tensor:
    if not b.transposed or not _same_splits(a.groups, b.groups):
        raise ValueError("with a transposed a, b must be transposed too and have the same m_splits")
    _check_pair(a.groups.rows, b.groups.rows, a.hadamard, b.hadamard)
    shape = (len(a), a.width, b.width)
    if total is None:
        return _multiply(a.packed, b.packed, a.groups, True, out_dtype)
    check_float_tensor("accumulate_into", total)
    check_same_device(a=a.packed.codes, accumulate_into=total)
    if total.shape != shape or not total.is_contiguous():
        raise ValueError(f"accumulate_into must be contiguous with shape {list(shape)}, got {list(total.shape)}")
    if library.is_traced(a.packed.codes, b.packed.codes, total) or library.under_checkpoint_policy():
        return total.add_(_multiply(a.packed, b.packed, a.groups, True, torch.float32))
    return get_backend(total.device).add_contracted(a.packed, b.packed, a.groups, total)
