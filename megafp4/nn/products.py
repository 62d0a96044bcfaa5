"""A linear's three GEMMs. Where one operand is in high precision, the other is decoded to meet it."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from megafp4.format import Packed, RowGroups
from megafp4.ops import passes
from megafp4.ops.gemm import multiply_contracted, multiply_rows

#: Quantized in the layout that its GEMM needs, or the plain, untransposed matrix.
Operand = Packed | torch.Tensor


@dataclass(frozen=True)
class Products:
    """`tokens` and `weights` group the rows of the activations and of the stacked weights."""

    tokens: RowGroups
    weights: RowGroups
    out_features: int
    in_features: int
    dtype: torch.dtype
    backend: str

    def _plain(self, operand: Operand, groups: RowGroups, cols: int, transposed: bool) -> torch.Tensor:
        if isinstance(operand, Packed):
            operand = passes.decode(operand, groups, cols, transposed, self.backend)
        return operand.to(self.dtype)

    def times_weight(self, activation: Operand, weight: Operand, backward: bool, dtype: torch.dtype) -> torch.Tensor:
        """input · weightᵀ; or going `backward`, gradient · weight."""
        if isinstance(activation, Packed) and isinstance(weight, Packed):
            if self.weights.offsets is not None:
                weight = weight.stacked(self.weights.size, self.out_features, backward)
            return multiply_rows(activation, weight, self.tokens, dtype, self.backend)
        left = self._plain(activation, self.tokens, self.out_features if backward else self.in_features, False)
        stack = self._plain(weight, self.weights, self.in_features, backward).unflatten(0, (-1, self.out_features))
        stack = stack if backward else stack.mT
        out = left.new_empty(len(left), stack.shape[2])
        for matrix, (rows, _) in zip(stack, self.tokens.extents(), strict=True):
            torch.mm(left[rows], matrix, out=out[rows])
        return out.to(dtype)

    def weight_gradient(self, gradient: Operand, x: Operand, out: torch.Tensor, accumulate: bool) -> None:
        """Write or add gradientᵀ · input to `out`, which has the weight's shape."""
        stack = out.view(self.weights.size, self.out_features, self.in_features)
        if isinstance(gradient, Packed) and isinstance(x, Packed):
            multiply_contracted(gradient, x, self.tokens, stack, accumulate, self.backend)
            return
        left = self._plain(gradient, self.tokens, self.out_features, True)
        right = self._plain(x, self.tokens, self.in_features, True)
        for target, (rows, _) in zip(stack, self.tokens.extents(), strict=True):
            if target.dtype == self.dtype:
                target.addmm_(left[rows].t(), right[rows], beta=int(accumulate))
            else:
                (target.add_ if accumulate else target.copy_)(left[rows].t() @ right[rows])
