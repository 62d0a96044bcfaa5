"""What the native backends share: the arguments of each kernel, in the order of its struct in csrc/core/args.h.

csrc/bindings reads `Operand`, `Packed` and `RowGroups` as they are. Other structs are tuples of their fields.
"""

from __future__ import annotations

from abc import abstractmethod
from types import ModuleType
from typing import Any

import torch

from megafp4.backends.base import Backend, Operand
from megafp4.format import FLOAT_DTYPES, UNSHARDED, Packed, Placement, QuantSpec, RowGroups
from megafp4.format.checks import PLAIN_TENSORS
from megafp4.format.producers import DraftedRows, Normalized, Producer, SwiGLU

Record = tuple[Any, ...]

_DTYPES = {dtype: index for index, dtype in enumerate(FLOAT_DTYPES)}
_NO_MATRIX = (0, 0, 0, 0)


def matrix_args(tensor: torch.Tensor) -> Record:
    """Return a contiguous tensor as a `Matrix`."""
    assert tensor.is_contiguous()
    shape = tensor.shape
    return tensor.data_ptr(), _DTYPES[tensor.dtype], shape[0] if len(shape) == 2 else shape[:-1].numel(), shape[-1]


def _address(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _producer(producer: Producer) -> Record:
    if isinstance(producer, DraftedRows):
        records = producer.records
        return 2, producer.cols, records.shape[1], 0, 0, 0, 0, 0, 0, records.data_ptr(), producer.order.data_ptr()
    if isinstance(producer, Normalized):
        return 3, producer.x.shape[1], producer.x.stride(0), *map(_address, producer), 0, 0, 0, 0, 0
    if isinstance(producer, SwiGLU):
        kind, activation, of_gradient = 0, producer, (0, 0, 0)
    else:
        kind, activation = 1, producer.activation
        of_gradient = producer.upstream.data_ptr(), producer.columns.start, _address(producer.row_dots)
    return kind, activation.gate.shape[1], activation.gate.stride(0), *map(_address, activation), *of_gradient, 0, 0


def _produced(producer: Producer, out: torch.Tensor | None, *rest_of_quantize_args: Any) -> Record:
    shape, dtype, _ = producer.like
    return ((_address(out), _DTYPES[dtype], *shape), *rest_of_quantize_args), _producer(producer)


def operand_args(
    groups: RowGroups, cols: int, rowwise: Operand | None, transposed: Operand | None, dtype: torch.dtype
) -> Record:
    """Return `QuantizeArgs` for a kernel that needs only the shape of the matrix that its operands came from.

    `dtype` is that of their values.
    """
    return (0, _DTYPES[dtype], groups.rows, cols), groups, rowwise, transposed, 0, UNSHARDED


def gemm_args(
    a: Packed | torch.Tensor, b: Packed, groups: RowGroups, over_contraction: bool, out: torch.Tensor, accumulate: bool
) -> Record:
    """Return the arguments of `Backend.gemm` as `GemmArgs`."""
    assert out.is_contiguous()
    packed, floats = (a, _NO_MATRIX) if isinstance(a, Packed) else (None, matrix_args(a))
    *stack, rows, cols = out.shape
    matrix = out.data_ptr(), _DTYPES[out.dtype], rows * stack[0] if stack else rows, cols
    return packed, floats, b, groups, over_contraction, rows, cols, b.scales.shape[-1], matrix, accumulate


def float_gemm_args(
    a: torch.Tensor, b: torch.Tensor, offsets: torch.Tensor, out: torch.Tensor, accumulate: bool
) -> Record:
    """Return the arguments of `CudaBackend.float_gemm_kernel` as `FloatGemmArgs`."""
    over_contraction, (m, depth), n = b.dim() == 2, a.shape, b.shape[-1]
    left = a.data_ptr(), 0, *a.stride()
    right = b.data_ptr(), 0 if over_contraction else b.stride(0), b.stride(-1), b.stride(-2)
    rows = depth if over_contraction else m
    return (
        left,
        right,
        _DTYPES[a.dtype],
        (offsets, rows, rows),
        over_contraction,
        m,
        n,
        depth,
        matrix_args(out),
        accumulate,
    )


class NativeBackend(Backend):
    """A backend whose kernels are in a compiled `extension`. `Backend` describes the methods' arguments."""

    def __init__(self, extension: ModuleType) -> None:
        self._extension = extension

    @abstractmethod
    def _launch(self, kernel: str, args: Record, device: torch.device) -> None:
        """Run one kernel of the extension."""

    def amax(self, x: torch.Tensor, groups: RowGroups, rowwise: Operand | None, transposed: Operand | None) -> None:
        """Measure both layouts in one launch."""
        self._launch("amax", (matrix_args(x), groups, rowwise, transposed, 0, UNSHARDED), x.device)

    def encode(
        self,
        x: torch.Tensor,
        groups: RowGroups,
        rowwise: Operand | None,
        transposed: Operand | None,
        draw: torch.Tensor | None,
        placement: Placement,
    ) -> None:
        """Encode both layouts in one launch."""
        counter = 0 if draw is None else draw.data_ptr()
        self._launch("encode", (matrix_args(x), groups, rowwise, transposed, counter, placement), x.device)

    def produce(self, producer: Producer) -> torch.Tensor:
        """Compute it in one launch."""
        shape, dtype, device = producer.like
        out = torch.empty(shape, dtype=dtype, device=device)
        self._launch("produce", _produced(producer, out, RowGroups.dense(shape[0]), None, None, 0, UNSHARDED), device)
        return out

    def encode_produced(
        self,
        producer: Producer,
        groups: RowGroups,
        rowwise: Operand | None,
        transposed: Operand | None,
        draw: torch.Tensor | None,
        placement: Placement,
    ) -> None:
        """Compute the matrix and encode both layouts in one launch, which writes no floats."""
        args = _produced(producer, None, groups, rowwise, transposed, _address(draw), placement)
        self._launch("encode_produced", args, producer.like[2])

    def place_rows(self, rows: DraftedRows, groups: RowGroups, rowwise: Operand) -> None:
        """Place all groups in one launch."""
        self._launch("place_rows", _produced(rows, None, groups, rowwise, None, 0, UNSHARDED), rows.records.device)

    def sum_rows(self, rows: torch.Tensor, order: torch.Tensor, weights: torch.Tensor | None) -> torch.Tensor:
        """Weight, gather and add in one launch."""
        if rows.dtype not in _DTYPES or type(rows) not in PLAIN_TENSORS:
            return super().sum_rows(rows, order, weights)
        rows, order, out = rows.contiguous(), order.contiguous(), rows.new_empty(len(order), rows.shape[1])
        weights = None if weights is None else weights.float().contiguous()
        args = rows.data_ptr(), order.data_ptr(), order.shape[1], _address(weights), matrix_args(out)
        self._launch("sum_rows", args, rows.device)
        return out

    def narrow_scales(self, groups: RowGroups, cols: int, rowwise: Operand | None, transposed: Operand | None) -> None:
        """Narrow both layouts' scales in one launch."""
        some = rowwise or transposed
        assert some is not None
        self._launch("narrow_scales", operand_args(groups, cols, rowwise, transposed, torch.bfloat16), some.amax.device)

    def encode_and_narrow(
        self, x: torch.Tensor, groups: RowGroups, rowwise: Record, transposed: Record, draw: torch.Tensor | None
    ) -> None:
        """Do `encode` for a matrix that is no shard, and then `narrow_scales`. A buffer may be a bare address."""
        matrix, device = (x.data_ptr(), _DTYPES[x.dtype], *x.shape), x.device
        args = matrix, groups, rowwise, transposed, 0 if draw is None else draw.data_ptr(), UNSHARDED
        self._launch("encode", args, device)
        self._launch("narrow_scales", args, device)

    def statistics(
        self, x: torch.Tensor, groups: RowGroups, spec: QuantSpec, operand: Packed, transposed: bool, sums: torch.Tensor
    ) -> None:
        """Compare all groups in one launch."""
        # The kernel reads no amax, so the tensor scale fills its place.
        wanted = Operand(spec, operand.tensor_scale, operand)
        source = matrix_args(x), groups, None if transposed else wanted, wanted if transposed else None, 0, UNSHARDED
        self._launch("statistics", (source, sums.data_ptr()), x.device)

    def dequantize(self, source: Packed, out: torch.Tensor) -> None:
        """Decode in one launch."""
        self._launch("dequantize", (source, matrix_args(out)), out.device)

    def pad_rows(self, source: torch.Tensor, out: torch.Tensor, groups: RowGroups, to_padded: bool) -> None:
        """Move all groups in one launch."""
        row_bytes = source.shape[1] * source.element_size()
        self._launch("pad_rows", (source.data_ptr(), out.data_ptr(), row_bytes, groups, to_padded), out.device)
