"""Balancing a model's channels, with only those folds that are shown to keep its function."""

from __future__ import annotations

import contextlib
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn import Module

from megafp4.conversion.batches import Batch, run_batch, short_sample
from megafp4.conversion.fold_search import Trace, find_folds, trace_model
from megafp4.conversion.folds import Fold
from megafp4.conversion.moments import Moments, add_moments, measure_moments
from megafp4.conversion.survey import Layer, find_layers
from megafp4.conversion.wrappers import is_adapter
from megafp4.nn.data_parallel import tensors_in

NOT_REACHED = "no batch reached it"
#: Takes this rank's object, and returns that of each rank.
Gather = Callable[[Any], list[Any]]


class Balanced(NamedTuple):
    """What `balance_layers` did. `CalibrationReport` describes the fields."""

    balanced: dict[str, str]
    left: dict[str, str]
    idle_experts: dict[str, list[int]]
    output_change: float


class _FoldCheck:
    """Compares the model's output on one batch with what it was at first.

    A fold is tried with random powers of two. Those round nothing, so a right fold gives the same bits, in bfloat16 and
    through a router too, while a wrong one is far off. They are as large as real factors may be, which finds clipping.
    """

    def __init__(self, model: Module, batch: Batch) -> None:
        self.model, self.batch = model, batch
        self.expected = self._outputs()
        if not any(each.any() for each in self.expected):
            raise ValueError("the model returns no finite, non-zero floats, so its function cannot be checked")
        # float16 has too little range for large factors, and loses bits of small values even to a power of two.
        is_half = any(each.dtype == torch.float16 for each in (*model.parameters(), *self.expected))
        self.limit = 8 if is_half else 64
        # Some GPU kernels add in another order each time.
        self.tolerance = max(5e-3 if is_half else 1e-5, 4 * self.change())

    def _outputs(self) -> list[torch.Tensor]:
        floats = [each for each in tensors_in(run_batch(self.model, self.batch)) if each.is_floating_point()]
        return [each.nan_to_num(0, 0, 0) for each in floats]

    def change(self) -> float:
        """Return the norm of the change in the output, relative to the norm of the output."""
        pairs = zip(self._outputs(), self.expected, strict=True)
        errors = ((found.float() - expected).norm() for found, expected in pairs)
        return math.hypot(*errors) / math.hypot(*(each.float().norm() for each in self.expected))

    def failing(self, folds: Sequence[Fold]) -> list[Fold]:
        """Return those of `folds` that change the output. If none does, this takes one forward pass."""
        generator, most = torch.Generator().manual_seed(0), int(math.log2(self.limit))
        with contextlib.ExitStack() as applied:
            for fold in folds:
                exponents = torch.randint(-most, most + 1, fold.shape, generator=generator, device="cpu")
                applied.enter_context(fold.applied_exactly(2.0**exponents))
            if not folds or self.change() <= self.tolerance:
                return []
        middle = len(folds) // 2
        return self.failing(folds[:middle]) + self.failing(folds[middle:]) if middle else list(folds)


def _has_untested_adapter(wrapper: Any) -> bool:
    """Return whether `wrapper` holds an adapter that is not running, and that a fold does not scale with its layer."""
    if wrapper is None or not is_adapter(wrapper):
        return False
    held = {name for part in wrapper.adapter_layer_names for name in getattr(wrapper, part)}
    inactive = held - set([] if wrapper.disable_adapters else wrapper.active_adapters)
    return any(name in getattr(wrapper, "lora_variant", [name]) for name in inactive)


def _why_untestable(fold: Fold, layers: Sequence[Layer], trace: Trace, uses: Mapping[int, int]) -> str | None:
    if any(uses[id(part.tensor)] > 1 for part in (*fold.divided, *fold.multiplied)):
        return "one of the weights to change is tied to another layer's"
    changed = [*fold.readers, *(layer for layer in layers if layer.name == fold.source)]
    if any(".modules_to_save." in name for name in (f"{fold.source}.", *(layer.name for layer in changed))):
        return "PEFT keeps another copy of a module to change, which the test does not run"
    if any(_has_untested_adapter(layer.places[0].parent) for layer in changed):
        return "a layer to change has an inactive adapter that is not plain LoRA"
    # A layer that did not run may read the norm on other inputs.
    block = fold.source.rpartition(".")[0]
    nearby = [layer for layer in layers if layer.name.startswith(f"{block}.".lstrip("."))]
    if any(layer.name not in trace.called for layer in (nearby if fold.norm is not None else fold.readers)):
        return "a layer of its block did not run on the batch that tests the function"
    return None


def _tested_folds(model: Module, names: set[str], check: _FoldCheck) -> list[tuple[Fold, str | None]]:
    """Return each fold that one of the layers `names` reads, with the reason why it cannot be used, if there is one."""
    layers = [layer for layer in find_layers(model) if not layer.places[0].in_adapter]
    trace = trace_model(model, layers, check.batch)
    folds = [fold for fold in find_folds(model, layers, trace) if any(each.name in names for each in fold.readers)]
    uses = Counter(id(each) for module in model.modules() for each in module.parameters(recurse=False))
    reasons = {fold: _why_untestable(fold, layers, trace, uses) for fold in folds}
    for fold in check.failing([fold for fold in folds if reasons[fold] is None]):
        reasons[fold] = "scaling its input's source changed the model's output, and was undone"
    return list(reasons.items())


def _gathered_moments(model: Module, layers: Sequence[Layer], batches: Sequence[Batch], gather: Gather) -> Any:
    moments: dict[str, Moments] = add_moments(gather(measure_moments(model, layers, batches)))
    for name, (squares, _) in moments.items():
        if not squares.isfinite().all():
            raise ValueError(f"{name} saw a non-finite input, so the model cannot be balanced on these batches")
    return moments


def balance_layers(model: Module, layers: Sequence[Layer], batches: list[Batch], gather: Gather) -> Balanced:
    """Balance the channels of `layers`, in place. The model must be running in high precision, without gradients."""
    moments = _gathered_moments(model, layers, batches, gather)
    check = _FoldCheck(model, short_sample(batches))
    tested = _tested_folds(model, set(moments), check)

    # Replicas must stay equal, so a fold is used only if every rank has found it and seen it pass.
    def identity(fold: Fold) -> tuple[str, ...]:
        return fold.source, *sorted(layer.name for layer in fold.readers)

    passed = set.intersection(*gather({identity(fold) for fold, reason in tested if reason is None}))
    folds = [fold for fold, _ in tested if identity(fold) in passed]
    # All factors come from the weights as they were, since V and up are in two folds each.
    for fold, factors in [(fold, fold.balancing_factors(moments, check.limit)) for fold in folds]:
        fold.apply(factors)

    balanced = {layer.name: fold.source for fold in folds for layer in fold.readers if layer.name in moments}
    reasons = {layer.name: why or "its test failed on another rank" for fold, why in tested for layer in fold.readers}
    unfed = "its input comes from no norm or linear that could take the factors"
    left = {
        layer.name: reasons.get(layer.name, unfed if layer.name in moments else NOT_REACHED)
        for layer in layers
        if layer.name not in balanced
    }
    idle = {name: (moments[name].tokens.flatten() == 0).nonzero().flatten().tolist() for name in balanced}
    return Balanced(balanced, left, {name: each for name, each in idle.items() if each}, check.change())
