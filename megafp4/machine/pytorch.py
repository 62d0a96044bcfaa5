"""The private names of PyTorch that modules need as they are imported. A missing one fails only where it is used."""

import pkgutil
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
#: As the public `torch.compiler.disable`, which spends seconds on importing the compiler.
uncompiled: Any = getattr(torch, "_disable_dynamo", torch.compiler.disable)
