"""The GEMM paths that end in one of PyTorch's own products. None of them waits for the device."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.nn.functional as F

from megafp4.format import BLOCK, Packed, RowGroups
from megafp4.format.layout import SWIZZLE_ROWS

if TYPE_CHECKING:
    from megafp4.backends.cuda.backend import CudaBackend

# PyTorch's grouped kernel is set up by one thread block, with a thread for each group.
_MOST_GROUPS = 1024


class Product(NamedTuple):
    """The arguments of `Backend.gemm`."""

    a: Any
    b: Packed
    groups: RowGroups
    over_contraction: bool
    out: torch.Tensor
    accumulate: bool

    def finish(self, result: torch.Tensor, factors: list[torch.Tensor]) -> None:
        """Write or add `result` times the tensor scales that it still lacks."""
        out = self.out.view(result.shape)
        for factor in factors[:-1]:
            result = result * factor
        if not factors:
            (out.add_ if self.accumulate else out.copy_)(result)
        elif self.accumulate:
            out.addcmul_(result, factors[-1])
        else:
            torch.mul(result, factors[-1], out=out)


def _tensor_scales(a: Packed, b: Packed) -> list[torch.Tensor]:
    """As factors of a dense result."""
    both_scalar = a.tensor_scale.numel() == b.tensor_scale.numel() == 1
    return [a.tensor_scale * b.tensor_scale] if both_scalar else [a.tensor_scale.t(), b.tensor_scale]


@functools.cache
def _one(device: torch.device) -> torch.Tensor:
    """Made by the self-check at first use, and so never inside a CUDA graph."""
    return torch.ones(1, 1, dtype=torch.float32, device=device)


def decode_then_mm(backend: CudaBackend, product: Product) -> None:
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
    with torch.autocast(a.device.type, enabled=False):
        result = a @ decoded(b).t() if dtype == torch.float32 else backend.mm_float32(a, decoded(b).t())
    product.finish(result, factors)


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


def scaled_mm(backend: CudaBackend, product: Product) -> None:
    a, b = product.a, product.b
    scales, factors = _scale_arguments(product, backend.swizzled_scales(a), backend.swizzled_scales(b)), []
    if _per_row(a) or _per_row(b) or not backend.fuses_tensor_scales(product.out.device):
        scales, factors = {name: levels[:1] for name, levels in scales.items()}, _tensor_scales(a, b)
    dtype = torch.float32 if factors or product.accumulate else product.out.dtype
    result = backend.scaled_mm(_fp4(a.codes), _fp4(b.codes, 16).t(), **scales, output_dtype=dtype)
    product.finish(result[:, : len(b.codes)], factors)


def scaled_grouped_mm(backend: CudaBackend, product: Product) -> None:
    """PyTorch gives bfloat16 only, in the padded row space, and may leave an empty group's output unwritten."""
    a, b, groups, out = product.a, product.b, product.groups, product.out
    assert groups.offsets is not None
    if a.swizzled is None or (product.over_contraction and b.swizzled is None):
        raise ValueError(
            "this GPU needs groups padded to 128 rows: quantize a and b on the backend that multiplies them"
        )
    if groups.size > _MOST_GROUPS:
        raise ValueError(
            f"scaled_grouped_mm takes at most {_MOST_GROUPS} groups, got {groups.size}: use the 'cuda:safe' backend"
        )
    ends, n = groups.offsets[1, 1:].int(), out.shape[-1]

    if product.over_contraction:
        assert b.swizzled is not None
        a_scales, b_scales = (scales.view(-1, groups.padded_rows // BLOCK) for scales in (a.swizzled, b.swizzled))
    else:
        a_scales = a.swizzled.view(groups.padded_rows, -1)
        b_scales = backend.swizzled_scales(b).view(groups.size, -1)
    assert groups.padded_rows % SWIZZLE_ROWS == 0
    result = backend.scaled_grouped_mm(
        _fp4(a.codes),
        _fp4(b.codes, 16).mT,
        **_scale_arguments(product, a_scales, b_scales),
        offs=ends,
        output_dtype=torch.bfloat16,
    )[..., :n]

    if product.over_contraction:
        result = torch.where(groups.offsets[0].diff().view(-1, 1, 1) > 0, result, 0)
        product.finish(result, [a.tensor_scale[:, :, None]] * _per_row(a) + [b.tensor_scale[:, None]] * _per_row(b))
        return
    if _per_row(a):
        result = result * a.tensor_scale.t()
    if _per_row(b):
        result = result * b.tensor_scale[groups.group_of_rows(padded=True)]
    direct = result.dtype == out.dtype and not product.accumulate
    unpadded = out if direct else result.new_empty(out.shape)
    backend.pad_rows(result.contiguous(), unpadded, groups, to_padded=False)
    if not direct:
        product.finish(unpadded, [])
