"""Looks after the biases with which sigmoid routers balance their experts. Megatron updates them after each batch."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

_BUFFERS = ("expert_bias", "local_tokens_per_expert")


def _routers(model: torch.nn.Module) -> list[Any]:
    return [module for module in model.modules() if getattr(module, "expert_bias", None) is not None]


@contextlib.contextmanager
def routers_kept_in_float32(model: torch.nn.Module) -> Iterator[None]:
    """Undo, for the routers' biases and token counts, a cast of `model` that the block makes.

    bfloat16 would round a pretrained bias by more than a step changes it, and would not count past 256 exactly.
    """
    buffers = [(router, name, getattr(router, name)) for router in _routers(model) for name in _BUFFERS]
    yield
    for router, name, buffer in buffers:
        setattr(router, name, buffer)


def remember_biases(model: torch.nn.Module) -> Callable[[torch.Tensor], None]:
    """Return a function that puts `model`'s router biases back as they are now, if its flag on the device is true."""
    saved = [(router, router.expert_bias.clone()) for router in _routers(model)]

    def restore(is_skipped: torch.Tensor) -> None:
        for router, bias in saved:
            torch.where(is_skipped, bias, router.expert_bias, out=router.expert_bias)

    return restore
