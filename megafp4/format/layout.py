"""How kernels see quantized data: packed bytes, groups of rows, and a shard's place in the whole tensor."""

from __future__ import annotations

import enum
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from megafp4.format.spec import QuantSpec

BLOCK = 16
# Blackwell's tensor cores read scales in atoms of this size.
SWIZZLE_ROWS, SWIZZLE_BLOCKS = 128, 4
#: `make(Packed, fields)` is `Packed(*fields)` in a third of the time. A layer's call makes some thirty named tuples.
make: Any = tuple.__new__


def round_up(size: int, align: int) -> int:
    """Return the smallest multiple of `align` that is at least `size`."""
    return (size + align - 1) // align * align


def swizzled_size(rows: int, blocks: int) -> int:
    """Return the bytes that block scales of shape [rows, blocks] take in the tensor cores' order."""
    return round_up(rows, SWIZZLE_ROWS) * round_up(blocks, SWIZZLE_BLOCKS)


def block_count(size: int) -> int:
    """Return the number of blocks of 16 that `size` elements need."""
    return (size + BLOCK - 1) // BLOCK


def as_matrix(x: torch.Tensor) -> torch.Tensor:
    """Return `x` [..., cols] as [rows, cols]."""
    return x if x.dim() == 2 else x.reshape(x.shape[:-1].numel(), x.shape[-1])


class LibraryEnds(NamedTuple):
    """What spares a library's grouped product the launches before and after it.

    Attributes:
        ends: `RowGroups.offsets` without the leading zeros, as int32 [2, groups].
        are_valid: Whether the groups are known to add up to the rows.
        are_filled: Whether it is known that none is empty.
    """

    ends: torch.Tensor
    are_valid: bool = False
    are_filled: bool = False


class RowGroups(NamedTuple):
    """Consecutive groups of rows. Quantized, each group starts on an aligned row, and zeros fill the gaps.

    `offsets` is int64 [2, groups + 1]: the starts among the plain rows, then among the padded rows.
    A dense tensor is one group without offsets or padding.
    """

    offsets: torch.Tensor | None
    rows: int
    padded_rows: int
    library_ends: LibraryEnds | None = None

    @staticmethod
    def dense(rows: int) -> RowGroups:
        """Return one group of `rows` rows."""
        return make(RowGroups, (None, rows, rows, None))

    @staticmethod
    def of_sizes(sizes: Sequence[int], align: int, device: torch.device) -> RowGroups:
        """Return groups of these sizes, each padded to a multiple of `align` rows, with their offsets on `device`."""
        plain = [0, *itertools.accumulate(sizes)]
        padded = [0, *itertools.accumulate(round_up(size, align) for size in sizes)]
        return RowGroups(torch.tensor([plain, padded], dtype=torch.int64, device=device), plain[-1], padded[-1])

    def starts_along(self, length: int) -> torch.Tensor:
        """Return the groups' starts and their end, in a dimension whose `length` is the plain or the padded rows."""
        assert self.offsets is not None
        return self.offsets[int(length != self.rows)]

    def ends(self, padded: bool) -> torch.Tensor:
        """Return where each group ends among the plain or the `padded` rows, as int32."""
        assert self.offsets is not None
        return self.offsets[int(padded), 1:].int() if self.library_ends is None else self.library_ends.ends[int(padded)]

    def group_of_rows(self, padded: bool) -> torch.Tensor:
        """Return the index of the group of each plain row, or of each `padded` one."""
        assert self.offsets is not None
        rows = torch.arange(self.padded_rows if padded else self.rows, device=self.offsets.device)
        return torch.searchsorted(self.offsets[int(padded), 1:-1], rows, right=True)

    def block_shape(self, cols: int, transposed: bool) -> tuple[int, int]:
        """Return the shape of the block scales in one layout of a matrix with these rows and `cols` columns."""
        lines, length = (cols, self.padded_rows) if transposed else (self.padded_rows, cols)
        return lines, (length + BLOCK - 1) // BLOCK

    def scale_shape(self, spec: QuantSpec, cols: int, transposed: bool) -> tuple[int, int]:
        """Return the shape of that layout's amax, and of its tensor scale."""
        if spec.tensor_scale != "row":
            return self.size, 1
        return (self.size, cols) if transposed else (1, self.padded_rows)

    @property
    def size(self) -> int:
        """The number of groups."""
        return 1 if self.offsets is None else self.offsets.shape[1] - 1

    def extents(self) -> list[tuple[slice, slice]]:
        """Return each group's plain rows, and its padded rows with the padding. This waits for the device."""
        plain, padded = ([0, self.rows], [0, self.padded_rows]) if self.offsets is None else self.offsets.tolist()
        return [(slice(plain[i], plain[i + 1]), slice(padded[i], padded[i + 1])) for i in range(self.size)]


class Packed(NamedTuple):
    """One layout of a quantized matrix, blocked along its last dimension.

    Row-wise, `codes` is uint8 [padded rows, blocks * 8]; transposed, [columns, blocks of padded rows * 8].
    `scales` holds a uint8 E4M3 byte for each block. `tensor_scale` broadcasts to [groups, rows of `codes`].
    `swizzled` is a flat copy of the scales in the tensor cores' order, on the backends that want one.
    `Form.COMPACT` lays the codes out otherwise.
    """

    codes: torch.Tensor
    scales: torch.Tensor
    tensor_scale: torch.Tensor
    swizzled: torch.Tensor | None = None

    def tensors(self) -> list[torch.Tensor]:
        """Return the fields that are set, so that `Packed(*packed.tensors())` is `packed` again."""
        return list(self[:3] if self.swizzled is None else self)  # type: ignore[arg-type]

    def stacked(self, count: int, rows: int, transposed: bool) -> Packed:
        """View `count` groups that had `rows` rows each as [count, ...], one matrix for each group."""
        codes, scales, tensor_scale, swizzled = self
        if transposed:
            blocks = block_count(rows)
            if codes.dim() == 2:
                codes = _stack(codes, (count, len(scales), blocks * BLOCK // 2), codes.shape[1] // count)
            scales = _stack(scales, (count, len(scales), blocks), scales.shape[1] // count)
            return Packed(codes, scales, tensor_scale, swizzled)
        padded = len(scales) // count
        if tensor_scale.shape[1] != 1:
            tensor_scale = tensor_scale.view(count, padded)[:, :rows]
        return Packed(
            _stack(codes, (count, rows, codes.shape[1]), len(codes) // count * codes.stride(0)),
            _stack(scales, (count, rows, scales.shape[1]), padded * scales.stride(0)),
            tensor_scale,
            swizzled,
        )


def _stack(matrix: torch.Tensor, shape: tuple[int, int, int], step: int) -> torch.Tensor:
    return matrix.as_strided(shape, (step, matrix.stride(0), 1))


class Form(enum.IntEnum):
    """What the quantizer writes for one layout. Only `PACKED` is for every backend."""

    PACKED = 0
    #: `Packed` whose codes leave out the groups' padding, as PyTorch's grouped FP4 product takes them: row-wise
    #: [rows, blocks * 8], and transposed, for groups of one size, [groups, columns, blocks of a group * 8].
    COMPACT = 1
    #: bfloat16 values in place of the codes, for a GPU without FP4 tensor cores: row-wise [rows, blocks * 16] without
    #: the groups' padding, and transposed [columns, blocks of padded rows * 16]. They hold code × block scale exactly,
    #: and the tensor scale as well if that is a power of two.
    DECODED = 2
    DECODED_AND_PACKED = 3

    def shapes(self, groups: RowGroups, cols: int, transposed: bool) -> tuple[tuple[int, ...], tuple[int, int] | None]:
        """Return the shape of the codes of one layout of a matrix, and that of its values if this form has them."""
        lines, blocks = groups.block_shape(cols, transposed)
        code_bytes, unpadded_lines = blocks * BLOCK // 2, lines if transposed else groups.rows
        if self is Form.COMPACT and transposed:
            return (groups.size, lines, block_count(groups.rows // groups.size) * BLOCK // 2), None
        if self in (Form.PACKED, Form.COMPACT):
            return (lines if self is Form.PACKED else unpadded_lines, code_bytes), None
        return (0 if self is Form.DECODED else lines, code_bytes), (unpadded_lines, blocks * BLOCK)


class Draw(NamedTuple):
    """One draw of rounding noise: a number on the host and an int64 scalar on the device, both added to a key."""

    host: int = 0
    device: torch.Tensor | None = None


NO_DRAW = Draw()


class Axis(NamedTuple):
    """A shard's index i lies at offset + i // segment * stride + i % segment, or with no segments at offset + i."""

    offset: int = 0
    segment: int = 0
    stride: int = 0

    def indices(self, count: int, device: torch.device) -> torch.Tensor:
        """Return where the shard's first `count` indices lie in the whole tensor."""
        local = torch.arange(count, device=device)
        return self.offset + (local // self.segment * self.stride + local % self.segment if self.segment else local)


class Placement(NamedTuple):
    """Where a shard lies in the unsharded tensor. Rows count from the start of their group."""

    rows: Axis = Axis()
    cols: Axis = Axis()
    first_group: int = 0


UNSHARDED = Placement()
