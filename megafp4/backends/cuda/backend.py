"""What the CUDA backend does alike on a GPU and in the emulator."""

from __future__ import annotations

import contextlib
from abc import abstractmethod
from typing import Any

import torch
import torch.nn.functional as F

from megafp4.backends.cuda import torch_gemms
from megafp4.backends.cuda.paths import Gemm, Paths
from megafp4.backends.native import NativeBackend, float_gemm_args, gemm_args, strided_bytes
from megafp4.format import BLOCK, Packed, QuantSpec, RowGroups
from megafp4.format.layout import SWIZZLE_BLOCKS, SWIZZLE_ROWS, swizzled_size

_KERNELS = {Gemm.DECODING: "gemm_decoding", Gemm.BLOCK_SCALED: "gemm_block_scaled", Gemm.FEW_ROWS: "gemm_few_rows"}
_TORCH_GEMMS = {
    Gemm.CUBLAS: torch_gemms.decode_then_mm,
    Gemm.SCALED_MM: torch_gemms.scaled_mm,
    Gemm.SCALED_GROUPED_MM: torch_gemms.scaled_grouped_mm,
}


def _aligned(tensor: torch.Tensor) -> torch.Tensor:
    """A view into a user's buffer may start anywhere, and the kernels load 16 bytes at a time."""
    return tensor if tensor.data_ptr() % 16 == 0 else tensor.clone()


def _aligned_codes(packed: Packed) -> Packed:
    return packed if packed.codes.data_ptr() % 16 == 0 else packed._replace(codes=packed.codes.clone())


class CudaBackend(NativeBackend):
    @abstractmethod
    def paths(self, device: torch.device) -> Paths: ...

    def unchecked(self) -> contextlib.AbstractContextManager[None]:
        """Launch without first running the self-checks, as the self-checks themselves must."""
        return contextlib.nullcontext()

    def fuses_tensor_scales(self, device: torch.device) -> bool:
        """Whether `scaled_mm` may be given the tensor scales now. If not, they cost a pass over its result."""
        return True

    def mm_float32(self, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        """This and the next two are PyTorch's GPU-only products, which the emulator stands in for."""
        return torch.mm(a, b, out_dtype=torch.float32)

    def scaled_mm(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        return F.scaled_mm(*args, **kwargs)

    def scaled_grouped_mm(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        return F.scaled_grouped_mm(*args, **kwargs)  # type: ignore[attr-defined]

    def swizzles(self, device: torch.device) -> bool:
        return self.paths(device).grouped is Gemm.SCALED_GROUPED_MM

    def group_alignment(self, device: torch.device) -> int:
        # Our kernels take any multiple of 16, but load a group's scales fastest from a 4-byte boundary.
        return SWIZZLE_ROWS if self.swizzles(device) else SWIZZLE_BLOCKS * BLOCK

    def group_offsets(self, splits: torch.Tensor, offsets: torch.Tensor, rows: int, capacity: int, align: int) -> None:
        args = (splits.data_ptr(), offsets.data_ptr(), len(splits), rows, capacity, align)
        self._launch("group_offsets", args, offsets.device)

    def statistics(
        self, x: torch.Tensor, groups: RowGroups, spec: QuantSpec, operand: Packed, transposed: bool, sums: torch.Tensor
    ) -> None:
        super().statistics(x, groups, spec, _aligned_codes(operand), transposed, sums)

    def dequantize(self, source: Packed, out: torch.Tensor) -> None:
        super().dequantize(_aligned_codes(source), out)

    def swizzled_scales(self, operand: Packed) -> torch.Tensor:
        """The scales of one matrix or a stack, in the tensor cores' order: the quantizer's copy where that fits."""
        *stack, rows, blocks = operand.scales.shape
        count = stack[0] if stack else 1
        size = count * swizzled_size(rows, blocks)
        if operand.swizzled is not None and len(operand.swizzled) == size:
            return operand.swizzled
        out = operand.scales.new_empty(size)
        args = (strided_bytes(operand.scales), out.data_ptr(), count, rows, blocks)
        self._launch("swizzle_scales", args, out.device)
        return out

    def gemm(
        self,
        a: Packed | torch.Tensor,
        b: Packed,
        groups: RowGroups,
        over_contraction: bool,
        out: torch.Tensor,
        accumulate: bool,
    ) -> None:
        path = self.paths(out.device).choose(isinstance(a, Packed), groups.offsets is not None, *out.shape[-2:])
        a, b = _aligned_codes(a) if isinstance(a, Packed) else _aligned(a), _aligned_codes(b)
        if path in _KERNELS:
            self._launch(_KERNELS[path], gemm_args(a, b, groups, over_contraction, out, accumulate), out.device)
        else:
            _TORCH_GEMMS[path](self, torch_gemms.Product(a, b, groups, over_contraction, out, accumulate))

    def float_gemm_kernel(
        self, a: torch.Tensor, b: torch.Tensor, offsets: torch.Tensor, out: torch.Tensor, accumulate: bool
    ) -> None:
        """Write or add `F.grouped_mm(a, b)` to `out`, given the groups' starts and then their end as int64 `offsets`.

        Either [rows, k] · [groups, k, n] gives [rows, n], or [m, rows] · [rows, n] gives [groups, m, n]. If the last
        offset is not `rows`, all of `out` becomes NaN.
        """
        self._launch("gemm_floats", float_gemm_args(a, b, offsets, out, accumulate), out.device)
