"""Noise that follows the steps of `transformers.Trainer`, whose checkpoints hold a model's tensors and nothing else."""

import sys
from collections.abc import Callable
from typing import Any

import torch

# More backward passes than any step has.
_PASSES_A_STEP = 2**20


class _CountFromStep:
    """A callback that starts each layer's count of passes from the step's number, so that a resumed run repeats it."""

    def on_step_begin(self, args: Any, state: Any, control: Any, model: torch.nn.Module, **_: Any) -> None:
        for module in model.modules():
            for core in getattr(module, "own_cores", list)():
                core.passes.restart(state.global_step * _PASSES_A_STEP)

    def __getattr__(self, event: str) -> Callable[..., None]:
        if not event.startswith("on_"):
            raise AttributeError(event)
        return lambda *args, **kwargs: None


def follow_transformers_trainers() -> None:
    """Give that callback to each `Trainer` that is made from now on, if their module has been imported."""
    callbacks = getattr(sys.modules.get("transformers.trainer"), "DEFAULT_CALLBACKS", None)
    if callbacks is not None and _CountFromStep not in callbacks:
        callbacks.append(_CountFromStep)
