"""NVFP4 training: one recipe, the same quantized bytes on every device and in every tensor-parallel layout."""

import importlib
import importlib.util
import os
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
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


_PACKAGES = ("format", "recipe", "clock", "backends", "ops", "stats", "nn", "conversion")


def __getattr__(name: str) -> Any:
    if name.isidentifier() and not name.startswith("_") and importlib.util.find_spec(f"megafp4.{name}"):
        return importlib.import_module(f"megafp4.{name}")
    for package in _PACKAGES if name in __all__ else ():
        if name in (module := importlib.import_module(f"megafp4.{package}")).__all__:
            return globals().setdefault(name, getattr(module, name))
    raise AttributeError(f"module 'megafp4' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


# The layers register `torch.ops.megafp4`. The command imports them later, so that --help and Tab need no PyTorch.
if os.path.basename(sys.argv[0]) != "megafp4" and sys.orig_argv[1:3] != ["-m", "megafp4"]:
    importlib.import_module("megafp4.nn")
