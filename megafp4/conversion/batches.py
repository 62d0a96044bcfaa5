"""Running a model on calibration batches, without leaving a trace on it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from megafp4.conversion.padding import without_padding
from megafp4.nn.data_parallel import tensors_in
from megafp4.nn.owners import cores_in

#: A tensor of token ids, or the keyword arguments of the model's `forward`.
Batch = torch.Tensor | Mapping[str, Any]
_SAMPLE_TOKENS = 128


def read_batches(batches: Iterable[Batch]) -> list[Batch]:
    """Return `batches` as a checked list, since calibration goes through them twice. None of them has padding."""
    if isinstance(batches, Mapping | str) or not isinstance(batches, Iterable):
        raise TypeError(f"batches must be a list or another iterable of batches, got {type(batches).__name__}")
    found = [_with_tensors(batch) if isinstance(batch, Mapping) else batch for batch in batches]
    unpadded: list[Batch] = []
    for index, batch in enumerate(found):
        if not isinstance(batch, torch.Tensor | Mapping):
            raise TypeError(
                f"batch {index} must be a tensor of token ids or a dict of keyword arguments, "
                f"got {type(batch).__name__}"
            )
        if isinstance(batch, Mapping):
            parts: list[Any] = without_padding(batch)
        else:  # token ids without a batch dimension are one sequence
            parts = [batch[None] if _is_token_ids(batch, dims=1) else batch]
        if not any(map(_size, parts)):
            raise ValueError(f"batch {index} holds no tokens")
        unpadded += parts
    return unpadded


def _with_tensors(batch: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return what a tokenizer gives for one text or several, with or without `return_tensors`, as 2-D tensors."""
    if "input_ids" not in batch or _is_token_ids(batch["input_ids"], dims=2):
        return batch
    converted = {key: torch.as_tensor(value) if isinstance(value, list) else value for key, value in batch.items()}
    return {key: value[None] if _is_token_ids(value, dims=1) else value for key, value in converted.items()}


def _is_token_ids(value: object, dims: int) -> bool:
    return isinstance(value, torch.Tensor) and value.dim() == dims and not value.is_floating_point()


def _size(batch: Batch) -> int:
    return sum(tensor.numel() for tensor in tensors_in(batch))


def short_sample(batches: list[Batch]) -> Batch:
    """Return a batch that is cheap to run many times: one short sequence, where the batches are plain text."""
    batch = max(batches, key=_size)
    if isinstance(batch, torch.Tensor):
        return batch[:1, :_SAMPLE_TOKENS] if _is_token_ids(batch, dims=2) else batch
    tensors = {key: value for key, value in batch.items() if not isinstance(value, bool | None)}
    if not all(_is_token_ids(value, dims=2) for value in tensors.values()):
        return batch
    if len({value.shape for value in tensors.values()}) > 1:
        return batch
    return {**batch, **{key: value[:1, :_SAMPLE_TOKENS] for key, value in tensors.items()}}


def run_batch(model: torch.nn.Module, batch: Batch) -> Any:
    """Return the model's output for `batch`, which is moved to the model's device."""
    device = next(model.parameters()).device

    def moved(value: Any) -> Any:
        # The hooks of an offloaded model move the inputs themselves.
        return value.to(device) if isinstance(value, torch.Tensor) and device.type != "meta" else value

    if isinstance(batch, torch.Tensor):
        return model(moved(batch))
    return model(**{key: moved(value) for key, value in batch.items()})


@contextlib.contextmanager
def evaluating(model: torch.nn.Module) -> Iterator[None]:
    """Turn off dropout, gradients and compilation, which would miss new hooks. Each module gets its mode back."""
    modes = [(module, module.training) for module in model.modules()]
    compiled = any(module._compiled_call_impl or "_orig_mod" in module._modules for module, _ in modes)
    try:
        model.eval()
        with torch.no_grad(), torch.compiler.set_stance("force_eager") if compiled else contextlib.nullcontext():
            yield
    finally:
        for module, training in modes:
            module.training = training


@contextlib.contextmanager
def in_high_precision(model: torch.nn.Module) -> Iterator[None]:
    """Have a converted model compute as it did before its conversion."""
    recipes = [(core, core.recipe) for core in cores_in(model)]
    try:
        for core, recipe in recipes:
            core.recipe = recipe.high_precision()
        yield
    finally:
        for core, recipe in recipes:
            core.recipe = recipe
