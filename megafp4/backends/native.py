"""What the native backends share: turning tensors into the structs of csrc/core/args.h."""

from __future__ import annotations

from abc import abstractmethod
from types import ModuleType
from typing import Any

import torch

from megafp4.backends.base import Backend, Operand
from megafp4.format import FLOAT_DTYPES, Packed, Placement, QuantSpec, RowGroups
from megafp4.format.spec import CHOICES

_UINT64 = 2**64 - 1


def _address(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


class NativeBackend(Backend):
    def __init__(self, extension: ModuleType) -> None:
        self._extension = extension
        self._specs: dict[int, Any] = {}
        self._no_operand = extension.Operand(False, self._spec(QuantSpec()), 0, 0, 0, 0, 0, 0)
        self._no_matrix = extension.Matrix(0, 0, 0, 0)
        self._no_packed = extension.Packed(*[extension.Bytes(0, 0, 0)] * 2, extension.Floats(0, 0, 0))
        self._unsharded = self._placement(Placement())

    @abstractmethod
    def _launch(self, kernel: str, args: Any, device: torch.device) -> None:
        """Run one kernel of the extension."""

    def _spec(self, spec: QuantSpec) -> Any:
        if spec.code not in self._specs:
            rule, error, fast_math, tiled, rounding, hadamard, scaling, _ = (
                choices.index(getattr(spec, name)) for name, choices in CHOICES.items()
            )
            self._specs[spec.code] = self._extension.Spec(
                rule, error, bool(fast_math), bool(tiled), rounding, bool(hadamard), scaling, spec.ceiling
            )
        return self._specs[spec.code]

    def _matrix(self, tensor: torch.Tensor) -> Any:
        assert tensor.is_contiguous()
        rows, cols = tensor.shape[:-1].numel(), tensor.shape[-1]
        return self._extension.Matrix(tensor.data_ptr(), FLOAT_DTYPES.index(tensor.dtype), rows, cols)

    def _groups(self, groups: RowGroups) -> Any:
        return self._extension.Groups(_address(groups.offsets), groups.size, groups.rows, groups.padded_rows)

    def _placement(self, placement: Placement) -> Any:
        axis = self._extension.Axis
        return self._extension.Placement(axis(*placement.rows), axis(*placement.cols), placement.first_group)

    def _operand(self, operand: Operand | None) -> Any:
        if operand is None:
            return self._no_operand
        outputs = map(_address, operand.out or (None,) * 4)
        return self._extension.Operand(
            True, self._spec(operand.spec), operand.amax.data_ptr(), *outputs, operand.key & _UINT64
        )

    def _bytes(self, tensor: torch.Tensor) -> Any:
        return self._extension.Bytes(tensor.data_ptr(), tensor.stride(0) * (tensor.dim() == 3), tensor.stride(-2))

    def _packed(self, packed: Packed) -> Any:
        scale = packed.tensor_scale
        strides = (stride * (size > 1) for size, stride in zip(scale.shape, scale.stride(), strict=True))
        floats = self._extension.Floats(scale.data_ptr(), *strides)
        return self._extension.Packed(self._bytes(packed.codes), self._bytes(packed.scales), floats)

    def _quantize_args(
        self,
        x: torch.Tensor,
        groups: RowGroups,
        rowwise: Operand | None,
        transposed: Operand | None,
        draw: torch.Tensor | None = None,
        placement: Placement | None = None,
    ) -> Any:
        return self._extension.QuantizeArgs(
            self._matrix(x),
            self._groups(groups),
            self._operand(rowwise),
            self._operand(transposed),
            _address(draw),
            self._unsharded if placement is None else self._placement(placement),
        )

    def _gemm_args(
        self,
        a: Packed | torch.Tensor,
        b: Packed,
        groups: RowGroups,
        over_contraction: bool,
        out: torch.Tensor,
        accumulate: bool,
    ) -> Any:
        left = (self._packed(a), self._no_matrix) if isinstance(a, Packed) else (self._no_packed, self._matrix(a))
        sizes = (*out.shape[-2:], b.scales.shape[-1])
        return self._extension.GemmArgs(
            *left, self._packed(b), self._groups(groups), over_contraction, *sizes, self._matrix(out), accumulate
        )

    def amax(self, x: torch.Tensor, groups: RowGroups, rowwise: Operand | None, transposed: Operand | None) -> None:
        self._launch("amax", self._quantize_args(x, groups, rowwise, transposed), x.device)

    def encode(
        self,
        x: torch.Tensor,
        groups: RowGroups,
        rowwise: Operand | None,
        transposed: Operand | None,
        draw: torch.Tensor | None,
        placement: Placement,
    ) -> None:
        self._launch("encode", self._quantize_args(x, groups, rowwise, transposed, draw, placement), x.device)

    def statistics(
        self, x: torch.Tensor, groups: RowGroups, spec: QuantSpec, operand: Packed, transposed: bool, sums: torch.Tensor
    ) -> None:
        # The kernel reads no amax, so the tensor scale fills its place.
        wanted = Operand(spec, operand.tensor_scale, operand)
        source = self._quantize_args(x, groups, None if transposed else wanted, wanted if transposed else None)
        self._launch("statistics", self._extension.StatisticsArgs(source, sums.data_ptr()), x.device)

    def dequantize(self, source: Packed, out: torch.Tensor) -> None:
        self._launch("dequantize", self._extension.DequantizeArgs(self._packed(source), self._matrix(out)), out.device)

    def pad_rows(self, source: torch.Tensor, out: torch.Tensor, groups: RowGroups, to_padded: bool) -> None:
        row_bytes = source.shape[1] * source.element_size()
        args = self._extension.PadArgs(source.data_ptr(), out.data_ptr(), row_bytes, self._groups(groups), to_padded)
        self._launch("pad_rows", args, out.device)
