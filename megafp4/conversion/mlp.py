"""Recognising a module whose `forward` is `down(silu(gate(x)) * up(x))` and nothing else, whatever its names."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from types import FunctionType, SimpleNamespace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F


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
    """Stands for a tensor while a `forward` runs: the result of `operation` on the `inputs`."""

    def __init__(self, operation: Any, *inputs: Any) -> None:
        self.operation, self.inputs = operation, inputs
        #: Every step so far, used or not.
        self.all: list[_Step] = inputs[0].all if inputs else []
        self.all.append(self)

    def __mul__(self, other: Any) -> _Step:
        return _Step(torch.mul, self, other)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> _Step:
        return _Step(function, *args)


def _run_in_isolation(forward: Any, children: Iterable[str], x: _Step) -> _Step:
    """Run `forward` where it can reach only its module's `children` and SiLU.

    Any other attribute, global, builtin or closure raises, so a `forward` that returns has no other effect, and no
    branch that could go another way later.
    """
    functional = SimpleNamespace(silu=F.silu)
    nn = SimpleNamespace(functional=functional)
    stand_ins = {id(F.silu): F.silu, id(F): functional, id(torch.nn): nn, id(torch): SimpleNamespace(nn=nn)}
    names = {name: stand_ins[id(value)] for name, value in forward.__globals__.items() if id(value) in stand_ins}
    isolated = FunctionType(forward.__code__, names | {"__builtins__": {}}, argdefs=forward.__defaults__)
    isolated.__kwdefaults__ = forward.__kwdefaults__
    calls = {name: staticmethod(functools.partial(_Step, name)) for name in children}
    module = type("StandIn", (), {"__slots__": ()} | calls)
    return isolated(module(), x)


def mlp_parts(module: torch.nn.Module) -> MLPParts | None:
    """Return the parts of `module` if it is such an MLP."""
    children = dict(module.named_children())
    if sum(isinstance(child, torch.nn.Linear) for child in children.values()) < 3:
        return None
    x = _Step("input")
    try:
        down = _run_in_isolation(type(module).forward, children, x)
        (product,) = down.inputs
        activated, up = product.inputs[:: -1 if product.inputs[0].inputs == (x,) else 1]
        (gate,) = activated.inputs
    except Exception:  # whatever a `forward` makes of a stand-in, it is not this one
        return None
    linears = [step.operation for step in (gate, up, down)]
    silu = activated.operation is F.silu or is_silu(children.get(activated.operation))
    if not silu or product.operation is not torch.mul or not gate.inputs == up.inputs == (x,):
        return None
    if len(x.all) != len((x, gate, activated, up, product, down)):
        return None
    if len(set(linears)) < 3 or not all(isinstance(children.get(name), torch.nn.Linear) for name in linears):
        return None
    return MLPParts(*linears, None if activated.operation is F.silu else activated.operation)  # type: ignore[call-arg]
