"""The threaded SIMD backend."""

from __future__ import annotations

import importlib

import torch

from megafp4.backends.base import Backend
from megafp4.backends.native import NativeBackend, Record, gemm_args
from megafp4.format import Packed, RowGroups


class CpuBackend(NativeBackend):
    """Runs the C++ kernels for one `instruction_set`, by default the best that the processor has."""

    device_type = "cpu"

    def __init__(self, instruction_set: str | None) -> None:
        super().__init__(importlib.import_module("megafp4.backends._cpu"))
        instruction_set = instruction_set or self._extension.instruction_sets()[0]
        self._kernels = self._extension.kernels(instruction_set)
        self._instruction_set = instruction_set

    def describe(self, device: torch.device) -> str:
        """Return its name and its instruction set."""
        return f"cpu ({self._instruction_set})"

    def _launch(self, kernel: str, args: Record, device: torch.device) -> None:
        self._kernels[kernel](args, torch.get_num_threads())

    def gemm(
        self,
        a: Packed | torch.Tensor,
        b: Packed,
        groups: RowGroups,
        over_contraction: bool,
        out: torch.Tensor,
        accumulate: bool,
    ) -> None:
        """Multiply all groups in one launch. A floating-point `a` is taken in float32."""
        a = a if isinstance(a, Packed) else a.float()
        self._launch("gemm", gemm_args(a, b, groups, over_contraction, out, accumulate), out.device)


def create(name: str, variant: str | None) -> Backend:
    """Return the backend for the instruction set `variant`, or for the best one."""
    return CpuBackend(variant)
