"""How a function becomes one of the `torch.ops.megafp4` operators."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

LIBRARY = torch.library.Library("megafp4", "DEF")


_PLAIN = (torch.Tensor, torch.nn.Parameter)


def needs_dispatcher(*tensors: torch.Tensor) -> bool:
    """Whether anything but the kernel wants to see this call: a tracer, a mode, the profiler or a special tensor."""
    if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() or torch.autograd._profiler_enabled():
        return True
    for tensor in tensors:
        if type(tensor) not in _PLAIN or tensor.is_meta or tensor.is_neg():
            return True
    return torch._C._are_functorch_transforms_active()


def register(schema: str, run: Callable[..., Any], fake: Callable[..., Any], tags: Sequence[torch.Tag] = ()) -> Any:
    name = LIBRARY.define(schema, tags=tags)
    LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"megafp4::{name}", fake, lib=LIBRARY)
    return getattr(torch.ops.megafp4, name).default


def define(
    schema: str,
    allocate: Callable[..., Any],
    fill: Callable[..., None],
    users_tensors: Callable[..., tuple[torch.Tensor, ...]] | None = None,
) -> Any:
    """Register an op whose outputs come from `allocate`, which doubles as its fake kernel.

    The dispatcher costs more than a small kernel. An op that names `users_tensors` goes around it where it can.
    """

    def run(*args: Any) -> Any:
        outputs = allocate(*args)
        fill(outputs, *args)
        return outputs

    op = register(schema, run, allocate)
    if users_tensors is None:
        return op
    return lambda *args: op(*args) if needs_dispatcher(*users_tensors(*args)) else run(*args)
