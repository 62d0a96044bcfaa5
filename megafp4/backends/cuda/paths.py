"""Which GEMM runs on which GPU."""

from __future__ import annotations

import enum
from collections.abc import Collection
from typing import NamedTuple


class Gemm(enum.Enum):
    DECODING = "our mma.sync kernel, decoding in registers"
    BLOCK_SCALED = "our block-scaled FP4 mma.sync kernel"
    FEW_ROWS = "our mma.sync kernel for few rows"
    CUBLAS = "exact decode, then cuBLAS"
    SCALED_MM = "FP4 tensor cores through scaled_mm"
    SCALED_GROUPED_MM = "FP4 tensor cores through scaled_grouped_mm"


FEW_ROWS = 16
# Below this in either direction, decoding whole operands for cuBLAS costs more than it gains.
LARGE_SIDE = 128


class Paths(NamedTuple):
    """For two packed operands, then for floating point × packed with more than `FEW_ROWS` rows."""

    small_dense: Gemm
    large_dense: Gemm
    grouped: Gemm
    many_float_rows: Gemm = Gemm.CUBLAS

    def choose(self, packed: bool, grouped: bool, m: int, n: int) -> Gemm:
        if not packed:
            return Gemm.FEW_ROWS if grouped or m <= FEW_ROWS else self.many_float_rows
        if grouped:
            return self.grouped
        return self.large_dense if min(m, n) >= LARGE_SIDE else self.small_dense


def binary_for(sm: int) -> int:
    """The architecture whose code a GPU runs."""
    return 80 if sm // 10 == 8 else sm


def choose_paths(sm: int, built: Collection[int], safe: bool) -> Paths:
    """The paths for compute capability `sm`, as in 90. `safe` keeps to our own bfloat16 kernels."""
    capability = f"compute capability {sm // 10}.{sm % 10}"
    if binary_for(sm) not in (80, 90, 100, 103, 120, 121):
        raise RuntimeError(
            f"megafp4 has no kernels for {capability}; it has them for 8.x, 9.0, 10.0, 10.3, 12.0 and 12.1. "
            "The 'reference' backend runs on any GPU, slowly"
        )
    if binary_for(sm) not in built:
        raise RuntimeError(f"this build has no kernels for {capability}: install it again with MEGAFP4_CUDA_ARCHS={sm}")
    if safe:
        return Paths(Gemm.DECODING, Gemm.DECODING, Gemm.DECODING, Gemm.FEW_ROWS)
    if sm // 10 == 10:
        return Paths(Gemm.SCALED_MM, Gemm.SCALED_MM, Gemm.SCALED_GROUPED_MM)
    if sm // 10 == 12:
        return Paths(Gemm.BLOCK_SCALED, Gemm.BLOCK_SCALED, Gemm.BLOCK_SCALED)
    return Paths(Gemm.DECODING, Gemm.CUBLAS, Gemm.DECODING)
