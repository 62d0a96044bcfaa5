"""The threaded SIMD backend. Its kernels write float32."""

from __future__ import annotations

import importlib
from typing import Any

import torch

from megafp4.backends.base import Backend
from megafp4.backends.native import NativeBackend
from megafp4.format import Packed, RowGroups

# Up to this many floating-point rows, decoding in registers beats decoding slabs for PyTorch's GEMM.
_FEW_ROWS = 8
_SLAB_ELEMENTS = 2**20


class CpuBackend(NativeBackend):
    device_type = "cpu"

    def __init__(self, instruction_set: str | None) -> None:
        super().__init__(importlib.import_module("megafp4.backends._cpu"))
        instruction_set = instruction_set or self._extension.instruction_sets()[0]
        self._kernels = self._extension.Kernels(instruction_set)
        self._instruction_set = instruction_set

    def describe(self, device: torch.device) -> str:
        return f"cpu ({self._instruction_set})"

    def _launch(self, kernel: str, args: Any, device: torch.device) -> None:
        getattr(self._kernels, kernel)(args, torch.get_num_threads())

    def dequantize(self, source: Packed, out: torch.Tensor) -> None:
        wide = out if out.dtype == torch.float32 else torch.empty_like(out, dtype=torch.float32)
        super().dequantize(source, wide)
        if wide is not out:
            out.copy_(wide)

    def gemm(
        self,
        a: Packed | torch.Tensor,
        b: Packed,
        groups: RowGroups,
        over_contraction: bool,
        out: torch.Tensor,
        accumulate: bool,
    ) -> None:
        wide = out.float() if accumulate or out.dtype == torch.float32 else torch.empty_like(out, dtype=torch.float32)
        if isinstance(a, torch.Tensor) and len(a) > _FEW_ROWS * groups.size:
            self._gemm_by_slabs(a.float(), b, groups, wide, accumulate)
        else:
            a = a if isinstance(a, Packed) else a.float()
            self._launch("gemm", self._gemm_args(a, b, groups, over_contraction, wide, accumulate), out.device)
        if wide is not out:
            out.copy_(wide)

    def _gemm_by_slabs(
        self, a: torch.Tensor, b: Packed, groups: RowGroups, out: torch.Tensor, accumulate: bool
    ) -> None:
        n, width = out.shape[1], a.shape[1]
        slab = a.new_empty(min(n, max(_SLAB_ELEMENTS // width, 64)), width)
        codes, scales = (part.expand(groups.size, *part.shape[-2:]) for part in (b.codes, b.scales))
        tensor_scale = b.tensor_scale.expand(groups.size, n)
        for group, (rows, _) in enumerate(groups.extents()):
            for first in range(0, n if rows.stop > rows.start else 0, len(slab)):
                part = slice(first, first + len(slab))
                target = out[rows, part]
                decoded = slab[: target.shape[1]]
                self.dequantize(
                    Packed(codes[group, part], scales[group, part], tensor_scale[None, group, part]), decoded
                )
                target.addmm_(a[rows], decoded.t(), beta=int(accumulate))


def create(name: str, variant: str | None) -> Backend:
    return CpuBackend(variant)
