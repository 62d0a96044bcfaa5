"""The CUDA backend, on a GPU ("cuda") or on the CPU from the same sources ("cuda_emulated")."""

from __future__ import annotations

import importlib
from types import ModuleType

from megafp4.backends.base import Backend

_MISSING = {
    "cuda": "megafp4 was built without CUDA kernels: put nvcc on PATH and install it again",
    "cuda_emulated": "the CUDA emulator is not part of this build: scripts/test.sh builds it in a checkout",
}


def _extension(name: str) -> ModuleType:
    try:
        return importlib.import_module(f"megafp4.backends._{name}")
    except ModuleNotFoundError:
        raise RuntimeError(_MISSING[name]) from None


def built_architectures() -> list[int]:
    """Return the GPU architectures that this build has kernels for, such as [90, 120]. It is empty without CUDA."""
    try:
        return [int(sm) for sm in _extension("cuda").architectures.split(",")]
    except RuntimeError:
        return []


def create(name: str, variant: str | None) -> Backend:
    """Return a new backend for `name`, "cuda" or "cuda_emulated". `variant` holds its options, separated by commas."""
    extension, options = _extension(name), variant.split(",") if variant else []
    if name == "cuda_emulated":
        from megafp4.backends.cuda.emulated import EmulatedBackend

        return EmulatedBackend(extension, options)
    from megafp4.backends.cuda.gpu import GpuBackend

    return GpuBackend(extension, options)
