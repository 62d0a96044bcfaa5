"""Choosing which kernel or PyTorch function does each kind of work on each GPU. One such choice is called a path."""

from __future__ import annotations

import enum
from collections.abc import Collection
from typing import NamedTuple


class Gemm(enum.Enum):
    """The ways to multiply matrices on a GPU. Each value is the description that logs and the doctor print."""

    DECODING = "our mma.sync kernel, decoding in registers"
    BLOCK_SCALED = "our block-scaled FP4 mma.sync kernel"
    FEW_ROWS = "our mma.sync kernel for few rows"
    FLOATS = "our grouped kernel for floats"
    CUBLAS = "exact bfloat16 values through cuBLAS"
    GROUPED_MM = "bfloat16 through grouped_mm"
    SCALED_MM = "FP4 tensor cores through scaled_mm"
    SCALED_GROUPED_MM = "FP4 tensor cores through scaled_grouped_mm"


FEW_ROWS = 16
# Below this in either direction, decoding whole operands for cuBLAS costs more than it gains.
LARGE_SIDE = 128
# With fewer rows for each group, moving the weights is most of the work, and our kernels move less: they read 4 bits,
# and add into main_grad without a result in between.
LARGE_GROUP = 256
# PyTorch's grouped kernels are set up by one thread block, with a thread for each group.
MOST_GROUPS = 1024

_OWN_KERNELS = {
    Gemm.BLOCK_SCALED: Gemm.DECODING,
    Gemm.CUBLAS: Gemm.DECODING,
    Gemm.SCALED_MM: Gemm.DECODING,
    Gemm.SCALED_GROUPED_MM: Gemm.DECODING,
    Gemm.GROUPED_MM: Gemm.FLOATS,
}


class Paths(NamedTuple):
    """The path that each kind of work takes on one GPU.

    Attributes:
        small_dense: For two NVFP4 matrices whose product has a side below `LARGE_SIDE`.
        large_dense: For two NVFP4 matrices with a larger product.
        grouped: For the NVFP4 operands of experts.
        many_float_rows: For a floating-point matrix of more than `FEW_ROWS` rows, times an NVFP4 one.
        grouped_floats: For experts whose operands are both in bfloat16.
        writes_values: Whether the quantizer may write a layer's operands as bfloat16, for PyTorch's own products.
        specialised: Whether the specs of the shipped recipes use quantizer kernels of their own.
        fused: Whether `fast` has kernels that compute a `Producer` as they quantize it.
        general: Whether the general quantizer kernel, which serves all other specs, may be used.
        adds_in_cublas: Whether cuBLAS adds a dense product of 16-bit floats straight to a float32 gradient.
        adds_in_cudnn: Whether cuDNN adds a product of NVFP4 operands, dense or grouped, straight to a float32 gradient.
    """

    small_dense: Gemm
    large_dense: Gemm
    grouped: Gemm
    many_float_rows: Gemm = Gemm.CUBLAS
    grouped_floats: Gemm = Gemm.FLOATS
    writes_values: bool = False
    specialised: bool = True
    general: bool = True
    adds_in_cublas: bool = True
    fused: bool = True
    adds_in_cudnn: bool = False

    def choose(self, packed: bool, grouped: bool, m: int, n: int) -> Gemm:
        """Return the path for a product of `m` rows and `n` columns, whose second operand is in NVFP4.

        `packed` says that the first operand is in NVFP4 too, and `grouped` that the product is that of experts.
        """
        if not packed:
            return Gemm.FEW_ROWS if grouped or m <= FEW_ROWS else self.many_float_rows
        if grouped:
            return self.grouped
        return self.large_dense if min(m, n) >= LARGE_SIDE else self.small_dense

    def without(self, field: str) -> Paths:
        """Return these paths with the one named `field` replaced by its fallback.

        A product falls back to one of our own bfloat16 kernels, and a switch is turned off. Where there is no fallback,
        the result is equal to `self`.
        """
        path = getattr(self, field)
        other = Gemm.FEW_ROWS if field == "many_float_rows" else _OWN_KERNELS.get(path, path)
        return self._replace(**{field: other if isinstance(path, Gemm) else False})  # type: ignore[arg-type]


def binary_for(sm: int) -> int:
    """Return the architecture whose code runs on compute capability `sm`, such as 80 for 86."""
    return 80 if sm // 10 == 8 else 103 if 103 <= sm < 110 else sm


def choose_paths(sm: int, built: Collection[int], safe: bool, has_cudnn: bool = False) -> Paths:
    """Return the paths for a GPU of compute capability `sm`, written as 90 for 9.0.

    `built` lists the architectures that this build has kernels for, and a GPU outside them raises a RuntimeError.
    `safe` keeps to the general quantizer and our own bfloat16 kernels. `has_cudnn` is `has_cudnn_gemms()`.
    """
    capability = f"compute capability {sm // 10}.{sm % 10}"
    if binary_for(sm) not in (80, 90, 100, 103, 120, 121):
        raise RuntimeError(
            f"megafp4 has no kernels for {capability}; it has them for 8.x, 9.0, 10.0, 10.3 to 10.9, 12.0 and 12.1. "
            "The 'reference' backend runs on any GPU, slowly"
        )
    if binary_for(sm) not in built:
        raise RuntimeError(f"this build has no kernels for {capability}: install it again with MEGAFP4_CUDA_ARCHS={sm}")
    if safe:
        return Paths(
            Gemm.DECODING, Gemm.DECODING, Gemm.DECODING, Gemm.FEW_ROWS, specialised=False, adds_in_cublas=False
        )
    if sm // 10 == 10:
        return Paths(
            Gemm.SCALED_MM,
            Gemm.SCALED_MM,
            Gemm.SCALED_GROUPED_MM,
            grouped_floats=Gemm.GROUPED_MM,
            adds_in_cudnn=has_cudnn,
        )
    if sm // 10 == 12:
        return Paths(Gemm.BLOCK_SCALED, Gemm.BLOCK_SCALED, Gemm.BLOCK_SCALED)
    # On other GPUs than these two, grouped_mm is a loop on the host, which waits for the device.
    grouped_floats = Gemm.GROUPED_MM if sm == 90 else Gemm.FLOATS
    return Paths(Gemm.DECODING, Gemm.CUBLAS, Gemm.DECODING, grouped_floats=grouped_floats, writes_values=True)
