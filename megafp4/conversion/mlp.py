"""Recognising a module whose `forward` is `down(silu(gate(x)) * up(x))` and nothing else, whatever its names."""

from __future__ import annotations

import functools
import inspect
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

_SILU_NAMES = {"torch", "nn", "functional", "F", "silu"}


class MLPParts(NamedTuple):
    """The names of an MLP's children. `silu` is None where it calls the function."""

    gate: str
    up: str
    down: str
    silu: str | None


def is_silu(module: object) -> bool:
    """Return whether `module` is PyTorch's SiLU or transformers'."""
    return type(module).__name__ in ("SiLU", "SiLUActivation")


class _Step:
    """Stands for a tensor while a `forward` is read: the result of `operation` on the `inputs`."""

    def __init__(self, operation: Any, *inputs: Any) -> None:
        self.operation, self.inputs = operation, inputs

    def __mul__(self, other: Any) -> _Step:
        return _Step(torch.mul, self, other)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> _Step:
        return _Step(function, *args)


def mlp_parts(module: torch.nn.Module) -> MLPParts | None:
    """Return the parts of `module` if it is such an MLP."""
    forward, children = type(module).forward, module._modules
    # A function that names nothing else has no other effect, and no branch that could go another way later.
    if not inspect.isfunction(forward) or not set(forward.__code__.co_names) <= {*children, *_SILU_NAMES}:
        return None
    if forward.__closure__:  # a decorator's wrapper, which reaches the rest without naming it
        return None
    called: list[str] = []

    def call(child: str, *inputs: Any) -> _Step:
        called.append(child)
        return _Step(child, *inputs)

    stand_in, x = SimpleNamespace(**{name: functools.partial(call, name) for name in children}), _Step("input")
    try:
        down = forward(stand_in, x)
        (product,) = down.inputs
        activated, up = product.inputs[:: -1 if product.inputs[0].inputs == (x,) else 1]
        (gate,) = activated.inputs
    except Exception:  # whatever a `forward` makes of a stand-in, it is not this one
        return None
    linears = [step.operation for step in (gate, up, down)]
    silu = activated.operation is F.silu or is_silu(children.get(activated.operation))
    if not silu or product.operation is not torch.mul or not gate.inputs == up.inputs == (x,):
        return None
    if len(set(linears)) < 3 or len(called) != 3 + (activated.operation is not F.silu):
        return None
    if not all(isinstance(children.get(name), torch.nn.Linear) for name in linears):
        return None
    return MLPParts(*linears, None if activated.operation is F.silu else activated.operation)  # type: ignore[call-arg]
