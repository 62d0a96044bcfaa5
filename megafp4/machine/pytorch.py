"""The private names of PyTorch that modules need as they are imported. A missing one fails only where it is used."""

import functools
import pkgutil
from collections.abc import Callable
from typing import Any

import torch


def private(path: str) -> Any:
    """Return PyTorch's function or class at `path`, or a function that says that this version lacks it."""

    def missing(*_: Any, **__: Any) -> None:
        raise RuntimeError(f"megafp4 needs {path}, which PyTorch {torch.__version__} lacks: install 2.11 to 2.13")

    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return missing


disable_modes = private("torch.utils._python_dispatch:_disable_current_modes")
open_modes = private("torch.utils._python_dispatch:_get_current_dispatch_mode_stack")


def _disable_when_called(function: Callable[..., Any]) -> Callable[..., Any]:
    return functools.wraps(function)(lambda *args, **kwargs: torch.compiler.disable(function)(*args, **kwargs))


#: `torch.compiler.disable` as a decorator that does not spend seconds on importing the compiler.
uncompiled: Any = getattr(torch, "_disable_dynamo", _disable_when_called)
