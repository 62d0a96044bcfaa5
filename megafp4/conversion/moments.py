"""Measuring how large each channel of a layer's input is."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from megafp4.conversion.batches import Batch, run_batch
from megafp4.conversion.progress import progress
from megafp4.conversion.survey import Layer
from megafp4.nn.data_parallel import tensors_in


class Moments(NamedTuple):
    """The sum of squares of each input channel, [channels], and the number of tokens in that sum, [1].

    For the second linear of experts, they are [experts, channels] and [experts, 1].
    """

    squares: torch.Tensor
    tokens: torch.Tensor


def add_moments(parts: Iterable[Mapping[str, Moments]]) -> dict[str, Moments]:
    """Return the sum of several measurements, each by layer name."""
    total: dict[str, Moments] = {}
    for name, moments in (item for part in parts for item in part.items()):
        total[name] = Moments(*map(torch.add, total[name], moments)) if name in total else moments
    return total


def _moments_of(rows: torch.Tensor) -> Moments:
    return Moments(rows.float().square().sum(0).double().cpu(), torch.tensor([len(rows)], device="cpu"))


def _hidden_moments(experts: Any, rows: torch.Tensor, chosen: torch.Tensor) -> Moments:
    """Return the moments of the input of each expert's second linear, which no hook can see."""
    each = [
        _moments_of(experts._apply_gate(rows[(chosen == index).any(1)].to(weight.dtype) @ weight.T))
        for index, weight in enumerate(experts.gate_up_proj)
    ]
    return Moments(*map(torch.stack, zip(*each, strict=True)))


def measure_moments(model: torch.nn.Module, layers: Sequence[Layer], batches: Sequence[Batch]) -> dict[str, Moments]:
    """Run `batches`, and return the moments of the input of each of `layers` that they reach, by its name."""
    total: dict[str, Moments] = {}

    def record(layer: Layer, module: torch.nn.Module, args: Any, kwargs: Any) -> None:
        inputs = tensors_in([args, kwargs])
        rows = inputs[0].reshape(-1, inputs[0].shape[-1])
        if layer.weight == "down_proj":
            chosen = next(each for each in inputs if not each.is_floating_point())
            moments = _hidden_moments(module, rows, chosen)
        else:
            moments = _moments_of(rows)
        total[layer.name] = Moments(*map(torch.add, total.get(layer.name, (0, 0)), moments))

    with contextlib.ExitStack() as hooks:
        for layer in layers:
            hook = functools.partial(record, layer)
            hooks.enter_context(layer.module.register_forward_pre_hook(hook, with_kwargs=True))
        for batch in progress(batches, "measuring channels"):
            run_batch(model, batch)
    return total
