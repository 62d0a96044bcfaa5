"""NVFP4 training: one recipe, the same quantized bytes on every device and in every tensor-parallel layout."""

from megafp4 import backends, nn, stats
from megafp4.backends import use_backend
from megafp4.clock import manual_seed, step
from megafp4.format import GroupedNVFP4Tensor, NVFP4Tensor, QuantSpec
from megafp4.nn.convert import conversion_report, convert, unconvert
from megafp4.ops import gemm, grouped_gemm, nvfp4_gemm, quantize, split_quantize
from megafp4.recipe import Recipe, load_recipe
from megafp4.stats import tensor_stats

__version__ = "0.1.0"

__all__ = [
    "GroupedNVFP4Tensor",
    "NVFP4Tensor",
    "QuantSpec",
    "Recipe",
    "backends",
    "conversion_report",
    "convert",
    "gemm",
    "grouped_gemm",
    "load_recipe",
    "manual_seed",
    "nn",
    "nvfp4_gemm",
    "quantize",
    "split_quantize",
    "stats",
    "step",
    "tensor_stats",
    "unconvert",
    "use_backend",
]
