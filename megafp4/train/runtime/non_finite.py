"""Finding the layer that first saw a NaN or an infinity. It costs nothing until a step has been skipped."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from megatron.core import parallel_state
from megatron.core.transformer import TransformerLayer

from megafp4.parallel import gather_objects

_FORWARD, _BACKWARD, _WEIGHT_GRADIENT = range(3)


class _Sighting(NamedTuple):
    """One non-finite tensor. The one that was computed first sorts first."""

    phase: int  # _FORWARD, _BACKWARD or _WEIGHT_GRADIENT
    stage_order: int  # the pipeline stage, counting virtual ones, negated in the phases that run backward
    module_order: int  # the place within the stage, negated likewise
    description: str


def find_first_non_finite(chunks: torch.nn.ModuleList, repeat_step: Callable[[], object]) -> str:
    """Repeat a skipped step while watching every module, and return where a NaN or an infinity first appears.

    The rounding noise depends on the step alone, so repeating the step repeats its fault. Every rank must call it.

    Args:
        chunks: This rank's parts of the model.
        repeat_step: Runs that step's forward and backward pass again.

    Returns:
        A phrase such as "the output of decoder.layers.0.mlp.linear_fc1", the same on every rank.
    """
    pipeline = parallel_state.get_pipeline_model_parallel_group()
    stages = {number * pipeline.size() + pipeline.rank(): _named_modules(chunk) for number, chunk in enumerate(chunks)}
    sightings: list[_Sighting] = []
    with contextlib.ExitStack() as stack:
        for stage, modules in stages.items():
            stack.enter_context(_watching(modules, stage, sightings))
        repeat_step()
    sightings += [
        _Sighting(_WEIGHT_GRADIENT, -stage, -order, f"the weight gradient of {name}")
        for stage, modules in stages.items()
        for order, (name, module) in enumerate(modules.items())
        for weight in module.parameters(recurse=False)
        if not _is_finite(getattr(weight, "main_grad", None))
    ]
    firsts = [first for first in gather_objects(min(sightings, default=None)) if first is not None]
    return min(firsts).description if firsts else "the gradient's norm, which overflows"


def _named_modules(gpt: Any) -> dict[str, torch.nn.Module]:
    """Return `gpt`'s modules, by names that count layers from the start of the model and not of this stage."""
    layers = {path: module for path, module in gpt.named_modules() if isinstance(module, TransformerLayer)}
    modules = {}
    for path, module in gpt.named_modules():
        head = ".".join(path.split(".")[:3])
        name = f"decoder.layers.{layers[head].layer_number - 1}{path.removeprefix(head)}" if head in layers else path
        modules[name or "the loss"] = module
    return modules


def _is_finite(value: object) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_is_finite, value))
    return not isinstance(value, torch.Tensor) or bool(value.isfinite().all())


@contextlib.contextmanager
def _watching(modules: dict[str, torch.nn.Module], stage: int, sightings: list[_Sighting]) -> Iterator[None]:
    finished: dict[str, int] = {}

    def check_gradient(name: str, gradient: torch.Tensor) -> None:
        if not _is_finite(gradient):
            sightings.append(_Sighting(_BACKWARD, -stage, -finished[name], f"the gradient that reaches {name}"))

    def check_output(name: str, is_leaf: bool, _module: Any, _inputs: Any, output: Any) -> None:
        order = finished.setdefault(name, len(finished))
        if not _is_finite(output):
            sightings.append(_Sighting(_FORWARD, stage, order, f"the output of {name}"))
        first = output[0] if isinstance(output, tuple) else output
        if is_leaf and isinstance(first, torch.Tensor) and first.requires_grad:
            first.register_hook(functools.partial(check_gradient, name))

    with contextlib.ExitStack() as stack:
        for name, module in modules.items():
            is_leaf = next(module.parameters(recurse=False), None) is not None
            stack.enter_context(module.register_forward_hook(functools.partial(check_output, name, is_leaf)))
        yield
