"""From `m_splits` to `RowGroups`."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence, Set

import torch

from megafp4.backends import Backend, get_backend, kernels
from megafp4.clock import is_capturing
from megafp4.format import BLOCK, RowGroups
from megafp4.format.checks import as_integer, check_memory
from megafp4.format.layout import LibraryEnds
from megafp4.ops import library

Splits = Sequence[int] | torch.Tensor


def gemm_alignment(device: torch.device) -> int:
    """Return the multiple of rows that the current backend's grouped GEMM needs each group padded to."""
    return BLOCK if device.type == "meta" else get_backend(device).group_alignment(device)


def read_splits(m_splits: Splits, count: int | None = None) -> list[int] | torch.Tensor:
    """Return the `count` sizes, checked; or the int64 tensor, where reading it would make the host wait for a GPU."""
    if isinstance(m_splits, torch.Tensor):
        check_memory("m_splits", m_splits)
        if m_splits.is_floating_point() or m_splits.is_complex() or m_splits.dtype == torch.bool:
            raise TypeError(f"m_splits must hold integers, got {m_splits.dtype}")
        if m_splits.dim() != 1:
            raise ValueError(f"m_splits must have one dimension, got shape {list(m_splits.shape)}")
    elif not isinstance(m_splits, Iterable) or isinstance(m_splits, str | bytes | Set | Mapping):
        raise TypeError(f"m_splits must be a list or a tensor of integers, got {type(m_splits).__name__}")
    splits: list[int] | torch.Tensor
    if isinstance(m_splits, torch.Tensor) and (m_splits.device.type != "cpu" or is_capturing(m_splits.device)):
        splits = m_splits.long()
    else:
        sizes = m_splits.tolist() if isinstance(m_splits, torch.Tensor) else m_splits
        splits = [n if type(n) is int and n >= 0 else as_integer("each of m_splits", n, minimum=0) for n in sizes]
    if len(splits) == 0 or count not in (None, len(splits)):
        raise ValueError(f"m_splits must have {count or 'one or more'} entries, got {len(splits)}")
    return splits


def check_split_sum(splits: list[int], rows: int) -> None:
    """Raise a ValueError unless `splits` add up to `rows`."""
    if sum(splits) != rows:
        raise ValueError(f"m_splits must add up to the {rows} rows of the input, got a sum of {sum(splits)}")


def padded_capacity(rows: int, count: int, align: int) -> int:
    """Return room for `rows` rows in any `count` groups, since no group needs a whole run of padding."""
    return (rows // align + count) * align


def row_groups(
    splits: list[int] | torch.Tensor,
    rows: int,
    align: int,
    device: torch.device,
    backend: Backend | None = None,
    are_valid: bool = False,
) -> RowGroups:
    """Return the groups of `rows` rows, from what `read_splits` gave. A layer passes its `backend`, to skip the op.

    `are_valid` promises that splits on a device add up to `rows`.
    """
    if isinstance(splits, torch.Tensor):
        if splits.is_meta and device.type != "meta":
            raise ValueError(f"m_splits must be on the CPU or on {device}, got one on the meta device")
        capacity = padded_capacity(rows, len(splits), align)
        if backend is None:
            return RowGroups(library.group_offsets(splits.to(device), rows, capacity, align), rows, capacity)
        offsets, ends = kernels.group_offsets(backend, splits.to(device), rows, capacity, align)
        return RowGroups(offsets, rows, capacity, None if ends is None else LibraryEnds(ends, are_valid))
    check_split_sum(splits, rows)
    if is_capturing(device):
        raise RuntimeError("a CUDA graph cannot capture m_splits from the host: pass them as a tensor on the GPU")
    if device.type != "cuda" and not (backend is not None and backend.has_graphs):
        return RowGroups.of_sizes(splits, align, device)
    groups = RowGroups.of_sizes(splits, align, torch.device("cpu"))
    assert groups.offsets is not None
    known = None
    if backend is not None:
        known = LibraryEnds(_sent_to(device, groups.offsets[:, 1:].int()), are_valid=True, are_filled=all(splits))
    return RowGroups(_sent_to(device, groups.offsets), rows, groups.padded_rows, known)


def _sent_to(device: torch.device, tensor: torch.Tensor) -> torch.Tensor:
    """A copy from pageable memory would wait for all the work on the stream."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


# Never evicted, since a captured CUDA graph keeps the offsets' address.
@functools.cache
def equal_groups(count: int, rows_each: int, align: int, device: torch.device) -> RowGroups:
    """Return the groups of a stack of `count` weights."""
    with torch.inference_mode(False):
        return RowGroups.of_sizes([rows_each] * count, align, device)
