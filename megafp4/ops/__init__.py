"""The public functions that quantize and multiply: argument checks, in front of `torch.library` ops."""

from megafp4.ops.gemm import gemm, grouped_gemm, nvfp4_gemm
from megafp4.ops.quantize import quantize, split_quantize

__all__ = ["gemm", "grouped_gemm", "nvfp4_gemm", "quantize", "split_quantize"]
