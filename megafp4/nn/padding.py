"""Padding each group's rows to a multiple, and taking the padding off again."""

from __future__ import annotations

import torch

from megafp4.backends import backend_name
from megafp4.format import RowGroups
from megafp4.format.checks import as_integer, check_memory, check_type
from megafp4.format.layout import round_up
from megafp4.ops.groups import Splits, read_splits, row_groups
from megafp4.ops.library import pad_rows

DEFAULT_ALIGNMENT = 32


class _Padding(torch.nn.Module):
    def __init__(self, num_gemms: int, align_size: int | None = None) -> None:
        super().__init__()
        self.num_gemms = as_integer("num_gemms", num_gemms, minimum=1)
        self.align_size = DEFAULT_ALIGNMENT if align_size is None else as_integer("align_size", align_size, 1, 2**16)

    def _move(self, x: torch.Tensor, groups: RowGroups, to_padded: bool) -> torch.Tensor:
        assert groups.offsets is not None
        out = pad_rows(
            x.reshape(len(x), x.shape[1:].numel()), groups.offsets, *groups[1:3], to_padded, backend_name(x.device)
        )
        return out.view(len(out), *x.shape[1:])

    def extra_repr(self) -> str:
        return f"num_gemms={self.num_gemms}, align_size={self.align_size}"


def _row_count(name: str, x: torch.Tensor) -> int:
    check_type(name, x, torch.Tensor)
    check_memory(name, x)
    if x.dim() == 0:
        raise ValueError(f"{name} must have at least one dimension")
    return len(x)


class RowPadding(_Padding):
    """Appends zero rows to each of `num_gemms` groups, up to a multiple of `align_size`, which is 32 by default.

    Splits on a GPU stay there. The output then has room for any splits, and the last group takes the spare rows.
    """

    def forward(self, x: torch.Tensor, m_splits: Splits) -> tuple[torch.Tensor, list[int] | torch.Tensor]:
        """Return `x` [rows, ...] with its groups of `m_splits` rows padded, and the groups' new sizes."""
        rows, splits = _row_count("x", x), read_splits(m_splits, self.num_gemms)
        groups = row_groups(splits, rows, self.align_size, x.device)
        padded = self._move(x, groups, to_padded=True)
        if isinstance(splits, torch.Tensor):
            assert groups.offsets is not None
            return padded, groups.offsets[1].diff()
        sizes = [round_up(size, self.align_size) for size in splits]
        return padded, torch.tensor(sizes, device="cpu") if isinstance(m_splits, torch.Tensor) else sizes


class RowUnpadding(_Padding):
    """Undoes `RowPadding`, given the splits from before the padding.

    With splits on a GPU it waits to read their sum, unless that is passed as `rows`.
    """

    def forward(self, padded: torch.Tensor, m_splits: Splits, rows: int | None = None) -> torch.Tensor:
        """Return the rows of `padded` [padded rows, ...] that its groups of `m_splits` rows had before the padding."""
        padded_rows, splits = _row_count("padded", padded), read_splits(m_splits, self.num_gemms)
        if rows is None:
            rows = int(splits.sum()) if isinstance(splits, torch.Tensor) else sum(splits)
        if not 0 <= as_integer("rows", rows) <= padded_rows:
            raise ValueError(f"m_splits must add up to at most the {padded_rows} padded rows, got {rows}")
        groups = row_groups(splits, rows, self.align_size, padded.device)
        if groups.padded_rows != padded_rows:
            raise ValueError(
                f"padded must have the {groups.padded_rows} rows that m_splits pad to at align_size={self.align_size}, "
                f"got {padded_rows}"
            )
        return self._move(padded, groups, to_padded=False)
