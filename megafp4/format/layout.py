"""How kernels see quantized data: packed bytes, groups of rows, and a shard's place in the whole tensor."""

from __future__ import annotations

import enum
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from megafp4.format.spec import QuantSpec

BLOCK = 16
# Blackwell's tensor cores read scales in atoms of this size.
SWIZZLE_ROWS, SWIZZLE_BLOCKS = 128, 4


def round_up(size: int, align: int) -> int:
    return (size + align - 1) // align * align


def swizzled_size(rows: int, blocks: int) -> int:
    return round_up(rows, SWIZZLE_ROWS) * round_up(blocks, SWIZZLE_BLOCKS)


def block_count(size: int) -> int:
    return (size + BLOCK - 1) // BLOCK


class RowGroups(NamedTuple):
    """Consecutive groups of rows. Quantized, each group starts on an aligned row, and zeros fill the gaps.

    `offsets` is int64 [2, groups + 1]: the starts among the plain rows, then among the padded rows.
    A dense tensor is one group without offsets or padding.
    """

    offsets: torch.Tensor | None
    rows: int
    padded_rows: int

    @staticmethod
    def dense(rows: int) -> RowGroups:
        return RowGroups(None, rows, rows)

    @staticmethod
    def of_sizes(sizes: Sequence[int], align: int, device: torch.device) -> RowGroups:
        plain = [0, *itertools.accumulate(sizes)]
        padded = [0, *itertools.accumulate(round_up(size, align) for size in sizes)]
        return RowGroups(torch.tensor([plain, padded], dtype=torch.int64, device=device), plain[-1], padded[-1])

    def starts_along(self, length: int) -> torch.Tensor:
        """The groups' starts, and then their end, in a dimension that has their plain rows or their padded ones."""
        assert self.offsets is not None
        return self.offsets[int(length != self.rows)]

    def group_of_rows(self, padded: bool) -> torch.Tensor:
        """The group of each plain or padded row."""
        assert self.offsets is not None
        rows = torch.arange(self.padded_rows if padded else self.rows, device=self.offsets.device)
        return torch.searchsorted(self.offsets[int(padded), 1:-1], rows, right=True)

    def block_shape(self, cols: int, transposed: bool) -> tuple[int, int]:
        """The shape of an operand's block scales: its lines, and the blocks of each."""
        return (cols, block_count(self.padded_rows)) if transposed else (self.padded_rows, block_count(cols))

    def scale_shape(self, spec: QuantSpec, cols: int, transposed: bool) -> tuple[int, int]:
        """The shape of an operand's amax and of its tensor scale."""
        if spec.tensor_scale != "row":
            return self.size, 1
        return (self.size, cols) if transposed else (1, self.padded_rows)

    @property
    def size(self) -> int:
        """The number of groups."""
        return 1 if self.offsets is None else self.offsets.shape[1] - 1

    def extents(self) -> list[tuple[slice, slice]]:
        """Each group's plain rows, and its padded rows with the padding. This waits for the device."""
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

    @staticmethod
    def empty(x: torch.Tensor, groups: RowGroups, spec: QuantSpec, transposed: bool, swizzle: bool) -> Packed:
        """Room for one layout of the matrix `x`."""
        cols = x.shape[1]
        rows, blocks = groups.block_shape(cols, transposed)
        return Packed(
            x.new_empty((rows, blocks * BLOCK // 2), dtype=torch.uint8),
            x.new_empty((rows, blocks), dtype=torch.uint8),
            x.new_empty(groups.scale_shape(spec, cols, transposed), dtype=torch.float32),
            x.new_empty(swizzled_size(rows, blocks), dtype=torch.uint8) if swizzle else None,
        )

    def tensors(self) -> list[torch.Tensor]:
        """`Packed(*packed.tensors())` is `packed` again."""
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


class Draft(NamedTuple):
    """`Packed` before its power-of-two tensor scale is known: the final codes, and each block's int16 wide scale."""

    codes: torch.Tensor
    scales: torch.Tensor


class Decoded(NamedTuple):
    """One layout of a quantized matrix as floats, for a GPU that has no FP4 tensor cores.

    `values` is [rows, blocks * 16] without the groups' padding, or transposed [columns, blocks of padded rows * 16].
    They still lack `tensor_scale`, [groups, 1], unless that is None. `packed` is the same in 4 bits, if it was kept.
    """

    values: torch.Tensor
    tensor_scale: torch.Tensor | None
    packed: Packed | None = None


class Form(enum.IntEnum):
    """What the quantizer writes for one layout. Only `PACKED` is for every backend."""

    PACKED = 0
    #: `Packed` whose codes leave out the groups' padding, as PyTorch's grouped FP4 product takes them: row-wise
    #: [rows, blocks * 8], and transposed, for groups of one size, [groups, columns, blocks of a group * 8].
    COMPACT = 1
    #: `Decoded` in bfloat16, which holds code × block scale exactly, and a power-of-two tensor scale as well.
    DECODED = 2
    DECODED_AND_PACKED = 3

    @property
    def decoded(self) -> bool:
        return self >= Form.DECODED

    def empty(self, x: torch.Tensor, groups: RowGroups, transposed: bool) -> list[torch.Tensor]:
        """Room for the codes of one layout of the matrix `x`, and for its values if this form has them."""
        lines, blocks = groups.block_shape(x.shape[1], transposed)
        unpadded = (lines if transposed else groups.rows, blocks)
        shape: tuple[int, ...] = (0 if self is Form.DECODED else lines, blocks)
        if self is Form.COMPACT:
            shape = (groups.size, lines, block_count(groups.rows // groups.size)) if transposed else unpadded
        codes = x.new_empty((*shape[:-1], shape[-1] * BLOCK // 2), dtype=torch.uint8)
        return [codes, x.new_empty((unpadded[0], blocks * BLOCK), dtype=torch.bfloat16)] if self.decoded else [codes]


class Axis(NamedTuple):
    """A shard's index i lies at offset + i // segment * stride + i % segment, or with no segments at offset + i."""

    offset: int = 0
    segment: int = 0
    stride: int = 0

    def indices(self, count: int, device: torch.device) -> torch.Tensor:
        local = torch.arange(count, device=device)
        return self.offset + (local // self.segment * self.stride + local % self.segment if self.segment else local)


class Placement(NamedTuple):
    """Where a shard lies in the unsharded tensor. Rows count from the start of their group."""

    rows: Axis = Axis()
    cols: Axis = Axis()
    first_group: int = 0


UNSHARDED = Placement()
