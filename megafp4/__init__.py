"""NVFP4 training: one recipe, the same quantized bytes on every device and in every tensor-parallel layout."""

import importlib
from types import ModuleType

from megafp4 import backends, nn, stats
from megafp4.backends import use_backend
from megafp4.clock import manual_seed, step
from megafp4.conversion import balance, calibrate, conversion_report, convert, unconvert
from megafp4.format import GroupedNVFP4Tensor, NVFP4Tensor, QuantSpec
from megafp4.nn import drop_cached_weights, hold_weights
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
    "balance",
    "calibrate",
    "conversion_report",
    "convert",
    "drop_cached_weights",
    "gemm",
    "grouped_gemm",
    "hold_weights",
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


def __getattr__(name: str) -> ModuleType:
    # `mf.hf` needs transformers, which is an extra and slow to import.
    if name == "hf":
        return importlib.import_module("megafp4.hf")
    raise AttributeError(f"module 'megafp4' has no attribute {name!r}")
