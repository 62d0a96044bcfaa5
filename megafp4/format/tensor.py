"""The classes that hold quantized tensors, and the checks that make their memory safe to hand to a kernel."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from megafp4.format.checks import FLOAT_DTYPES, as_device, as_flag, check_memory
from megafp4.format.layout import BLOCK, Packed, RowGroups, block_count, swizzled_size


def _check_dtype(name: str, value: object, *dtypes: torch.dtype) -> None:
    if not isinstance(value, torch.Tensor) or value.dtype not in dtypes:
        found = value.dtype if isinstance(value, torch.Tensor) else type(value).__name__
        raise TypeError(f"{name} must be a tensor of {' or '.join(map(str, dtypes))}, got {found}")
    check_memory(name, value)


def check_packed(
    packed: Packed, groups: RowGroups, cols: int, transposed: bool, per_row: bool, device: torch.device, align: int
) -> None:
    """Raise unless `packed` is one layout of a matrix with these `groups` of rows, padded to `align`, and `cols`.

    A kernel trusts the sizes. `per_row` says that each row has a tensor scale. Offsets on a GPU are not read.
    """
    (offsets, rows, padded_rows, _), (codes, scales, tensor_scale, swizzled) = groups, packed
    parts: list[tuple[str, torch.Tensor, torch.dtype, tuple[int, ...]]] = []
    if offsets is not None:
        _check_dtype("offsets", offsets, torch.int64)
        if offsets.dim() != 2 or len(offsets) != 2 or offsets.shape[1] < 2:
            raise ValueError(f"offsets must have shape [2, groups + 1], got {list(offsets.shape)}")
        parts.append(("offsets", offsets, torch.int64, offsets.shape))
    lines, blocks = groups.block_shape(cols, transposed)
    per_line = (groups.size, cols) if transposed else (1, padded_rows)
    parts += [
        ("codes", codes, torch.uint8, (lines, blocks * BLOCK // 2)),
        ("scales", scales, torch.uint8, (lines, blocks)),
        ("tensor_scale", tensor_scale, torch.float32, per_line if per_row else (groups.size, 1)),
    ]
    if swizzled is not None:
        parts.append(("swizzled", swizzled, torch.uint8, (swizzled_size(lines, blocks),)))
    for name, part, dtype, shape in parts:
        _check_dtype(name, part, dtype)
        if part.shape != shape or not part.is_contiguous() or part.device != device:
            raise ValueError(f"{name} must be contiguous on {device} with shape {list(shape)}")
    if offsets is not None and device.type == "cpu":
        sizes, padded_sizes = offsets.diff()
        fits = (sizes >= 0) & (sizes <= padded_sizes) & (padded_sizes % align == 0)
        if (
            not fits.all()
            or (offsets < 0).any()
            or offsets[:, 0].any()
            or offsets[:, -1].tolist() != [rows, padded_rows]
        ):
            raise ValueError("offsets must be those that split_quantize gave, or a layer on this backend")


class NVFP4Tensor:
    """A tensor in NVFP4, as `mf.quantize` returns it. Each value is code × block scale × tensor scale.

    A block is 16 consecutive elements of the last dimension. The arguments become attributes of the same names.

    Args:
        codes: The 4-bit E2M1 elements, two to a byte with the first in the low bits, as uint8 [..., blocks * 8].
        scales: The scale of each block, as float8_e4m3fn or its uint8 bits, [..., blocks].
        tensor_scale: A number, or a float32 tensor with one element or with one for each row.
        shape: The shape of the values. It is needed only where the last dimension is not a multiple of 16.
        hadamard: Whether each block was rotated by the Hadamard matrix before it was quantized.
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
            if abs(tensor_scale) > torch.finfo(torch.float32).max:
                raise ValueError(f"tensor_scale must fit float32, got {tensor_scale}")
            tensor_scale = torch.full((1,), float(tensor_scale), dtype=torch.float32, device=codes.device)
        if codes.dim() == 0:
            raise ValueError("codes must have at least one dimension")
        shape = (*codes.shape[:-1], codes.shape[-1] * 2) if shape is None else shape
        if not isinstance(shape, tuple | list) or not all(isinstance(size, int | torch.SymInt) for size in shape):
            raise TypeError(f"shape must be a sequence of integers, got {shape!r}")
        if not shape or not all(0 <= size < 2**62 for size in shape):
            raise ValueError(f"shape must hold one or more sizes, got {shape}")
        self.codes = codes
        self.scales = scales.view(torch.float8_e4m3fn)
        self.tensor_scale = tensor_scale
        self.shape = torch.Size(shape)
        self.hadamard = as_flag("hadamard", hadamard)
        self._check()

    def _check(self) -> None:
        _check_dtype("codes", self.codes, torch.uint8)
        _check_dtype("scales", self.scales, torch.float8_e4m3fn, torch.uint8)
        _check_dtype("tensor_scale", self.tensor_scale, torch.float32)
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
        """The device that holds the codes and the scales."""
        return self.codes.device

    def packed(self) -> Packed:
        """Return the tensor as kernels take it, with all leading dimensions flattened into rows.

        Returns:
            Contiguous uint8 `codes`, [rows, blocks * 8], and `scales`, [rows, blocks], with the `tensor_scale` as [1,
            1] or [1, rows].
        """
        # The attributes can be assigned to, and a kernel trusts the sizes.
        self._check()
        rows = math.prod(self.shape[:-1])
        return Packed(
            self.codes.reshape(rows, self.codes.shape[-1]).contiguous(),
            self.scales.view(torch.uint8).reshape(rows, self.scales.shape[-1]).contiguous(),
            self.tensor_scale.detach().reshape(1, self.tensor_scale.numel()),
        )

    def dequantize(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """Decode the tensor to floating point.

        Args:
            dtype: The result's dtype: float32, bfloat16, float16 or float64.

        Returns:
            The values, with the shape `self.shape`. A Hadamard rotation is not undone.
        """
        if dtype not in (*FLOAT_DTYPES, torch.float64):
            raise TypeError(f"dtype must be float32, bfloat16, float16 or float64, got {dtype!r}")
        direct = dtype if dtype in FLOAT_DTYPES else torch.float32
        return torch.ops.megafp4.dequantize(*self.packed()[:3], self.shape[-1], direct).view(self.shape).to(dtype)

    def to(self, device: torch.device | str) -> NVFP4Tensor:
        """Return the same quantized tensor on `device`. It shares this one's memory if that is there already."""
        device = as_device(device)
        return NVFP4Tensor(
            self.codes.to(device), self.scales.to(device), self.tensor_scale.to(device), self.shape, self.hadamard
        )

    def __repr__(self) -> str:
        return f"NVFP4Tensor(shape={list(self.shape)}, device='{self.device}', hadamard={self.hadamard})"


@dataclass(frozen=True, eq=False)
class GroupedNVFP4Tensor:
    """Groups of rows, such as the tokens of each expert, quantized separately into one buffer.

    `mf.split_quantize` makes it, and `mf.grouped_gemm` multiplies it. `len` gives the number of groups, and indexing or
    iterating gives each group as an `NVFP4Tensor` that views the buffer.

    Attributes:
        packed: The codes, block scales and tensor scales of all groups, with padding after each group.
        groups: Where each group starts, with and without the padding.
        width: The number of columns of the original matrix.
        transposed: Whether each group was quantized as its transpose, [width, rows].
        per_row: Whether each row of a quantized group has its own tensor scale, instead of each group.
        hadamard: Whether each block was rotated by the Hadamard matrix before it was quantized.
    """

    packed: Packed
    groups: RowGroups
    width: int
    transposed: bool
    per_row: bool
    hadamard: bool

    def check(self) -> None:
        """Raise a TypeError or a ValueError unless the parts still fit each other, since a kernel trusts their sizes.

        Offsets that are on a GPU are not read, because that would wait for the device.
        """
        offsets = self.groups.offsets
        _check_dtype("offsets", offsets, torch.int64)
        assert offsets is not None
        check_packed(self.packed, self.groups, self.width, self.transposed, self.per_row, offsets.device, BLOCK)

    @functools.cached_property
    def extents(self) -> list[tuple[slice, slice]]:
        """Each group's rows in the original matrix and in the padded buffer. The first use waits for the device."""
        return self.groups.extents()

    @property
    def m_splits(self) -> list[int]:
        """The number of rows in each group. Like indexing, the first use waits for the device."""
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
