"""What the native backends share: turning tensors into the structs of csrc/core/args.h, as nested tuples."""

from __future__ import annotations

import functools
from abc import abstractmethod
from types import ModuleType
from typing import Any

import torch

from megafp4.backends.base import Backend, Operand
from megafp4.format import FLOAT_DTYPES, UNSHARDED, Packed, Placement, QuantSpec, RowGroups
from megafp4.format.spec import CHOICES

Record = tuple[Any, ...]

_UINT64 = 2**64 - 1
_DTYPES = {dtype: index for index, dtype in enumerate(FLOAT_DTYPES)}


@functools.cache
def _spec(code: int) -> Record:
    spec = QuantSpec.from_code(code)
    rule, error, fast_math, tiled, rounding, hadamard, scaling, _ = (
        choices.index(getattr(spec, name)) for name, choices in CHOICES.items()
    )
    return rule, error, bool(fast_math), bool(tiled), rounding, bool(hadamard), scaling, spec.ceiling


_NO_OPERAND = (False, _spec(0), 0, 0, 0, 0, 0, 0, 0, 0, False)
_NO_OUTPUT = (None, None, None, None)
_NO_MATRIX = (0, 0, 0, 0)
_NO_PACKED = ((0, 0, 0),) * 3


def _matrix(tensor: torch.Tensor) -> Record:
    assert tensor.is_contiguous()
    shape = tensor.shape
    return tensor.data_ptr(), _DTYPES[tensor.dtype], shape[0] if len(shape) == 2 else shape[:-1].numel(), shape[-1]


def _source(x: torch.Tensor) -> Record:
    # Unlike `data_ptr`, this does not count as a write to a frozen weight, which the layer's cache watches.
    address = torch._C._data_address(x) + x.storage_offset() * x.itemsize  # type: ignore[attr-defined]
    return address, _DTYPES[x.dtype], *x.shape


def groups_record(groups: RowGroups) -> Record:
    """Return `groups` as the struct `Groups`."""
    offsets, rows, padded_rows = groups
    return (0, 1, rows, padded_rows) if offsets is None else (offsets.data_ptr(), groups.size, rows, padded_rows)


def _operand(operand: Operand | None) -> Record:
    if operand is None:
        return _NO_OPERAND
    spec, amax, out, key, values, compact, wide_scales = operand
    codes, scales, tensor_scale, swizzled = out or _NO_OUTPUT
    # A tensor without elements gives a null pointer too.
    return (
        True,
        _spec(spec.code),
        amax.data_ptr(),
        0 if codes is None else codes.data_ptr(),
        0 if scales is None else scales.data_ptr(),
        0 if tensor_scale is None else tensor_scale.data_ptr(),
        0 if swizzled is None else swizzled.data_ptr(),
        key & _UINT64,
        0 if wide_scales is None else wide_scales.data_ptr(),
        0 if values is None else values.data_ptr(),
        compact,
    )


def strided_bytes(tensor: torch.Tensor) -> Record:
    """Return a uint8 matrix, or a stack of them, as its address and its strides between matrices and between rows."""
    strides = tensor.stride()
    return tensor.data_ptr(), strides[0] if len(strides) == 3 else 0, strides[-2]


def _packed(packed: Packed) -> Record:
    codes, scales, scale, _ = packed
    (groups, rows), (group_stride, row_stride) = scale.shape, scale.stride()
    floats = scale.data_ptr(), group_stride * (groups > 1), row_stride * (rows > 1)
    return strided_bytes(codes), strided_bytes(scales), floats


def _quantize_args(
    x: torch.Tensor,
    groups: RowGroups,
    rowwise: Operand | None,
    transposed: Operand | None,
    draw: torch.Tensor | None = None,
    placement: Placement = UNSHARDED,
) -> Record:
    counter = 0 if draw is None else draw.data_ptr()
    return _source(x), groups_record(groups), _operand(rowwise), _operand(transposed), counter, placement


def operand_args(
    groups: RowGroups,
    cols: int,
    rowwise: Operand | None,
    transposed: Operand | None,
    dtype: torch.dtype = torch.bfloat16,
) -> Record:
    """Return `QuantizeArgs` for a kernel that needs only the shape of the matrix that its operands came from.

    `dtype` is that of their values.
    """
    return (
        (0, _DTYPES[dtype], groups.rows, cols),
        groups_record(groups),
        _operand(rowwise),
        _operand(transposed),
        0,
        UNSHARDED,
    )


def gemm_args(
    a: Packed | torch.Tensor, b: Packed, groups: RowGroups, over_contraction: bool, out: torch.Tensor, accumulate: bool
) -> Record:
    """Return the arguments of `Backend.gemm` as the struct `GemmArgs`."""
    left = (_packed(a), _NO_MATRIX) if isinstance(a, Packed) else (_NO_PACKED, _matrix(a))
    shape = out.shape
    sizes = shape[-2], shape[-1], b.scales.shape[-1]
    return *left, _packed(b), groups_record(groups), over_contraction, *sizes, _matrix(out), accumulate


def float_gemm_args(
    a: torch.Tensor, b: torch.Tensor, offsets: torch.Tensor, out: torch.Tensor, accumulate: bool
) -> Record:
    """Return the arguments of `CudaBackend.float_gemm_kernel` as the struct that its kernel takes."""
    over_contraction, (m, depth), n = b.dim() == 2, a.shape, b.shape[-1]
    left = a.data_ptr(), 0, *a.stride()
    right = b.data_ptr(), 0 if over_contraction else b.stride(0), b.stride(-1), b.stride(-2)
    rows = depth if over_contraction else m
    groups = offsets.data_ptr(), len(offsets) - 1, rows, rows
    return left, right, _DTYPES[a.dtype], groups, over_contraction, m, n, depth, _matrix(out), accumulate


class NativeBackend(Backend):
    """A backend whose kernels are in a compiled `extension`. `Backend` describes the methods."""

    def __init__(self, extension: ModuleType) -> None:
        self._extension = extension

    @abstractmethod
    def _launch(self, kernel: str, args: Record, device: torch.device) -> None:
        """Run one kernel of the extension."""

    def amax(self, x: torch.Tensor, groups: RowGroups, rowwise: Operand | None, transposed: Operand | None) -> None:
        self._launch("amax", _quantize_args(x, groups, rowwise, transposed), x.device)

    def encode(
        self,
        x: torch.Tensor,
        groups: RowGroups,
        rowwise: Operand | None,
        transposed: Operand | None,
        draw: torch.Tensor | None,
        placement: Placement,
    ) -> None:
        self._launch("encode", _quantize_args(x, groups, rowwise, transposed, draw, placement), x.device)

    def narrow_scales(self, groups: RowGroups, cols: int, rowwise: Operand | None, transposed: Operand | None) -> None:
        some = rowwise or transposed
        assert some is not None
        self._launch("narrow_scales", operand_args(groups, cols, rowwise, transposed), some.amax.device)

    def statistics(
        self, x: torch.Tensor, groups: RowGroups, spec: QuantSpec, operand: Packed, transposed: bool, sums: torch.Tensor
    ) -> None:
        # The kernel reads no amax, so the tensor scale fills its place.
        wanted = Operand(spec, operand.tensor_scale, operand)
        source = _quantize_args(x, groups, None if transposed else wanted, wanted if transposed else None)
        self._launch("statistics", (source, sums.data_ptr()), x.device)

    def dequantize(self, source: Packed, out: torch.Tensor) -> None:
        self._launch("dequantize", (_packed(source), _matrix(out)), out.device)

    def pad_rows(self, source: torch.Tensor, out: torch.Tensor, groups: RowGroups, to_padded: bool) -> None:
        row_bytes = source.shape[1] * source.element_size()
        self._launch(
            "pad_rows", (source.data_ptr(), out.data_ptr(), row_bytes, groups_record(groups), to_padded), out.device
        )
