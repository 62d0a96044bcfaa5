"""The tensor containers."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from megafp4.format.layout import BLOCK, Packed, RowGroups, block_count

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def _check_dtype(name: str, value: object, *dtypes: torch.dtype) -> None:
    if not isinstance(value, torch.Tensor) or value.dtype not in dtypes:
        found = value.dtype if isinstance(value, torch.Tensor) else type(value).__name__
        raise TypeError(f"{name} must be a tensor of {' or '.join(map(str, dtypes))}, got {found}")


class NVFP4Tensor:
    """value = code × block scale × tensor scale, blocked along the last dimension.

    `shape` is needed only where the last dimension is no multiple of 16. `hadamard` says that the values are rotated.
    """

    def __init__(
        self,
        codes: torch.Tensor,
        scales: torch.Tensor,
        tensor_scale: torch.Tensor | float,
        shape: Sequence[int] | None = None,
        hadamard: bool = False,
    ) -> None:
        _check_dtype("codes", codes, torch.uint8)
        _check_dtype("scales", scales, torch.float8_e4m3fn, torch.uint8)
        if isinstance(tensor_scale, int | float):
            tensor_scale = torch.full((1,), tensor_scale, dtype=torch.float32, device=codes.device)
        _check_dtype("tensor_scale", tensor_scale, torch.float32)
        self.codes = codes
        self.scales = scales.view(torch.float8_e4m3fn)
        self.tensor_scale = tensor_scale
        if codes.dim() == 0:
            raise ValueError("codes must have at least one dimension")
        self.shape = torch.Size((*codes.shape[:-1], codes.shape[-1] * 2) if shape is None else shape)
        self.hadamard = hadamard
        self._check_shapes()

    def _check_shapes(self) -> None:
        *leading, width = self.shape
        blocks = block_count(width)
        for name, tensor, last in (("codes", self.codes, blocks * BLOCK // 2), ("scales", self.scales, blocks)):
            if width < 0 or tensor.shape != (*leading, last):
                raise ValueError(
                    f"{name} must have shape {[*leading, last]} for a tensor of shape {list(self.shape)} "
                    f"in blocks of 16, got {list(tensor.shape)}"
                )
        if self.tensor_scale.numel() not in (1, math.prod(leading)):
            raise ValueError(
                f"tensor_scale must have 1 element, or one for each of the {math.prod(leading)} rows, "
                f"got shape {list(self.tensor_scale.shape)}"
            )
        if not self.codes.device == self.scales.device == self.tensor_scale.device:
            raise ValueError(
                "codes, scales and tensor_scale must be on one device, "
                f"got {self.codes.device}, {self.scales.device} and {self.tensor_scale.device}"
            )

    @property
    def device(self) -> torch.device:
        return self.codes.device

    def packed(self) -> Packed:
        """As kernels take it: two-dimensional, with contiguous rows."""
        # The attributes can be assigned to, and a kernel trusts the sizes.
        self._check_shapes()
        rows = math.prod(self.shape[:-1])
        return Packed(
            self.codes.reshape(rows, self.codes.shape[-1]).contiguous(),
            self.scales.view(torch.uint8).reshape(rows, self.scales.shape[-1]).contiguous(),
            self.tensor_scale.detach().float().reshape(1, self.tensor_scale.numel()),
        )

    def dequantize(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """The decoded values; after a Hadamard rotation, the rotated ones."""
        if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
            raise TypeError(f"dtype must be a floating-point torch.dtype, got {dtype!r}")
        direct = dtype if dtype in FLOAT_DTYPES else torch.float32
        return torch.ops.megafp4.dequantize(*self.packed()[:3], self.shape[-1], direct, "").view(self.shape).to(dtype)

    def to(self, device: torch.device | str) -> NVFP4Tensor:
        device = torch.device(device)
        return NVFP4Tensor(
            self.codes.to(device), self.scales.to(device), self.tensor_scale.to(device), self.shape, self.hadamard
        )

    def __repr__(self) -> str:
        return f"NVFP4Tensor(shape={list(self.shape)}, device='{self.device}', hadamard={self.hadamard})"


@dataclass(frozen=True, eq=False)
class GroupedNVFP4Tensor:
    """What `split_quantize` returns: every group in one buffer. `groups[i]` is a view of group i."""

    packed: Packed
    groups: RowGroups
    width: int
    transposed: bool
    per_row: bool
    hadamard: bool

    @functools.cached_property
    def extents(self) -> list[tuple[slice, slice]]:
        return self.groups.extents()

    @property
    def m_splits(self) -> list[int]:
        """The rows of each group. Like indexing, this waits for the device the first time."""
        return [plain.stop - plain.start for plain, _ in self.extents]

    def __len__(self) -> int:
        return self.groups.size

    def __iter__(self) -> Iterator[NVFP4Tensor]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int) -> NVFP4Tensor:
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"group {index} is out of range for {len(self)} groups")
        plain, padded = self.extents[index]
        rows = plain.stop - plain.start
        codes, scales, tensor_scale, _ = self.packed
        if self.transposed:
            first, end = padded.start // BLOCK, padded.start // BLOCK + block_count(rows)
            codes = codes[:, first * BLOCK // 2 : end * BLOCK // 2]
            return NVFP4Tensor(codes, scales[:, first:end], tensor_scale[index], (self.width, rows), self.hadamard)
        own = slice(padded.start, padded.start + rows)
        tensor_scale = tensor_scale[0, own] if self.per_row else tensor_scale[index]
        return NVFP4Tensor(codes[own], scales[own], tensor_scale, (rows, self.width), self.hadamard)
