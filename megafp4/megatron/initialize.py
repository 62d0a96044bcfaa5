"""Initial weights that are the same in every parallel layout and on every device."""

import hashlib
import math
from collections.abc import Callable
from typing import Any

import torch
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedTensor, apply_factories

from megafp4.megatron.chunks import Model, chunks_of

# These add to the residual stream, so they start smaller in a deeper model, as in Megatron's own initialization.
_RESIDUAL_PROJECTIONS = ("linear_proj.weight", "linear_fc2.weight")


#: A function that gives unsharded tensors; see `fill_weights`.
WholeTensors = Callable[[str, tuple[int, ...], tuple[int, ...]], torch.Tensor | None]


@torch.no_grad()
def fill_weights(model: Model, whole_tensors: WholeTensors) -> None:
    """Set each parameter of the Megatron `model`, or of its chunks, to this rank's shard of an unsharded tensor.

    `whole_tensors(key, index, shape)` gives that tensor, or None to leave the parameter as it is. `key` is the name in
    a checkpoint, and `index` is (layer,), (layer, expert), or empty outside the transformer layers. Where
    `moe_layer_freq` is not 1, the layer's number is a part of `key` instead.
    """
    chunks: list[Any] = chunks_of(model)
    shards = {number: chunk.sharded_state_dict() for number, chunk in enumerate(chunks)}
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


def initialize_weights(model: Model, seed: int) -> None:
    """Give a Megatron model initial weights that are the same in every parallel layout and on every device.

    Megatron seeds a generator for each rank, so its own weights change with the layout. Here each unsharded matrix has
    its own generator, keyed by its place in a checkpoint, and a rank keeps its shard. The values are normal with
    standard deviation `config.init_method_std`, divided by sqrt(2 * layers) for the projections that add to the
    residual stream. Norms and biases are left as they are.

    Args:
        model: This rank's part of the model, or a list of its chunks. It is changed in place.
        seed: The seed, which must be the same on every rank.
    """
    config: Any = chunks_of(model)[0].config

    def draw(key: str, index: tuple[int, ...], shape: tuple[int, ...]) -> torch.Tensor | None:
        if len(shape) != 2:
            return None
        digest = hashlib.sha256(f"{seed}/{key}/{index}".encode()).digest()
        generator = torch.Generator().manual_seed(int.from_bytes(digest[:8], "little"))
        std = config.init_method_std
        if key.endswith(_RESIDUAL_PROJECTIONS):
            std /= math.sqrt(2 * config.num_layers)
        return torch.empty(shape).normal_(std=std, generator=generator)

    fill_weights(model, draw)
