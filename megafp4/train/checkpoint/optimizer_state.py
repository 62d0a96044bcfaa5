"""Adam's state in a checkpoint: whole tensors in the shapes of the model's parameters, under Megatron's key names.

Megatron's own forms differ between its plain and distributed optimizers, and the distributed one cannot resume with
PyTorch's Adam. This form is the same for both, for every Adam and in every layout.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory
from megatron.core.dist_checkpointing.optimizer import make_sharded_optimizer_tensor

from megafp4.megatron.compat import OptimizerShare, optimizer_shares

_MOMENTS = ("exp_avg", "exp_avg_sq")
_MAIN_COPY = "fp32_param"


class _StateTensor(NamedTuple):
    """One of the optimizer's tensors for one parameter."""

    key: str  # among the optimizer's checkpoint entries
    kind: str  # one of _MOMENTS, or _MAIN_COPY
    parameter_entry: Any  # in the model's sharded state dict
    share: OptimizerShare

    def checkpoint_entry(self, values: torch.Tensor) -> Any:
        """Return an entry that holds `values`, which have the parameter's shape, and is sharded like it."""
        return make_sharded_optimizer_tensor(self.parameter_entry, values, f"optimizer.state.{self.kind}")


def state_to_save(optimizer: Any, model_state: dict[str, Any]) -> dict[str, Any]:
    """Return this rank's checkpoint entries for the state of Megatron's `optimizer`. Every rank must call it.

    `model_state` is the model's sharded state dict. Each entry is sharded as its parameter is there.
    """
    entries = {}
    for tensor in _walk(optimizer, model_state):
        share, kind = tensor.share, tensor.kind
        whole = _own_values(share, kind) if share.group is None else _gather(share, kind)
        if whole is not None:
            entries[tensor.key] = tensor.checkpoint_entry(whole)
    return entries


def state_to_load(optimizer: Any, model_state: dict[str, Any]) -> dict[str, Any]:
    """Return empty float32 entries in host memory, for a checkpoint to fill with the state of `optimizer`.

    `model_state` is the model's sharded state dict. Each entry has the shape of its parameter on this rank.
    """
    return {
        tensor.key: tensor.checkpoint_entry(torch.empty(tensor.share.parameter.shape, dtype=torch.float32))
        for tensor in _walk(optimizer, model_state)
        if tensor.share.main is not None
    }


@torch.no_grad()
def restore_state(optimizer: Any, model_state: dict[str, Any], loaded: dict[str, torch.Tensor], updates: int) -> None:
    """Copy this rank's share of a loaded state into the optimizer.

    Args:
        optimizer: Megatron's optimizer.
        model_state: The model's sharded state dict.
        loaded: The entries of `state_to_load`, filled from a checkpoint. They are removed as they are used.
        updates: Adam's count of its steps.
    """
    for tensor in _walk(optimizer, model_state):
        share, kind = tensor.share, tensor.kind
        if share.main is None:
            continue
        values = loaded.pop(tensor.key).flatten()[share.elements].view_as(share.main)
        if kind == _MAIN_COPY:
            share.main.copy_(values)
        else:
            share.adam.state[share.main][kind] = values.to(share.main.device, copy=True)
    for part in optimizer.chained_optimizers:
        adam = part.optimizer
        # PyTorch's Adam counts steps for each parameter, and the fused ones for each group.
        if isinstance(adam, torch.optim.AdamW):
            for state in adam.state.values():
                state["step"] = torch.tensor(float(updates))
        else:
            for group in adam.param_groups:
                group["step"] = updates


def _walk(optimizer: Any, model_state: dict[str, Any]) -> Iterator[_StateTensor]:
    """Yield each state tensor of each parameter, in an order that data-parallel ranks agree on."""
    named = {
        id(entry.data): (name, entry)
        for name, entry in model_state.items()
        if isinstance(entry, ShardedTensor | ShardedTensorFactory)
    }
    for share in optimizer_shares(optimizer):
        name, entry = named[id(share.parameter)]
        for kind in _MOMENTS if share.parameter.dtype == torch.float32 else (*_MOMENTS, _MAIN_COPY):
            yield _StateTensor(f"{kind}.{name}", kind, entry, share)


def _own_values(share: OptimizerShare, kind: str) -> torch.Tensor:
    assert share.main is not None
    return share.main.detach() if kind == _MAIN_COPY else share.adam.state[share.main][kind]


def _gather(share: OptimizerShare, kind: str) -> torch.Tensor | None:
    """Return the whole state tensor on the group's first rank, which writes it, and None on the others."""
    whole = torch.zeros_like(share.parameter, dtype=torch.float32)
    if share.main is not None:
        whole.view(-1)[share.elements] = _own_values(share, kind)
    # Summed as integers, so that every bit survives.
    dist.reduce(whole.view(torch.int32), group=share.group, group_dst=0)
    return whole.cpu() if share.group.rank() == 0 else None
