"""Recognising a module whose `forward` is `down(silu(gate(x)) * up(x))` and nothing else, whatever its names."""

from __future__ import annotations

import functools
from types import SimpleNamespace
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
        self.modes = torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"), torch.is_autocast_enabled("cuda")
        #: Every step so far, used or not.
        self.all: list[_Step] = inputs[0].all if inputs else []
        self.all.append(self)

    def __mul__(self, other: Any) -> _Step:
        return _Step(torch.mul, self, other)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> _Step:
        return _Step(function, *args)


def mlp_parts(module: torch.nn.Module) -> MLPParts | None:
    """Return the parts of `module` if it is such an MLP."""
    children = dict(module.named_children())
    if sum(isinstance(child, torch.nn.Linear) for child in children.values()) < 3:
        return None
    if hasattr(type(module).forward, "__wrapped__"):  # a decorator may do anything
        return None
    with torch.no_grad():
        without_gradients = _run_on_stand_ins(type(module).forward, children)
    with torch.enable_grad():
        return without_gradients if without_gradients == _run_on_stand_ins(type(module).forward, children) else None


def _run_on_stand_ins(forward: Any, children: dict[str, torch.nn.Module]) -> MLPParts | None:
    # The stand-in has only the children, so a `forward` that could branch on a setting or on `training` raises.
    stand_in, x = SimpleNamespace(**{name: functools.partial(_Step, name) for name in children}), _Step("input")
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
    if len(x.all) != len((x, gate, activated, up, product, down)) or any(step.modes != x.modes for step in x.all):
        return None
    if len(set(linears)) < 3 or not all(isinstance(children.get(name), torch.nn.Linear) for name in linears):
        return None
    return MLPParts(*linears, None if activated.operation is F.silu else activated.operation)  # type: ignore[call-arg]
