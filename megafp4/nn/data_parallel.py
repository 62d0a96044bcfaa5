"""Keeping the input amaxes of DDP's replicas equal, so that one rank alone can export the largest of all.

An export cannot ask the other ranks, since they do not call it. So the ranks exchange their amaxes wherever DDP
exchanges gradients: one small all-reduce at the end of that backward pass.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from megafp4.machine.pytorch import uncompiled
from megafp4.nn.input_scale import InputScale

_SCALES = "_megafp4_input_scales"


def tensors_in(value: object) -> list[torch.Tensor]:
    """Return the tensors in `value`, which may be nested in lists, tuples and mappings."""
    if isinstance(value, Mapping | list | tuple):
        parts = value.values() if isinstance(value, Mapping) else value
        return [tensor for part in parts for tensor in tensors_in(part)]
    return [value] if isinstance(value, torch.Tensor) else []


def join_replicas(replica: DistributedDataParallel, model: torch.nn.Module) -> None:
    """Have `replica`, which wraps `model`, tell the layers their rank, and share the amaxes that they track."""
    held = (each for module in model.modules() for each in vars(module).values())
    cores = [each for each in held if isinstance(getattr(each, "input_scale", None), InputScale)]
    for core in cores:
        core.replica = replica.process_group.rank()
    scales = [core.input_scale for core in cores if core.input_scale.tracking]
    if scales and _SCALES not in vars(replica):
        replica.register_forward_hook(_after_forward)
    if scales or _SCALES in vars(replica):
        vars(replica)[_SCALES] = scales


@functools.cache
def notice_wrapping() -> None:
    """Call `join_replicas` whenever DDP wraps a model. That is the only moment at which the two are seen together."""
    register_module_module_registration_hook(_on_new_child)


def _on_new_child(parent: torch.nn.Module, name: str, child: torch.nn.Module | None) -> None:
    if isinstance(parent, DistributedDataParallel) and name == "module" and child is not None:
        join_replicas(parent, child)


@uncompiled
def _after_forward(replica: Any, _: Any, output: Any) -> None:
    # Under `join`, a rank that has run out of data answers only DDP's own collectives.
    if not replica.require_backward_grad_sync or replica._join_config.enable or not vars(replica)[_SCALES]:
        return
    reduce = functools.partial(_reduce, vars(replica)[_SCALES], replica.device, replica.process_group)
    if outputs := [tensor for tensor in tensors_in(output) if tensor.requires_grad]:
        # Not before the pass has ended: a reentrant checkpoint records its amaxes as it recomputes.
        queue = torch.autograd.Variable._execution_engine.queue_callback
        torch.autograd.graph.register_multi_grad_hook(outputs, lambda _: queue(reduce), mode="any")


@torch.no_grad()
def _reduce(scales: list[InputScale], device: torch.device, group: dist.ProcessGroup) -> None:
    amaxes = torch.stack([scale.seen.to(device) for scale in scales])
    dist.all_reduce(amaxes, dist.ReduceOp.MAX, group)
    amaxes[:, 1] = -1  # the ranks now agree
    torch._foreach_copy_([scale.seen for scale in scales], list(amaxes))
