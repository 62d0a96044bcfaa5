"""Quantizing and multiplying: the public functions, and the typed ones that they and the layers share."""

from megafp4.ops.gemm import gemm, grouped_gemm, nvfp4_gemm
from megafp4.ops.quantize import quantize, split_quantize

__all__ = ["gemm", "grouped_gemm", "nvfp4_gemm", "quantize", "split_quantize"]
