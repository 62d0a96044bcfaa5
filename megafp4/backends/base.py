"""What a backend does. Its arguments are checked and its outputs allocated by `megafp4.ops`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch

from megafp4.format import BLOCK, Draft, Packed, Placement, QuantSpec, RowGroups

#: The columns that `Backend.statistics` fills, in the order of `Sum` in csrc/core/args.h. The last is a maximum.
SUMS = (
    "elements",
    "blocks",
    "underflows",
    "clipped",
    "zero_scale_blocks",
    "rescaled_blocks",
    "signal",
    "squared_error",
    "amax",
)


class Operand(NamedTuple):
    """One layout to measure, to encode or to narrow. `amax` has the shape of its tensor scale.

    `values` and `compact` ask for the forms of `megafp4.format.Form`. Codes without elements are not written.
    """

    spec: QuantSpec
    amax: torch.Tensor
    out: Packed | Draft | None = None
    key: int = 0
    values: torch.Tensor | None = None
    compact: bool = False
    wide_scales: torch.Tensor | None = None


class Backend(ABC):
    #: The device type that it runs on; None for any.
    device_type: str | None = None

    @abstractmethod
    def describe(self, device: torch.device) -> str:
        """Its name and the code path that it takes, for a log."""

    def swizzles(self, device: torch.device) -> bool:
        """Whether its GEMM wants `Packed.swizzled`."""
        return False

    def group_alignment(self, device: torch.device) -> int:
        """The rows that its grouped GEMM needs each group padded to."""
        return BLOCK

    def group_offsets(self, splits: torch.Tensor, offsets: torch.Tensor, rows: int, capacity: int, align: int) -> None:
        """Fill `RowGroups.offsets` from splits that the host has not seen. The last group takes the spare capacity.

        Splits that are negative or do not add up to `rows` make every group empty.
        """
        valid = ((splits >= 0) & (splits <= rows)).all() & (splits.sum() == rows)
        splits = splits * valid
        offsets[:, 0] = 0
        offsets[0, 1:] = splits.cumsum(0)
        offsets[1, 1:] = ((splits + align - 1) // align * align).cumsum(0)
        offsets[1, -1] = capacity

    @abstractmethod
    def amax(self, x: torch.Tensor, groups: RowGroups, rowwise: Operand | None, transposed: Operand | None) -> None:
        """Fill each operand's `amax`. A NaN is kept, with its sign cleared."""

    @abstractmethod
    def encode(
        self,
        x: torch.Tensor,
        groups: RowGroups,
        rowwise: Operand | None,
        transposed: Operand | None,
        draw: torch.Tensor | None,
        placement: Placement,
    ) -> None:
        """Fill each operand's `out`. Its noise is keyed by `key + draw`.

        With power-of-two tensor scales, which both layouts have or neither, `out` is a draft and `amax` is filled too.
        """

    @abstractmethod
    def narrow_scales(self, groups: RowGroups, cols: int, rowwise: Operand | None, transposed: Operand | None) -> None:
        """Fill all of each operand's `out` but the codes, from its `wide_scales` and `amax`, and correct its values."""

    @abstractmethod
    def statistics(
        self, x: torch.Tensor, groups: RowGroups, spec: QuantSpec, operand: Packed, transposed: bool, sums: torch.Tensor
    ) -> None:
        """Fill float64 `sums`, [groups, SUMS], from one layout of `x`. Padding adds nothing."""

    @abstractmethod
    def dequantize(self, source: Packed, out: torch.Tensor) -> None:
        """Decode one group into `out`, whose columns may end inside the last block."""

    @abstractmethod
    def gemm(
        self,
        a: Packed | torch.Tensor,
        b: Packed,
        groups: RowGroups,
        over_contraction: bool,
        out: torch.Tensor,
        accumulate: bool,
    ) -> None:
        """Write or add a @ b.T to `out`.

        Over rows, `b` is [groups, n, ...] (or [n, ...] for one group), `out` is [rows, n], and `a` may be floating
        point. Over the contraction, both are transposed operands and `out` is [groups, m, n].
        """

    @abstractmethod
    def pad_rows(self, source: torch.Tensor, out: torch.Tensor, groups: RowGroups, to_padded: bool) -> None:
        """Copy a matrix's rows from the plain row space to the padded one, or back."""
