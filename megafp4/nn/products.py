"""A linear's three GEMMs, whichever of their operands are quantized, and the form in which each is best made."""

from __future__ import annotations

from typing import NamedTuple

import torch

from megafp4.backends import get_backend
from megafp4.format import BLOCK, Decoded, Form, Packed, RowGroups
from megafp4.ops import passes
from megafp4.ops.gemm import add_contracted, multiply_contracted, multiply_floats, multiply_rows
from megafp4.ops.groups import unpad_rows
from megafp4.recipe import Recipe
from megafp4.recipe.recipe import GEMMS

# The most that is decoded to float32 at once.
_SLAB_ELEMENTS = 2**21
_PARTNERS = {operand: other for pair in GEMMS.values() for operand, other in (pair, pair[::-1])}


class ForwardOperand(NamedTuple):
    """The forward pass's quantized input or weight, whose values a backward GEMM takes in high precision."""

    rowwise: Packed


#: Quantized in the layout that its GEMM needs, or the plain, untransposed matrix.
Operand = Packed | Decoded | ForwardOperand | torch.Tensor
#: A group's index, and where it starts among the plain rows and among the padded ones.
_Start = tuple[int, int, int]


class Products(NamedTuple):
    """`tokens` and `weights` group the rows of the activations and of the stacked weights.

    `best_form` is the one in which the backend multiplies two quantized operands of these sizes fastest.
    """

    tokens: RowGroups
    weights: RowGroups
    out_features: int
    in_features: int
    dtype: torch.dtype
    device: torch.device
    backend: str
    recipe: Recipe
    best_form: Form

    def form_of(self, operand: str, keeps_packed: bool) -> Form:
        """The form for an operand, named as in a recipe, that goes to its GEMM at once."""
        if self.best_form is Form.PACKED or getattr(self.recipe, _PARTNERS[operand]) is None:
            return Form.PACKED
        if self.best_form is Form.DECODED:
            if not self._takes_values(operand):
                return Form.PACKED
            return Form.DECODED_AND_PACKED if keeps_packed else Form.DECODED
        if operand == "weight_t":
            # Statistics read it only where there is no row-wise weight, and they read padded codes.
            return Form.PACKED if self.recipe.weight is None else Form.COMPACT
        # The contraction over tokens needs their padding, and so does decoding.
        padded = operand in GEMMS["weight gradient"] or (operand != "gradient" and self.recipe.follows_forward(operand))
        return Form.PACKED if padded else Form.COMPACT

    def _takes_values(self, operand: str) -> bool:
        """Whether this operand's GEMM multiplies two quantized operands as bfloat16 values."""
        specs = getattr(self.recipe, operand), getattr(self.recipe, _PARTNERS[operand])
        return self.best_form is Form.DECODED and all(spec and spec.tensor_scale != "row" for spec in specs)

    def _in_slabs(self, *operands: Operand) -> bool:
        """Whether a quantized operand beside a high-precision one is decoded a piece at a time, to save memory."""
        if all(isinstance(operand, torch.Tensor) for operand in operands):
            return False
        if self.device.type == "meta" or not get_backend(self.device, self.backend).decodes_operands:
            return True
        # Going through the groups one by one would wait for the GPU.
        return self.tokens.offsets is None and self.dtype == torch.float32

    def _exact(self, operand: Operand, name: str, groups: RowGroups, cols: int) -> Decoded:
        if isinstance(operand, Decoded):
            return operand
        assert isinstance(operand, Packed)
        scaled = getattr(self.recipe, name).power_of_two
        values = passes.decode_operand(operand, groups, cols, name.endswith("_t"), self.dtype, scaled, self.backend)
        return Decoded(values, None if scaled else operand.tensor_scale)

    def _floats(self, operand: Operand, groups: RowGroups, cols: int, transposed: bool) -> tuple[torch.Tensor, bool]:
        """An operand's values in the layer's dtype, laid out as in `Decoded`, and whether they are transposed."""
        if isinstance(operand, torch.Tensor):
            return operand.to(self.dtype), False
        if isinstance(operand, ForwardOperand):
            operand, transposed = operand.rowwise, False
        assert isinstance(operand, Packed)
        return passes.decode_operand(operand, groups, cols, transposed, self.dtype, True, self.backend), transposed

    def _weight_matrices(self, values: torch.Tensor, transposed: bool, width: int) -> torch.Tensor:
        """View a weight's values as the right side of its GEMM, [width, n] or for experts [groups, width, n]."""
        count = self.weights.size
        if transposed:
            stack = values.unflatten(1, (count, values.shape[1] // count)).transpose(0, 1)
        else:
            stack = values.unflatten(0, (count, self.out_features))
        stack = stack[..., :width].mT
        return stack[0] if self.weights.offsets is None else stack

    def times_weight(self, activation: Operand, weight: Operand, backward: bool, dtype: torch.dtype) -> torch.Tensor:
        """input · weightᵀ; or going `backward`, gradient · weight."""
        names = GEMMS["data gradient" if backward else "forward"]
        width = self.out_features if backward else self.in_features
        if self._takes_values(names[0]):
            a = self._exact(activation, names[0], self.tokens, width)
            b = self._exact(weight, names[1], self.weights, self.in_features)
            # A rotation spreads the last block's values into its padding, so that is multiplied too.
            right = self._weight_matrices(b.values, backward, a.values.shape[1])
            scale = _missing_scale(a, b)
            return multiply_floats(a.values, right, self.tokens, scale, dtype, None, self.backend, rounds_once=True)
        if isinstance(activation, Packed) and isinstance(weight, Packed):
            if self.weights.offsets is not None:
                weight = weight.stacked(self.weights.size, self.out_features, backward)
            return multiply_rows(activation, weight, self.tokens, dtype, self.backend)
        if self._in_slabs(activation, weight):
            return self._times_weight_in_slabs(activation, weight, backward).to(dtype)
        left = self._floats(activation, self.tokens, width, False)[0][:, :width]
        values, transposed = self._floats(weight, self.weights, self.in_features, backward)
        right = self._weight_matrices(values, transposed, self.out_features if transposed else self.in_features)
        right = right if transposed == backward else right.mT
        return multiply_floats(left, right, self.tokens, None, dtype, None, self.backend)

    def weight_gradient(
        self, gradient: Operand, x: Operand, dtype: torch.dtype, total: torch.Tensor | None = None
    ) -> torch.Tensor:
        """gradientᵀ · input as [groups, out, in], in `dtype`, or added to `total`."""
        shape, scale = (self.weights.size, self.out_features, self.in_features), None
        total, tokens = None if total is None else total.view(shape), self.tokens
        if as_values := self._takes_values("gradient_t"):
            a = self._exact(gradient, "gradient_t", tokens, self.out_features)
            b = self._exact(x, "input_t", tokens, self.in_features)
            left, right, scale = a.values, b.values.t(), _missing_scale(a, b)
        elif isinstance(gradient, Packed) and isinstance(x, Packed):
            if total is None:
                return multiply_contracted(gradient, x, tokens, dtype, self.backend)
            return add_contracted(gradient, x, tokens, total, self.backend)
        elif self._in_slabs(gradient, x):
            out = torch.empty(shape, dtype=dtype, device=self.device) if total is None else total
            self._weight_gradient_in_slabs(gradient, x, out, accumulate=total is not None)
            return out
        else:
            left, right = self._token_rows(gradient, self.out_features).t(), self._token_rows(x, self.in_features)
        return multiply_floats(left, right, tokens, scale, dtype, total, self.backend, as_values).view(shape)

    def _token_rows(self, operand: Operand, cols: int) -> torch.Tensor:
        """An operand of the weight gradient as [tokens, cols]."""
        values, transposed = self._floats(operand, self.tokens, cols, True)
        return unpad_rows(values.t(), self.tokens, self.backend)[: self.tokens.rows] if transposed else values[:, :cols]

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
        assert isinstance(operand, Packed)
        rows = slice(padded + rows.start, padded + rows.stop)
        return passes.decode_rows(operand, group, rows, cols, transposed, self.dtype, self.backend)

    def _times_weight_in_slabs(self, activation: Operand, weight: Operand, backward: bool) -> torch.Tensor:
        width, out_width = (self.out_features, self.in_features)[:: 1 if backward else -1]
        out = torch.empty(self.tokens.rows, out_width, dtype=self.dtype, device=self.device)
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
        return out

    def _weight_gradient_in_slabs(self, gradient: Operand, x: Operand, stack: torch.Tensor, accumulate: bool) -> None:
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


def _missing_scale(a: Decoded, b: Decoded) -> torch.Tensor | None:
    """What each group's product of these values must still be multiplied by, as [groups, 1]."""
    if a.tensor_scale is None or b.tensor_scale is None:
        return b.tensor_scale if a.tensor_scale is None else a.tensor_scale
    return a.tensor_scale * b.tensor_scale
