"""The GEMM paths that end in a product of PyTorch's or cuDNN's. None of them waits for the device."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from megafp4.backends.cuda.library import LibraryProducts
from megafp4.backends.cuda.paths import MOST_GROUPS
from megafp4.format import BLOCK, Packed, RowGroups
from megafp4.format.layout import SWIZZLE_ROWS

_FLOAT32_MAX = torch.finfo(torch.float32).max
_EXPONENT_BITS = 0x7F800000
_MOST_TOKENS = 2**22


class Product(NamedTuple):
    """One GEMM, a @ b.T: the arguments of `Backend.gemm`, or without `out`, those of `Backend.product`.

    Attributes:
        a: The left operand, a `Packed` one or a floating-point matrix.
        b: The right operand.
        groups: How the rows are grouped. A dense product has one group.
        over_contraction: Whether the groups divide the contracted dimension instead of the rows of `a`.
        dtype: The type of the result.
        out: The tensor to write to, or None for a new one.
        accumulate: Whether to add to `out` instead of overwriting it.
    """

    a: Any
    b: Packed
    groups: RowGroups
    over_contraction: bool
    dtype: torch.dtype
    out: torch.Tensor | None = None
    accumulate: bool = False

    def finish(self, result: torch.Tensor, factor: torch.Tensor | None) -> torch.Tensor:
        """Scale, convert and store what PyTorch's product gave, in at most one pass over it.

        Args:
            result: PyTorch's product.
            factor: The tensor scales that it still lacks, shaped to broadcast over it, or None.

        Returns:
            `out` in the shape of `result`. Without `out`, a tensor of `dtype`: `result` itself if it needs nothing.
        """
        if self.out is None and factor is None:
            return result.to(self.dtype).contiguous()
        out = result.new_empty(result.shape, dtype=self.dtype) if self.out is None else self.out.view(result.shape)
        if factor is None:
            return (out.add_ if self.accumulate else out.copy_)(result)
        return out.addcmul_(result, factor) if self.accumulate else torch.mul(result, factor, out=out)


def _per_row(operand: Packed) -> bool:
    return operand.tensor_scale.shape[1] > 1


def _exact_factor(a_scale: torch.Tensor, b_scale: torch.Tensor) -> torch.Tensor:
    """Return the product of two tensor scales in float64, since it may lie outside float32's range.

    Most GPUs are slow in float64, so only per-row scales are applied to a result in that type.
    """
    return a_scale.double() * b_scale


def _leading_power(scale: torch.Tensor) -> torch.Tensor:
    """Return the power of two at or below |scale|, within the limits of `split_scale` in csrc/core/split_scale.h."""
    return (scale.view(torch.int32) & _EXPONENT_BITS).view(torch.float32).clamp(2.0**-48, 2.0**48)


@functools.cache
def _one(device: torch.device) -> torch.Tensor:
    """Made by the self-check at first use, and so never inside a CUDA graph."""
    return torch.ones(1, 1, dtype=torch.float32, device=device)


def decode_then_mm(backend: LibraryProducts, product: Product) -> torch.Tensor:
    """Multiply a dense product by decoding its packed operands for cuBLAS.

    code × block scale is exact in every float type, so only the accumulation differs from FP4 tensor cores. `b` is
    decoded with a power of two from the tensor scales, which keeps both the sum and the factor left over in range.

    Args:
        backend: Decodes the operands and runs the matrix product.
        product: A dense product. Its `a` may be packed or floating point.

    Returns:
        The [m, n] result, as `Product.finish` gives it.
    """
    a, b = product.a, product.b
    dtype = torch.bfloat16 if isinstance(a, Packed) else a.dtype
    one = _one(b.codes.device)

    def decoded(operand: Packed, power: torch.Tensor) -> torch.Tensor:
        values = operand.codes.new_empty((len(operand.codes), operand.scales.shape[1] * BLOCK), dtype=dtype)
        backend.dequantize(Packed(operand.codes, operand.scales, power), values)
        return values

    if dtype == torch.float16:
        # It has no room for the power, and its sums are far from both ends of float32's range.
        power, factor = one, b.tensor_scale
    elif not isinstance(a, Packed):
        power = _leading_power(b.tensor_scale)
        factor = b.tensor_scale / power
    elif _per_row(a) or _per_row(b):
        power, factor = one, _exact_factor(a.tensor_scale.t(), b.tensor_scale)
    else:
        exact = _exact_factor(a.tensor_scale, b.tensor_scale)
        power = _leading_power(exact.float())
        # Where this clamps only a sum of zero has a finite result, and Inf would turn that into NaN.
        factor = (exact / power).float().clamp(-_FLOAT32_MAX, _FLOAT32_MAX)
    left = decoded(a, one) if isinstance(a, Packed) else a
    return product.finish(backend.wide_product(left, decoded(b, power).t()), factor)


def _fp4(codes: torch.Tensor, row_multiple: int = 1) -> torch.Tensor:
    """Padded to 32 elements a row. Swizzled scales already have zeros for all of this padding."""
    padding = (0, -codes.shape[-1] % 16, 0, -codes.shape[-2] % row_multiple)
    return (F.pad(codes, padding) if any(padding) else codes).contiguous().view(torch.float4_e2m1fn_x2)


def _scale_arguments(product: Product, a_scales: torch.Tensor, b_scales: torch.Tensor) -> dict[str, Any]:
    """Return the keyword arguments that give PyTorch both operands' swizzled block scales and tensor scales.

    It takes one tensor scale for each group. If either operand has one a row it gets ones for both, since the other
    scale alone could overflow its result.
    """
    arguments: dict[str, Any] = {}
    per_row = _per_row(product.a) or _per_row(product.b)
    for side, operand, scales in (("a", product.a, a_scales), ("b", product.b, b_scales)):
        tensor_scale = operand.tensor_scale.new_ones(product.groups.size) if per_row else operand.tensor_scale
        arguments |= {
            f"scale_{side}": [scales.view(torch.float8_e4m3fn), tensor_scale.reshape(-1)],
            f"scale_recipe_{side}": [F.ScalingType.BlockWise1x16, F.ScalingType.TensorWise],
            f"swizzle_{side}": [F.SwizzleType.SWIZZLE_32_4_4, F.SwizzleType.NO_SWIZZLE],
        }
    return arguments


def scaled_mm(backend: LibraryProducts, product: Product) -> torch.Tensor:
    """Multiply a dense product on FP4 tensor cores, through PyTorch's `scaled_mm`.

    Args:
        backend: Swizzles the block scales and calls PyTorch.
        product: A dense product of two packed operands.

    Returns:
        The [m, n] result, as `Product.finish` gives it.
    """
    a, b = product.a, product.b
    scales, factor = _scale_arguments(product, backend.swizzled_scales(a), backend.swizzled_scales(b)), None
    if _per_row(a) or _per_row(b):
        factor = _exact_factor(a.tensor_scale.t(), b.tensor_scale)
    elif not backend.fuses_tensor_scales(b.codes.device):
        # In float32, as PyTorch forms it, so that a CUDA graph gives what an eager call does.
        factor = a.tensor_scale * b.tensor_scale
    if factor is not None:
        scales = {name: levels[:1] for name, levels in scales.items()}
    dtype = torch.float32 if factor is not None or product.accumulate else product.dtype
    result = backend.scaled_mm(_fp4(a.codes), _fp4(b.codes, 16).t(), **scales, output_dtype=dtype)
    return product.finish(result[:, : len(b.codes)], factor)


def fits_cudnn(product: Product) -> bool:
    """Return whether `add_in_cudnn` takes this: a weight gradient with a scale for each group, in whole tiles."""
    a, b, out, groups = product.a, product.b, product.out, product.groups
    if not (product.accumulate and product.over_contraction and out is not None and out.dtype == torch.float32):
        return False
    tokens, is_swizzled = a.scales.shape[1] * BLOCK, a.swizzled is not None and b.swizzled is not None
    has_ends = tokens <= _MOST_TOKENS if groups.offsets is None else is_swizzled
    is_whole = tokens % SWIZZLE_ROWS == out.shape[-1] % 8 == out.shape[-2] % 8 == 0
    return has_ends and is_whole and out.data_ptr() % 16 == 0 and not (_per_row(a) or _per_row(b))


@functools.cache
def _multiples(device: torch.device) -> torch.Tensor:
    """Return every end that a dense product may have, so that none is filled in. It is made as `_one` is."""
    return torch.arange(0, _MOST_TOKENS + 1, SWIZZLE_ROWS, dtype=torch.int32, device=device)


def add_in_cudnn(backend: LibraryProducts, product: Product) -> None:
    """Add a weight gradient to its float32 total on FP4 tensor cores, with no result in between."""
    a, b, groups, total = product.a, product.b, product.groups, product.out
    assert total is not None
    if groups.offsets is None:
        a, b = (each._replace(codes=each.codes.contiguous(), swizzled=backend.swizzled_scales(each)) for each in (a, b))
        end = _multiples(total.device).narrow(0, a.scales.shape[1] * BLOCK // SWIZZLE_ROWS, 1)
        backend.add_scaled_grouped_mm(a, b, end, total)
        return
    backend.add_scaled_grouped_mm(a, b, groups.ends(padded=True), total)
    backend.fill_unwritten(total.flatten(0, 1), groups)


def _unpadded(backend: LibraryProducts, padded: torch.Tensor, groups: RowGroups) -> torch.Tensor:
    if len(padded) == groups.rows:
        return padded
    rows = padded.new_empty(groups.rows, padded.shape[1])
    backend.pad_rows(padded.contiguous(), rows, groups, to_padded=False)
    return rows


def _grouped_factor(backend: LibraryProducts, product: Product) -> torch.Tensor | None:
    """Return both tensor scales as one factor of a grouped result, or None if PyTorch applies them itself."""
    a, b, groups = product.a, product.b, product.groups
    if not (_per_row(a) or _per_row(b)):
        return None
    if product.over_contraction:
        return _exact_factor(a.tensor_scale[:, :, None], b.tensor_scale[:, None])
    group_of_row = groups.group_of_rows(padded=False)
    a_scale = _unpadded(backend, a.tensor_scale.t(), groups) if _per_row(a) else a.tensor_scale[group_of_row]
    return _exact_factor(a_scale, b.tensor_scale[group_of_row])


def scaled_grouped_mm(backend: LibraryProducts, product: Product) -> torch.Tensor:
    """Multiply a grouped product on FP4 tensor cores, through PyTorch's `scaled_grouped_mm`.

    PyTorch gives bfloat16 only. Over rows it takes the codes without padding, and each group's scales padded.

    Args:
        backend: Swizzles the block scales and calls PyTorch.
        product: A grouped product of two packed operands, whose groups are padded to 128 rows.

    Returns:
        The result as `Product.finish` gives it: [rows, n], or over the contraction, [groups, m, n].

    Raises:
        ValueError: If another backend quantized the operands, or there are more groups than PyTorch takes.
    """
    a, b, groups, over_contraction = product.a, product.b, product.groups, product.over_contraction
    assert groups.offsets is not None
    if a.swizzled is None or (over_contraction and b.swizzled is None):
        raise ValueError(
            "this GPU needs groups padded to 128 rows: quantize a and b on the backend that multiplies them"
        )
    if groups.size > MOST_GROUPS:
        raise ValueError(
            f"scaled_grouped_mm takes at most {MOST_GROUPS} groups, got {groups.size}: use the 'cuda:safe' backend"
        )
    assert groups.padded_rows % SWIZZLE_ROWS == 0
    if over_contraction:
        assert b.swizzled is not None
        codes = a.codes
        a_scales, b_scales = (scales.view(-1, groups.padded_rows // BLOCK) for scales in (a.swizzled, b.swizzled))
    else:
        codes = _unpadded(backend, a.codes, groups)
        a_scales = a.swizzled.view(groups.padded_rows, -1)
        b_scales = backend.swizzled_scales(b).view(groups.size, -1)
    result = backend.scaled_grouped_mm(
        _fp4(codes),
        _fp4(b.codes, 16).mT,
        **_scale_arguments(product, a_scales, b_scales),
        offs=groups.ends(padded=over_contraction),
        output_dtype=torch.bfloat16,
    )
    result = backend.fill_unwritten(result, groups)[..., : b.codes.shape[-2]]
    return product.finish(result, _grouped_factor(backend, product))
