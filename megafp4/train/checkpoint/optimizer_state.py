"""Adam's state in a checkpoint: whole tensors in the shapes of the model's parameters, under Megatron's key names.

Megatron's own forms differ between its plain and distributed optimizers, and the distributed one cannot resume with
PyTorch's Adam. This form is the same for both, for every Adam and in every layout.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory
from megatron.core.dist_checkpointing.optimizer import make_sharded_optimizer_tensor

from megafp4.megatron.compat import OptimizerShare, optimizer_shares

_MOMENTS = ("exp_avg", "exp_avg_sq")
_MAIN_COPY = "fp32_param"


def state_to_save(optimizer: Any, model_state: dict[str, Any]) -> dict[str, Any]:
    """This rank's checkpoint entries. Every rank must call it."""
    entries = {}
    for name, kind, entry, share in _walk(optimizer, model_state):
        whole = _own_values(share, kind) if share.group is None else _gather(share, kind)
        if whole is not None:
            entries[f"{kind}.{name}"] = make_sharded_optimizer_tensor(entry, whole, f"optimizer.state.{kind}")
    return entries


def state_to_load(optimizer: Any, model_state: dict[str, Any]) -> dict[str, Any]:
    """Entries for a checkpoint to fill, in host memory."""
    return {
        f"{kind}.{name}": make_sharded_optimizer_tensor(
            entry, torch.empty(share.parameter.shape, dtype=torch.float32), f"optimizer.state.{kind}"
        )
        for name, kind, entry, share in _walk(optimizer, model_state)
        if share.main is not None
    }


@torch.no_grad()
def restore_state(optimizer: Any, model_state: dict[str, Any], loaded: dict[str, torch.Tensor], updates: int) -> None:
    """Keep this rank's share of `loaded`. `updates` is Adam's count of its steps."""
    for name, kind, _, share in _walk(optimizer, model_state):
        if share.main is None:
            continue
        values = loaded.pop(f"{kind}.{name}").flatten()[share.elements].view_as(share.main)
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


def _walk(optimizer: Any, model_state: dict[str, Any]) -> Iterator[tuple[str, str, Any, OptimizerShare]]:
    """Each state tensor of each parameter, in an order that data-parallel ranks agree on."""
    named = {
        id(entry.data): (name, entry)
        for name, entry in model_state.items()
        if isinstance(entry, ShardedTensor | ShardedTensorFactory)
    }
    for share in optimizer_shares(optimizer):
        name, entry = named[id(share.parameter)]
        for kind in _MOMENTS if share.parameter.dtype == torch.float32 else (*_MOMENTS, _MAIN_COPY):
            yield name, kind, entry, share


def _own_values(share: OptimizerShare, kind: str) -> torch.Tensor:
    assert share.main is not None
    return share.main.detach() if kind == _MAIN_COPY else share.adam.state[share.main][kind]


def _gather(share: OptimizerShare, kind: str) -> torch.Tensor | None:
    """The whole tensor on the group's first rank, which is the one that writes it."""
    whole = torch.zeros_like(share.parameter, dtype=torch.float32)
    if share.main is not None:
        whole.view(-1)[share.elements] = _own_values(share, kind)
    # Summed as integers, so that every bit survives.
    dist.reduce(whole.view(torch.int32), group=share.group, group_dst=0)
    return whole.cpu() if share.group.rank() == 0 else None
