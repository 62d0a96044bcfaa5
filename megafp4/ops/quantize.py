"""`quantize` and `split_quantize`."""

from __future__ import annotations

import torch

from megafp4.format import GroupedNVFP4Tensor, NVFP4Tensor, Packed, QuantSpec, RowGroups
from megafp4.format.checks import as_flag, as_integer, check_float_tensor, check_memory, check_type
from megafp4.format.layout import as_matrix
from megafp4.ops import library
from megafp4.ops.groups import Splits, gemm_alignment, read_splits, row_groups
from megafp4.parallel import Group, reduce_amaxes, size_of, sizes_agree


def _given_amax(amax: torch.Tensor | float, spec: QuantSpec, shape: tuple[int, int], x: torch.Tensor) -> torch.Tensor:
    if spec.tensor_scale == "none":
        raise ValueError("amax has no meaning with tensor_scale='none'")
    if not isinstance(amax, torch.Tensor | int | float):
        raise TypeError(f"amax must be a number or a tensor, got {type(amax).__name__}")
    if isinstance(amax, int) and amax.bit_length() > 128:
        raise ValueError("amax must fit float32")
    if isinstance(amax, torch.Tensor):
        check_memory("amax", amax)
        if amax.is_complex() or amax.is_meta > x.is_meta:
            raise TypeError(f"amax must hold real values, got a {amax.dtype} tensor on {amax.device}")
    amax = torch.as_tensor(
        amax if isinstance(amax, torch.Tensor) else float(amax),
        dtype=torch.float32,
        device=getattr(amax, "device", "cpu"),
    ).detach()
    if amax.numel() not in (1, shape[1]):
        raise ValueError(f"amax must have {shape[1]} element(s), one for each tensor scale, got {amax.numel()}")
    if amax.device.type == "cpu" and (amax < 0).any():
        raise ValueError(f"amax must not be negative, got {amax.min().item()}")
    return amax.to(x.device).reshape(1, amax.numel()).expand(shape).contiguous().abs()


def _quantize(
    x: torch.Tensor,
    groups: RowGroups,
    spec: QuantSpec,
    transpose: bool,
    amax: torch.Tensor | float | None,
    group: Group,
    seed: int,
) -> Packed:
    check_type("spec", spec, QuantSpec)
    key = (as_integer("seed", seed) + 2**63) % 2**64 - 2**63
    arguments = x, groups.offsets, groups.padded_rows, spec.code, transpose
    found, ranks = None, size_of(group)
    if amax is not None:
        found = _given_amax(amax, spec, groups.scale_shape(spec, x.shape[1], transpose), x)
    elif ranks > 1 and spec.tensor_scale != "none":
        found = library.amax(*arguments)
    if found is not None:
        if spec.tensor_scale == "row" and not sizes_agree(found.numel(), group, x.device):
            raise ValueError("with tensor_scale='row', every rank of group must hold a part of the same rows")
        reduce_amaxes([found], group)
    return Packed(*library.encode(*arguments, found, key))


def quantize(
    x: torch.Tensor,
    spec: QuantSpec = QuantSpec(),  # noqa: B008
    transpose: bool = False,
    amax: torch.Tensor | float | None = None,
    group: Group = None,
    seed: int = 0,
) -> NVFP4Tensor:
    """Return `x` [..., cols] in NVFP4, in blocks along its last dimension. It has no gradient.

    Args:
        x: float32, bfloat16 or float16.
        spec: How to quantize it.
        transpose: Quantize its transpose instead, [cols, rows], with the leading dimensions of `x` as the rows.
        amax: Replaces the measured largest magnitude: one value, or one for each row under `tensor_scale="row"`.
        group: A process group to take the largest amax over.
        seed: Keys random rounding.
    """
    check_float_tensor("x", x)
    transpose = as_flag("transpose", transpose)
    matrix = as_matrix(x.detach()).contiguous()
    codes, scales, tensor_scale, _ = _quantize(matrix, RowGroups.dense(len(matrix)), spec, transpose, amax, group, seed)
    shape = matrix.shape[::-1] if transpose else x.shape
    return NVFP4Tensor(
        codes.view(*shape[:-1], codes.shape[1]),
        scales.view(*shape[:-1], scales.shape[1]),
        tensor_scale[0],
        shape,
        spec.hadamard,
    )


def split_quantize(
    x: torch.Tensor,
    m_splits: Splits,
    spec: QuantSpec = QuantSpec(),  # noqa: B008
    transpose: bool = False,
    group: Group = None,
    seed: int = 0,
) -> GroupedNVFP4Tensor:
    """Return consecutive groups of `m_splits` rows of `x` in NVFP4, each with its own tensor scale and noise.

    The other arguments are those of `quantize`.
    """
    check_float_tensor("x", x)
    transpose = as_flag("transpose", transpose)
    matrix = as_matrix(x.detach()).contiguous()
    groups = row_groups(read_splits(m_splits), len(matrix), gemm_alignment(x.device), x.device)
    packed = _quantize(matrix, groups, spec, transpose, None, group, seed)
    return GroupedNVFP4Tensor(packed, groups, x.shape[-1], transpose, spec.tensor_scale == "row", spec.hadamard)
