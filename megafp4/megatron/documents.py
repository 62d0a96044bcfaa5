"""Where documents begin and end, from each of the forms in which a training loop can say so."""

import itertools
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core.packed_seq_params import PackedSeqParams

from megafp4.megatron.context_parallel import gather_sequence, own_places
from megafp4.parallel import Group, size_of

#: For each sequence of a microbatch, the lengths of its documents in order.
DocumentLengths = tuple[tuple[int, ...], ...]

_MASK_ROWS_AT_ONCE = 256


@dataclass
class DocumentParams(PackedSeqParams):
    """Megatron's `packed_seq_params` for inputs that keep their [batch, sequence] shape. See `document_params`."""

    lengths: DocumentLengths = ()
    #: The same as the `position_ids` on the host. Their shape is fixed, so a compiled pass takes them instead.
    positions: torch.Tensor | None = None


def document_params(position_ids: torch.Tensor) -> DocumentParams:
    """Return the `packed_seq_params` with which a `GPTModel` attends within documents only.

    Pass it on every pipeline stage, with `attention_mask=None` and the usual [batch, sequence / cp] inputs.

    Args:
        position_ids: [batch, sequence], before it is cut for context parallelism. It restarts at 0 at each document.
            A sequence may begin in mid-document. It is read on the host, so a CPU tensor saves a wait for the GPU.
    """
    if not isinstance(position_ids, torch.Tensor) or position_ids.dim() != 2 or position_ids.is_floating_point():
        raise ValueError("position_ids must be a tensor of integers with the shape [batch, sequence]")
    positions = position_ids.to("cpu", copy=True, memory_format=torch.contiguous_format)
    lengths = lengths_from_positions(positions)
    if lengths is None:
        raise ValueError(
            "each of position_ids must be 0 or one more than the one before: pass whole sequences, before they are cut "
            "for context parallelism"
        )
    # Megatron sizes its rotary table by these. The table runs on across documents, since only distances matter to it.
    length = position_ids.shape[1]
    sizes = {"max_seqlen_q": length, "max_seqlen_kv": length}
    return DocumentParams(qkv_format="sbhd", lengths=lengths, positions=positions, **sizes)


def lengths_from_positions(positions: torch.Tensor) -> DocumentLengths | None:
    """Return the documents of [batch, sequence] `positions` on the host, or None if those do not count up from 0."""
    restarts = positions[:, 1:] == 0
    if not (restarts | (positions.diff() == 1)).all():
        return None
    bounds = ([0, *(row.nonzero().flatten() + 1).tolist(), positions.shape[1]] for row in restarts)
    return tuple(tuple(end - start for start, end in itertools.pairwise(row)) for row in bounds)


def packed_lengths(params: Any, tokens: int) -> tuple[int, ...]:
    """Return the lengths of the documents that Megatron's THD `params` pack into `tokens` tokens over all ranks.

    Padding counts as the end of its document, where causal attention hides it from the real tokens.
    """
    if params.qkv_format != "thd":
        raise ValueError(
            f"packed_seq_params has qkv_format={params.qkv_format!r}: use 'thd', or megafp4.megatron.document_params"
        )
    if params.local_cp_size is not None:
        raise ValueError("packed_seq_params.local_cp_size, for hybrid context parallelism, is not supported")
    queries = params.cu_seqlens_q if params.cu_seqlens_q_padded is None else params.cu_seqlens_q_padded
    keys = params.cu_seqlens_kv if params.cu_seqlens_kv_padded is None else params.cu_seqlens_kv_padded
    bounds = queries.tolist()
    if keys is not queries and keys.tolist() != bounds:
        raise ValueError("packed_seq_params must give queries and keys the same cu_seqlens")
    if bounds[0] != 0 or bounds[-1] > tokens or bounds != sorted(bounds):
        raise ValueError(f"packed_seq_params.cu_seqlens_q must rise from 0 to at most the {tokens} tokens: {bounds}")
    return tuple(end - start for start, end in itertools.pairwise([*bounds, tokens]) if end > start)


# By the mask's memory: which view of it was read, what was found, and the layers that have used that.
_read_masks: weakref.WeakKeyDictionary[torch.UntypedStorage, Any] = weakref.WeakKeyDictionary()


def lengths_in_mask(mask: torch.Tensor, group: Group, layer: object) -> DocumentLengths | None:
    """Return the documents that a dense mask keeps apart, or None if it forbids anything else in the past.

    Megatron's data loader makes such a mask by default, and passing it on would turn flash attention off.

    Args:
        mask: True where attention is forbidden, [batch or 1, 1, this rank's queries, keys].
        group: The context-parallel ranks, which must all call this.
        layer: Who asks. Layers share one reading, and one that asks again gets a new one, as the mask may be refilled.
    """
    view = mask.storage_offset(), mask.shape, mask.stride(), 0 if mask.is_inference() else mask._version
    read_view, lengths, users = _read_masks.get(mask.untyped_storage(), (None, None, set()))
    if read_view != view or id(layer) in users:
        lengths, users = _read_mask(mask, group), set()
        _read_masks[mask.untyped_storage()] = view, lengths, users
    users.add(id(layer))
    return lengths


def _read_mask(mask: torch.Tensor, group: Group) -> DocumentLengths | None:
    if mask.dim() != 4 or mask.shape[1] != 1 or mask.shape[2] * size_of(group) != mask.shape[3]:
        return None
    keys = torch.arange(mask.shape[3], device=mask.device)
    queries = own_places(mask.shape[3], group, mask.device)
    positions = []
    # A few rows at a time, so that no temporary is as large as the mask.
    for rows, places in zip(mask[:, 0].split(_MASK_ROWS_AT_ONCE, 1), queries.split(_MASK_ROWS_AT_ONCE), strict=True):
        allowed = ~rows & (keys <= places[:, None])
        position = places - allowed.byte().argmax(-1)
        positions.append(torch.where(allowed.sum(-1) == position + 1, position, -1))
    whole = gather_sequence(torch.cat(positions, 1).T, group).T.cpu()
    return None if (whole < 0).any() else lengths_from_positions(whole)
