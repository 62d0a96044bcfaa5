"""Initial weights that are the same in every parallel layout and on every device."""

import hashlib
import math
from collections.abc import Callable
from typing import Any

import torch
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedTensor, apply_factories

# These add to the residual stream, so they start smaller in a deeper model, as in Megatron's own initialization.
_RESIDUAL_PROJECTIONS = ("linear_proj.weight", "linear_fc2.weight")


#: From a checkpoint key, a layer or a layer and an expert, and a shape, to that whole tensor; None leaves it.
WholeTensors = Callable[[str, tuple[int, ...], tuple[int, ...]], torch.Tensor | None]


@torch.no_grad()
def fill_weights(model: Any, whole_tensors: WholeTensors) -> None:
    """Give each parameter of a Megatron model this rank's shard of its whole tensor."""
    shards = model.sharded_state_dict()
    apply_factories(shards)
    for shard in nested_values(shards):
        if not isinstance(shard, ShardedTensor):
            continue
        stacked = len(shard.global_shape) - shard.data.dim()
        index = tuple(int(offset) for offset in shard.global_offset[:stacked])
        whole = whole_tensors(shard.key, index, tuple(shard.global_shape[stacked:]))
        if whole is not None:
            extents = zip(shard.global_offset[stacked:], shard.data.shape, strict=True)
            shard.data.copy_(whole[tuple(slice(start, start + size) for start, size in extents)])


def initialize_weights(model: Any, seed: int) -> None:
    """Draw every matrix of a Megatron model from a normal distribution of width `config.init_method_std`.

    Megatron seeds a generator for each rank, so its weights change with the layout. Here each whole matrix has a
    generator of its own, keyed by its place in a checkpoint, and a rank keeps its shard.
    """

    def draw(key: str, index: tuple[int, ...], shape: tuple[int, ...]) -> torch.Tensor | None:
        if len(shape) != 2:
            return None
        digest = hashlib.sha256(f"{seed}/{key}/{index}".encode()).digest()
        generator = torch.Generator().manual_seed(int.from_bytes(digest[:8], "little"))
        std = model.config.init_method_std
        if key.endswith(_RESIDUAL_PROJECTIONS):
            std /= math.sqrt(2 * model.config.num_layers)
        return torch.empty(shape).normal_(std=std, generator=generator)

    fill_weights(model, draw)
