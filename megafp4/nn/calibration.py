"""Recording the largest input that each layer sees, and freezing its tensor scale there, as a server does."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist

from megafp4.nn.core import LinearCore
from megafp4.parallel import Group


def _cores_with_input_scale(model: torch.nn.Module) -> list[LinearCore]:
    cores = [core for module in model.modules() if isinstance(core := getattr(module, "core", None), LinearCore)]
    return [core for core in cores if core.recipe.input is not None and core.recipe.input.tensor_scale == "tensor"]


@contextlib.contextmanager
def record_input_amaxes(model: torch.nn.Module, group: Group = None) -> Iterator[dict[str, float]]:
    """Gives a dictionary that, once the block ends, holds each layer's largest input magnitude by its name.

    It is the largest over a layer's experts, and over the ranks of `group`, which must all call this; the default is
    all ranks. Frozen layers measure their input again meanwhile.
    """
    cores = _cores_with_input_scale(model)
    amaxes: dict[str, float] = {}
    for core in cores:
        core.input_scale.recording, core.input_scale.largest = True, None
    try:
        yield amaxes
    finally:
        for core in cores:
            core.input_scale.recording = False
    by_rank: list[Any] = [
        [(core.name, core.input_scale.largest.item()) for core in cores if core.input_scale.largest is not None]
    ]
    if dist.is_initialized():
        local, by_rank = by_rank[0], [None] * dist.get_world_size(group)
        dist.all_gather_object(by_rank, local, group=group)
    for name, amax in (entry for entries in by_rank for entry in entries):
        if not math.isfinite(amax):
            raise ValueError(f"{name} saw a non-finite input, so it has no amax to freeze")
        amaxes[name] = max(amaxes.get(name, 0.0), amax)


def freeze_input_scales(model: torch.nn.Module, amaxes: Mapping[str, float] | None) -> None:
    """Quantize each layer's input with its amax from `amaxes`, and clip what is larger. None measures again."""
    cores = _cores_with_input_scale(model)
    if amaxes is not None:
        if not cores:
            raise ValueError("the model has no layer whose input has one tensor scale, so there is nothing to freeze")
        for core in cores:
            if not 0 < amaxes.get(core.name, math.nan) < math.inf:
                raise ValueError(f"amaxes needs a positive value for {core.name}, got {amaxes.get(core.name)}")
    for core in cores:
        core.input_scale.frozen = None if amaxes is None else float(amaxes[core.name])
