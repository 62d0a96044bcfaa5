"""A linear's three GEMMs. Where one operand is in high precision, the other is decoded in slabs."""

from __future__ import annotations

from typing import NamedTuple

import torch

from megafp4.format import BLOCK, Packed, RowGroups
from megafp4.ops import passes
from megafp4.ops.gemm import multiply_contracted, multiply_rows

# The most that is decoded to float32 at once.
_SLAB_ELEMENTS = 2**21


class ForwardOperand(NamedTuple):
    """The forward pass's quantized input or weight, whose values a backward GEMM takes in high precision."""

    rowwise: Packed


#: Quantized in the layout that its GEMM needs, or the plain, untransposed matrix.
Operand = Packed | ForwardOperand | torch.Tensor
#: A group's index, and where it starts among the plain rows and among the padded ones.
_Start = tuple[int, int, int]


class Products(NamedTuple):
    """`tokens` and `weights` group the rows of the activations and of the stacked weights."""

    tokens: RowGroups
    weights: RowGroups
    out_features: int
    in_features: int
    dtype: torch.dtype
    backend: str

    def _slabs(self, rows: int, cols: int, *operands: Operand) -> list[slice]:
        """At least one. A 16-bit product is made whole, since adding up its parts would round each of them."""
        whole = self.dtype != torch.float32 or all(isinstance(operand, torch.Tensor) for operand in operands)
        step = max(rows, 1) if whole else max(_SLAB_ELEMENTS // cols // BLOCK, 1) * BLOCK
        return [slice(start, min(start + step, rows)) for start in range(0, max(rows, 1), step)]

    def _rows(self, operand: Operand, start: _Start, rows: slice, cols: int, transposed: bool) -> torch.Tensor:
        group, plain, padded = start
        if isinstance(operand, torch.Tensor):
            return operand[plain + rows.start : plain + rows.stop].to(self.dtype)
        if isinstance(operand, ForwardOperand):
            operand, transposed = operand.rowwise, False
        rows = slice(padded + rows.start, padded + rows.stop)
        return passes.decode_rows(operand, group, rows, cols, transposed, self.dtype, self.backend)

    def times_weight(self, activation: Operand, weight: Operand, backward: bool, dtype: torch.dtype) -> torch.Tensor:
        """input · weightᵀ; or going `backward`, gradient · weight."""
        if isinstance(activation, Packed) and isinstance(weight, Packed):
            if self.weights.offsets is not None:
                weight = weight.stacked(self.weights.size, self.out_features, backward)
            return multiply_rows(activation, weight, self.tokens, dtype, self.backend)
        width, out_width = (self.out_features, self.in_features)[:: 1 if backward else -1]
        device = (activation if isinstance(activation, torch.Tensor) else activation[0]).device  # type: ignore[union-attr]
        out = torch.empty(self.tokens.rows, out_width, dtype=self.dtype, device=device)
        for group, (rows, padded) in enumerate(self.tokens.extents()):
            start = (group, group * self.out_features, group * self.weights.padded_rows // self.weights.size)
            for tokens in self._slabs(rows.stop - rows.start, width, activation) if rows.stop > rows.start else []:
                left, target = (
                    self._rows(activation, (group, rows.start, padded.start), tokens, width, False),
                    out[rows][tokens],
                )
                for features in self._slabs(self.out_features, self.in_features, weight):
                    right = self._rows(weight, start, features, self.in_features, backward)
                    if backward:
                        target.addmm_(left[:, features], right, beta=int(features.start > 0))
                    else:
                        target[:, features].addmm_(left, right.t(), beta=0)
        return out.to(dtype)

    def weight_gradient(self, gradient: Operand, x: Operand, out: torch.Tensor, accumulate: bool) -> None:
        """Write or add gradientᵀ · input to `out`, which has the weight's shape."""
        stack = out.view(self.weights.size, self.out_features, self.in_features)
        if isinstance(gradient, Packed) and isinstance(x, Packed):
            multiply_contracted(gradient, x, self.tokens, stack, accumulate, self.backend)
            return
        for group, (rows, padded) in enumerate(self.tokens.extents()):
            start, target = (group, rows.start, padded.start), stack[group]
            for tokens in self._slabs(rows.stop - rows.start, max(self.out_features, self.in_features), gradient, x):
                left = self._rows(gradient, start, tokens, self.out_features, True).t()
                right = self._rows(x, start, tokens, self.in_features, True)
                adds = accumulate or tokens.start > 0
                if target.dtype == self.dtype:
                    target.addmm_(left, right, beta=int(adds))
                else:
                    (target.add_ if adds else target.copy_)(left @ right)
