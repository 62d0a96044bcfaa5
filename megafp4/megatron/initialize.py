"""Initial weights that are the same in every parallel layout and on every device."""

import hashlib
import math
from typing import Any

import torch
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedTensor, apply_factories

# These add to the residual stream, so they start smaller in a deeper model, as in Megatron's own initialization.
_RESIDUAL_PROJECTIONS = ("linear_proj.weight", "linear_fc2.weight")


@torch.no_grad()
def initialize_weights(model: Any, seed: int) -> None:
    """Draw every matrix of a Megatron model from a normal distribution of width `config.init_method_std`.

    Megatron seeds a generator for each rank, so its weights change with the layout. Here each whole matrix has a
    generator of its own, keyed by its place in a checkpoint, and a rank keeps its shard.
    """
    shards = model.sharded_state_dict()
    apply_factories(shards)
    for shard in nested_values(shards):
        if not isinstance(shard, ShardedTensor) or shard.data.dim() != 2:
            continue
        layer_and_expert = tuple(int(index) for index in shard.global_offset[:-2])
        digest = hashlib.sha256(f"{seed}/{shard.key}/{layer_and_expert}".encode()).digest()
        generator = torch.Generator().manual_seed(int.from_bytes(digest[:8], "little"))
        std = model.config.init_method_std
        if shard.key.endswith(_RESIDUAL_PROJECTIONS):
            std /= math.sqrt(2 * model.config.num_layers)
        whole = torch.empty(shard.global_shape[-2:]).normal_(std=std, generator=generator)
        (row, column), (rows, columns) = shard.global_offset[-2:], shard.data.shape
        shard.data.copy_(whole[row : row + rows, column : column + columns])
