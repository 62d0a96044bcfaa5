"""Lets each rank write and read any part of a stored tensor, where Megatron's own entries must be equal shards."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory
from megatron.core.dist_checkpointing.strategies.torch import MCoreSavePlanner
from torch.distributed.checkpoint import FileSystemWriter
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType

from megafp4.megatron.checkpoint_keys import stored_name
from megafp4.megatron.compat import InProcessSaveStrategy
from megafp4.train.checkpoint.files import CheckpointFiles
from megafp4.train.runtime.chores import unhurried


class Piece(NamedTuple):
    """The `values` that start at `corner` of the tensor which is stored under `key`, and has `whole_shape`."""

    key: str
    whole_shape: tuple[int, ...]
    corner: tuple[int, ...]
    values: torch.Tensor


def shards_of(entry: Any) -> list[ShardedTensor]:
    """Return the shards of an entry of a sharded state dict, as views of its tensor: gate and up are two."""
    if not isinstance(entry, ShardedTensorFactory):
        return [entry] if isinstance(entry, ShardedTensor) else []
    shards = list(nested_values(entry.build()))
    assert all(shard.data.untyped_storage() is entry.data.untyped_storage() for shard in shards), "they are copies"
    return shards


def read_piece(files: CheckpointFiles, piece: Piece, shard: ShardedTensor) -> None:
    """Fill the values of `piece`, which lies within `shard` of a weight or of its state, from a checkpoint."""
    key = stored_name(piece.key, files.shapes)
    # A vocabulary's padding depends on the layout, and is zero.
    if key not in files.shapes or not (files.shapes[key] == tuple(piece.whole_shape) or shard.allow_shape_mismatch):
        raise ValueError(f"{files.folder} cannot be loaded: it has no {key} of shape {tuple(piece.whole_shape)}")
    files.read_into(piece.values, key, [int(start) for start in piece.corner])


def corner_of(element: int, shape: Sequence[int]) -> tuple[int, ...]:
    """Return the index, in a tensor of `shape`, of its flattened form's `element`."""
    return tuple(element // math.prod(shape[axis + 1 :]) % size for axis, size in enumerate(shape))


def as_boxes(run: torch.Tensor, start: int, shape: Sequence[int]) -> Iterator[tuple[tuple[int, ...], torch.Tensor]]:
    """Cut a run of consecutive elements of a tensor into boxes: the end of a row, whole rows, the start of a row.

    Args:
        run: The elements, as a 1-D tensor.
        start: Where they start in the flattened tensor.
        shape: That tensor's shape.

    Yields:
        Each box's corner, and its view of `run`.
    """
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    while len(run):
        corner = corner_of(start, shape)
        axis = next(axis for axis, stride in enumerate(strides) if start % stride == 0 and stride <= len(run))
        count = min(len(run) // strides[axis], shape[axis] - corner[axis])
        size = count * strides[axis]
        yield corner, run[:size].view(*[1] * axis, count, *shape[axis + 1 :])
        run, start = run[size:], start + size


class SaveWithPieces(InProcessSaveStrategy):
    """Writes Megatron's `torch_dist` format, with this rank's `pieces` beside the entries of the state dict."""

    def __init__(self, pieces: list[Piece]) -> None:
        super().__init__()
        self._pieces = pieces

    def planner(self) -> Any:
        """Return a planner that adds the pieces."""
        return _Planner(self._pieces)

    def writer(self, folder: Path) -> Any:
        """Return a writer that the other ranks wait for, however slow this rank's disk is."""
        return _Writer(folder, sync_files=True)


class _Planner(MCoreSavePlanner):
    def __init__(self, pieces: list[Piece]) -> None:
        super().__init__(flatten_state_dict=False)
        self._pieces = {MetadataIndex(piece.key, piece.corner): piece for piece in pieces}

    def create_local_plan(self) -> SavePlan:
        plan = super().create_local_plan()
        items = [_write_item(index, piece) for index, piece in self._pieces.items()]
        self.plan = dataclasses.replace(plan, items=plan.items + items)
        return self.plan

    def lookup_object(self, index: MetadataIndex) -> Any:
        return self._pieces[index].values if index in self._pieces else super().lookup_object(index)


def _write_item(index: MetadataIndex, piece: Piece) -> WriteItem:
    chunk = ChunkStorageMetadata(torch.Size(piece.corner), piece.values.shape)
    data = TensorWriteData(chunk, TensorProperties(piece.values.dtype), torch.Size(piece.whole_shape))
    return WriteItem(index, WriteItemType.SHARD, tensor_data=data)


class _Writer(FileSystemWriter):
    def write_data(self, plan: SavePlan, planner: Any) -> Any:
        with unhurried():
            return super().write_data(plan, planner)
