"""The GEMM paths that end in one of PyTorch's own products. None of them waits for the device."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.nn.functional as F

from megafp4.backends.cuda.paths import MOST_GROUPS
from megafp4.format import BLOCK, Packed, RowGroups
from megafp4.format.layout import SWIZZLE_ROWS

if TYPE_CHECKING:
    from megafp4.backends.cuda.backend import CudaBackend


class Product(NamedTuple):
    """The arguments of `Backend.gemm`, or without `out`, of `Backend.product`."""

    a: Any
    b: Packed
    groups: RowGroups
    over_contraction: bool
    dtype: torch.dtype
    out: torch.Tensor | None = None
    accumulate: bool = False

    def finish(self, result: torch.Tensor, factors: list[torch.Tensor]) -> torch.Tensor:
        """`result` times the tensor scales that it still lacks. If that is all there is to do, it is not copied."""
        if self.out is None and not factors:
            return result.to(self.dtype).contiguous()
        out = result.new_empty(result.shape, dtype=self.dtype) if self.out is None else self.out.view(result.shape)
        for factor in factors[:-1]:
            result = result * factor
        if not factors:
            return (out.add_ if self.accumulate else out.copy_)(result)
        return out.addcmul_(result, factors[-1]) if self.accumulate else torch.mul(result, factors[-1], out=out)


def _tensor_scales(a: Packed, b: Packed) -> list[torch.Tensor]:
    """As factors of a dense result."""
    both_scalar = a.tensor_scale.numel() == b.tensor_scale.numel() == 1
    return [a.tensor_scale * b.tensor_scale] if both_scalar else [a.tensor_scale.t(), b.tensor_scale]


@functools.cache
def _one(device: torch.device) -> torch.Tensor:
    """Made by the self-check at first use, and so never inside a CUDA graph."""
    return torch.ones(1, 1, dtype=torch.float32, device=device)


def decode_then_mm(backend: CudaBackend, product: Product) -> torch.Tensor:
    """code × block scale is exact in every float type, so only the accumulation differs from FP4 tensor cores."""
    a, b = product.a, product.b
    dtype = torch.bfloat16 if isinstance(a, Packed) else a.dtype
    one = _one(b.codes.device)

    def decoded(operand: Packed) -> torch.Tensor:
        values = operand.codes.new_empty((len(operand.codes), operand.scales.shape[1] * BLOCK), dtype=dtype)
        backend.dequantize(Packed(operand.codes, operand.scales, one), values)
        return values

    factors = [b.tensor_scale]
    if isinstance(a, Packed):
        factors, a = _tensor_scales(a, b), decoded(a)
    return product.finish(backend.wide_product(a, decoded(b).t()), factors)


def _fp4(codes: torch.Tensor, row_multiple: int = 1) -> torch.Tensor:
    """Padded to 32 elements a row. Swizzled scales already have zeros for all of this padding."""
    padding = (0, -codes.shape[-1] % 16, 0, -codes.shape[-2] % row_multiple)
    return (F.pad(codes, padding) if any(padding) else codes).contiguous().view(torch.float4_e2m1fn_x2)


def _per_row(operand: Packed) -> bool:
    return operand.tensor_scale.shape[1] > 1


def _scale_arguments(product: Product, a_scales: torch.Tensor, b_scales: torch.Tensor) -> dict[str, Any]:
    """PyTorch takes one tensor scale for each group. Per-row ones are applied to its result instead."""
    arguments: dict[str, Any] = {}
    for side, operand, scales in (("a", product.a, a_scales), ("b", product.b, b_scales)):
        tensor_scale = operand.tensor_scale.new_ones(product.groups.size) if _per_row(operand) else operand.tensor_scale
        arguments |= {
            f"scale_{side}": [scales.view(torch.float8_e4m3fn), tensor_scale.reshape(-1)],
            f"scale_recipe_{side}": [F.ScalingType.BlockWise1x16, F.ScalingType.TensorWise],
            f"swizzle_{side}": [F.SwizzleType.SWIZZLE_32_4_4, F.SwizzleType.NO_SWIZZLE],
        }
    return arguments


def scaled_mm(backend: CudaBackend, product: Product) -> torch.Tensor:
    a, b = product.a, product.b
    scales, factors = _scale_arguments(product, backend.swizzled_scales(a), backend.swizzled_scales(b)), []
    if _per_row(a) or _per_row(b) or not backend.fuses_tensor_scales(b.codes.device):
        scales, factors = {name: levels[:1] for name, levels in scales.items()}, _tensor_scales(a, b)
    dtype = torch.float32 if factors or product.accumulate else product.dtype
    result = backend.scaled_mm(_fp4(a.codes), _fp4(b.codes, 16).t(), **scales, output_dtype=dtype)
    return product.finish(result[:, : len(b.codes)], factors)


def _unpadded(backend: CudaBackend, padded: torch.Tensor, groups: RowGroups) -> torch.Tensor:
    if len(padded) == groups.rows:
        return padded
    rows = padded.new_empty(groups.rows, padded.shape[1])
    backend.pad_rows(padded.contiguous(), rows, groups, to_padded=False)
    return rows


def scaled_grouped_mm(backend: CudaBackend, product: Product) -> torch.Tensor:
    """PyTorch gives bfloat16 only. Over rows it takes the codes without padding, and each group's scales padded."""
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
        factors = [a.tensor_scale[:, :, None]] * _per_row(a) + [b.tensor_scale[:, None]] * _per_row(b)
    else:
        codes = _unpadded(backend, a.codes, groups)
        a_scales = a.swizzled.view(groups.padded_rows, -1)
        b_scales = backend.swizzled_scales(b).view(groups.size, -1)
        factors = [_unpadded(backend, a.tensor_scale.t(), groups)] if _per_row(a) else []
        factors += [b.tensor_scale[groups.group_of_rows(padded=False)]] if _per_row(b) else []
    result = backend.scaled_grouped_mm(
        _fp4(codes),
        _fp4(b.codes, 16).mT,
        **_scale_arguments(product, a_scales, b_scales),
        offs=groups.offsets[int(over_contraction), 1:].int(),
        output_dtype=torch.bfloat16,
    )
    return product.finish(backend.fill_unwritten(result, groups)[..., : b.codes.shape[-2]], factors)
