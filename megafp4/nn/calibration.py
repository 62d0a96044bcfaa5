"""The largest input that each layer sees: recording it, and freezing the tensor scale there, as a server does."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping

import torch

from megafp4.nn.owners import cores_in
from megafp4.parallel import Group, gather_objects


def gather_input_amaxes(model: torch.nn.Module, group: Group = None) -> dict[str, float]:
    """Return each layer's recorded amax by its name: the largest over the ranks of `group`, which all call this."""
    recorded = ((core.name, core.input_scale.largest) for core in cores_in(model))
    by_rank = gather_objects([(name, largest.item()) for name, largest in recorded if largest is not None], group)
    amaxes: dict[str, float] = {}
    for name, amax in (entry for entries in by_rank for entry in entries):
        if not math.isfinite(amax):
            raise ValueError(f"{name} saw a non-finite input, so it has no amax to freeze")
        amaxes[name] = max(amaxes.get(name, 0.0), amax)
    return amaxes


def restore_input_amaxes(model: torch.nn.Module, amaxes: Mapping[str, float]) -> None:
    """Replace the layers' records. A layer that `amaxes` does not name has none afterwards."""
    for core in cores_in(model):
        core.input_scale.largest = amaxes.get(core.name)


@contextlib.contextmanager
def record_input_amaxes(model: torch.nn.Module, group: Group = None) -> Iterator[dict[str, float]]:
    """Give a dictionary that, once the block ends, holds each layer's largest input magnitude by its name.

    It is the largest over a layer's experts, and over the ranks of `group`, which must all call this; the default is
    all ranks. It replaces what the layers recorded before. Frozen layers measure their input again meanwhile.
    """
    scales = [(core.input_scale, core.input_scale.largest) for core in cores_in(model)]
    amaxes: dict[str, float] = {}
    for scale, _ in scales:
        scale.recording, scale.largest = True, None
    try:
        yield amaxes
        amaxes |= gather_input_amaxes(model, group)
    finally:
        for scale, before in scales:
            scale.recording, scale.largest = False, before
    restore_input_amaxes(model, amaxes)


def freeze_input_scales(model: torch.nn.Module, amaxes: Mapping[str, float] | None) -> None:
    """Quantize each layer's input with its amax from `amaxes`, and clip what is larger. None measures again.

    Each step of an optimizer raises an amax to the largest input that training has met.
    """
    cores = [core for core in cores_in(model) if core.recipe.input and core.recipe.input.one_scale]
    if amaxes is not None:
        if not cores:
            raise ValueError("the model has no layer whose input has one tensor scale, so there is nothing to freeze")
        for core in cores:
            if not 0 < amaxes.get(core.name, math.nan) < math.inf:
                raise ValueError(f"amaxes needs a positive value for {core.name}, got {amaxes.get(core.name)}")
    for core in cores:
        core.input_scale.frozen = None if amaxes is None else float(amaxes[core.name])
