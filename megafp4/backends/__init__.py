"""The backends, and the choice among them. No other package touches the native extensions."""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections.abc import Iterator

import torch

from megafp4.backends.base import SUMS, Backend, Operand
from megafp4.clock import context

__all__ = [
    "SUMS",
    "Backend",
    "Operand",
    "backend_name",
    "cpu_instruction_sets",
    "describe",
    "get_backend",
    "use_backend",
]

_MODULES = {"reference": "reference", "cpu": "cpu", "cuda": "cuda", "cuda_emulated": "cuda"}


@functools.cache
def _load(name: str) -> Backend:
    family, _, variant = name.partition(":")
    if family not in _MODULES:
        raise ValueError(f"unknown backend {name!r}; the backends are {', '.join(_MODULES)}")
    return importlib.import_module(f"{__name__}.{_MODULES[family]}").create(family, variant or None)


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run the block on the backend `name`, not the device's own. A suffix picks a code path, as in "cpu:portable"."""
    if not isinstance(name, str):
        raise TypeError(f"name must be a string, got {type(name).__name__}")
    _load(name)
    handle = context.enter("backend", name)
    try:
        yield
    finally:
        context.leave(handle)


def backend_name(device: torch.device | str) -> str:
    """Return the name of the backend that tensors on `device` run on now."""
    chosen = context.shared.backend if torch.compiler.is_dynamo_compiling() else context.value_of("backend")
    return chosen or (device if isinstance(device, torch.device) else torch.device(device)).type


def get_backend(device: torch.device, name: str = "") -> Backend:
    """Return the backend called `name`, or without one the current backend, if it can run tensors on `device`."""
    return _checked_backend(device, name or backend_name(device))


@functools.cache
def _checked_backend(device: torch.device, name: str) -> Backend:
    if name == device.type and name not in _MODULES:
        raise ValueError(f"no native backend runs on {name!r} tensors; use_backend('reference') runs on any device")
    backend = _load(name)
    if backend.device_type not in (None, device.type):
        raise ValueError(f"the {name!r} backend takes {backend.device_type} tensors, got one on {device}")
    return backend


def describe(device: torch.device | str) -> str:
    """Return the backend for `device` and the code path that it takes, for a log."""
    device = torch.device(device)
    return get_backend(device).describe(device)


def cpu_instruction_sets() -> list[str]:
    """Return the suffixes that "cpu:" takes on this processor, fastest first."""
    return importlib.import_module(f"{__name__}._cpu").instruction_sets()
