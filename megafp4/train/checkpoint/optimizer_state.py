"""Adam's state in a checkpoint: tensors in the shapes of the model's parameters, under Megatron's key names.

Megatron's own forms differ between its plain and distributed optimizers, and the distributed one cannot resume with
PyTorch's Adam. This form is the same for both, and in every layout. Each rank writes and reads only the
elements that it updates.
"""

from collections.abc import Iterator
from typing import Any

import torch
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory, is_main_replica

from megafp4.megatron.compat import OptimizerShare, optimizer_shares
from megafp4.parallel.shards import overlap
from megafp4.train.checkpoint.files import CheckpointFiles
from megafp4.train.checkpoint.pieces import Piece, as_boxes, corner_of, read_piece, shards_of

_MOMENTS = ("exp_avg", "exp_avg_sq")
_MAIN_COPY = "fp32_param"


def pieces_to_save(optimizer: Any, model_state: dict[str, Any]) -> list[Piece]:
    """Return the parts of the state of Megatron's `optimizer` that this rank writes. They are views, not copies.

    `model_state` is the model's sharded state dict, which tells where each parameter lies in the checkpoint.
    """
    pieces: list[Piece] = []
    for share, shard in _own_shards(optimizer, model_state):
        # The last number of a replica is its data-parallel rank. Under the distributed optimizer those hold no copies.
        if is_main_replica(shard.replica_id if share.group is None else shard.replica_id[:-1]):
            pieces += _pieces(share, shard)
    return pieces


@torch.no_grad()
def load_state(optimizer: Any, model_state: dict[str, Any], files: CheckpointFiles, updates: int) -> None:
    """Read this rank's share of the state of Megatron's `optimizer` from a checkpoint of any layout.

    Args:
        optimizer: Megatron's optimizer.
        model_state: The model's sharded state dict.
        files: The checkpoint.
        updates: Adam's count of its steps.
    """
    for share in optimizer_shares(optimizer):
        if share.main is not None:
            share.adam.state[share.main] = {kind: torch.zeros_like(share.main) for kind in _MOMENTS}
            share.adam.state[share.main]["step"] = share.main.new_full((), updates)
    for share, shard in _own_shards(optimizer, model_state):
        for piece in _pieces(share, shard):
            read_piece(files, piece, shard)


def _own_shards(optimizer: Any, model_state: dict[str, Any]) -> Iterator[tuple[OptimizerShare, ShardedTensor]]:
    """Yield each parameter that this rank updates a share of, with each of its shards: gate and up are two."""
    entries = {
        id(entry.data): entry
        for entry in model_state.values()
        if isinstance(entry, ShardedTensor | ShardedTensorFactory)
    }
    for share in optimizer_shares(optimizer):
        if share.main is not None:
            yield from ((share, shard) for shard in shards_of(entries[id(share.parameter)]))


def _pieces(share: OptimizerShare, shard: ShardedTensor) -> Iterator[Piece]:
    """Yield views of those elements of each state tensor of `share` that lie within `shard` of its parameter."""
    parameter, main = share.parameter, share.main
    assert main is not None
    state = {kind: share.adam.state[main][kind] for kind in _MOMENTS}
    if parameter.dtype != torch.float32:
        state[_MAIN_COPY] = main
    shard_corner = corner_of(shard.data.storage_offset() - parameter.storage_offset(), parameter.shape)
    stacked = shard.prepend_axis_num
    for kind, tensor in state.items():
        for box_corner, box in as_boxes(tensor.detach().view(-1), share.elements.start or 0, parameter.shape):
            if common := overlap(box_corner, box.shape, shard_corner, shard.data.shape):
                in_box, in_shard = common
                starts = [0] * stacked + [extent.start for extent in in_shard]
                corner = tuple(int(offset) + start for offset, start in zip(shard.global_offset, starts, strict=True))
                key = f"optimizer.state.{kind}.{shard.key}"
                yield Piece(key, tuple(shard.global_shape), corner, box[in_box][(None,) * stacked])
