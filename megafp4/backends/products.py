"""A linear's three GEMMs, whichever of their operands are quantized. Accumulation is float32."""

from __future__ import annotations

from typing import NamedTuple

import torch

from megafp4.backends.base import Backend
from megafp4.backends.kernels import decode_layout, dequantize, move_rows, multiply_floats
from megafp4.format import BLOCK, Layout, Packed, QuantizedOperand, QuantSpec, RowGroups, block_count

# The most that is decoded to float32 at once.
_SLAB_ELEMENTS = 2**21


def multiplies_as_values(a: QuantSpec, b: QuantSpec) -> bool:
    """Return whether `Form.DECODED` suits two operands. One tensor scale inside the values alone could overflow."""
    return a.power_of_two == b.power_of_two and "row" not in (a.tensor_scale, b.tensor_scale)


class Products(NamedTuple):
    """Runs the GEMMs on `backend`. Those with a high-precision operand are computed in `dtype`.

    With `as_values`, two quantized operands are multiplied as exact bfloat16 values: see `Form.DECODED`.
    """

    backend: Backend
    dtype: torch.dtype
    as_values: bool

    def times_weight(
        self, tokens: QuantizedOperand, weight: QuantizedOperand, backward: bool, dtype: torch.dtype
    ) -> torch.Tensor:
        """Return input · weightᵀ as [tokens, out]; or going `backward`, gradient · weight as [tokens, in]."""
        a, b, groups = tokens.rowwise, weight.transposed if backward else weight.rowwise, tokens.groups
        if a is not None and b is not None and not (self.as_values and multiplies_as_values(a.spec, b.spec)):
            right = b.packed if groups.offsets is None else b.packed.stacked(groups.size, weight.shape[-2], backward)
            return self.backend.product(a.packed, right, groups, False, dtype)
        if a is not None and b is not None:
            # A rotation spreads the last block's values into its padding, so that is multiplied too.
            left = self._values(tokens, a, False)
            matrices = _weight_matrices(weight, self._values(weight, b, backward), backward)[..., : left.shape[1]]
            return multiply_floats(self.backend, left, matrices.mT, groups, dtype, scale=_scale(a, b), rounds_once=True)
        if self._in_slabs(groups, a, weight.best_layout(backward)[0]):
            return self._times_weight_in_slabs(tokens, weight, backward).to(dtype)
        values, transposed = self._floats(weight, backward)
        matrices = _weight_matrices(weight, values, transposed)[..., : weight.shape[-2 if transposed else -1]]
        left = self._floats(tokens, False)[0][:, : tokens.shape[-1]]
        return multiply_floats(self.backend, left, matrices.mT if transposed == backward else matrices, groups, dtype)

    def weight_gradient(
        self, gradient: QuantizedOperand, x: QuantizedOperand, dtype: torch.dtype, total: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Return gradientᵀ · input in `dtype`, or add it to `total`. It has the weight's shape."""
        a, b, groups = gradient.transposed, x.transposed, gradient.groups
        shape = groups.size, gradient.shape[-1], x.shape[-1]
        total = None if total is None else total.view(shape)
        if a is not None and b is not None and not (self.as_values and multiplies_as_values(a.spec, b.spec)):
            if total is not None:
                return self.backend.add_contracted(a.packed, b.packed, groups, total)
            if groups.offsets is None:
                return self.backend.product(a.packed, b.packed, RowGroups.dense(shape[1]), False, dtype)
            return self.backend.product(a.packed, b.packed, groups, True, dtype)
        if a is not None and b is not None:
            left, right = self._values(gradient, a, True), self._values(x, b, True).t()
            return multiply_floats(self.backend, left, right, groups, dtype, total, _scale(a, b), True)
        if self._in_slabs(groups, a, x.best_layout(True)[0]):
            out = torch.empty(shape, dtype=dtype, device=gradient.device) if total is None else total
            self._weight_gradient_in_slabs(gradient, x, out, accumulate=total is not None)
            return out[0] if groups.offsets is None else out
        left, right = self._token_rows(gradient).t(), self._token_rows(x)
        return multiply_floats(self.backend, left, right, groups, dtype, total)

    def _values(self, operand: QuantizedOperand, layout: Layout, transposed: bool) -> torch.Tensor:
        """Return the values of `Form.DECODED`: those that the quantizer wrote, or else decoded ones."""
        if layout.values is not None:
            return layout.values
        return decode_layout(self.backend, operand, transposed, self.dtype, scaled=layout.spec.power_of_two)

    def _floats(self, operand: QuantizedOperand, transposed: bool) -> tuple[torch.Tensor, bool]:
        """Return an operand of a high-precision GEMM as floats, and whether they are in the transposed layout."""
        layout, transposed = operand.best_layout(transposed)
        if layout is None:
            return operand.matrix().to(self.dtype), False
        return decode_layout(self.backend, operand, transposed, self.dtype, scaled=True), transposed

    def _token_rows(self, operand: QuantizedOperand) -> torch.Tensor:
        """Return an operand of a high-precision weight gradient as [tokens, cols]."""
        (values, transposed), groups = self._floats(operand, True), operand.groups
        if transposed:
            return move_rows(self.backend, values.t(), groups, to_padded=False)[: groups.rows]
        return values[:, : operand.shape[-1]]

    def _in_slabs(self, groups: RowGroups, a: Layout | None, b: Layout | None) -> bool:
        """Return whether a quantized operand of a high-precision GEMM is decoded in pieces, to save memory."""
        # Going through the groups one by one would wait for a GPU.
        possible = not self.backend.decodes_operands or (groups.offsets is None and self.dtype == torch.float32)
        return possible and (a is not None or b is not None)

    def _slabs(self, rows: int, cols: int, decoded: bool = True) -> list[slice]:
        """Return one or more. A 16-bit product is made whole, since adding up its parts would round each of them."""
        step = max(_SLAB_ELEMENTS // cols // BLOCK, 1) * BLOCK if decoded and self.dtype == torch.float32 else rows or 1
        return [slice(start, min(start + step, rows)) for start in range(0, rows or 1, step)]

    def _slab(self, operand: QuantizedOperand, transposed: bool, group: _Group, rows: slice) -> torch.Tensor:
        """Return some `rows` of one group as [rows, cols] floats. They must start on a block."""
        layout, transposed = operand.best_layout(transposed)
        if layout is None:
            return operand.matrix()[group.start :][rows].to(self.dtype)
        codes, scales, scale, _ = layout.packed
        start, stop = group.padded_start + rows.start, group.padded_start + rows.stop
        if transposed:
            first, end = start // BLOCK, block_count(stop)
            piece = Packed(codes[:, first * BLOCK // 2 : end * BLOCK // 2], scales[:, first:end], scale[group.id, None])
            return dequantize(self.backend, piece, stop - start, self.dtype).t()
        scale = scale[:, start:stop] if layout.spec.tensor_scale == "row" else scale[group.id, None]
        piece = Packed(codes[start:stop], scales[start:stop], scale)
        return dequantize(self.backend, piece, operand.shape[-1], self.dtype)

    def _times_weight_in_slabs(self, tokens: QuantizedOperand, weight: QuantizedOperand, back: bool) -> torch.Tensor:
        out_features, in_features = weight.shape[-2:]
        weight_slabs = self._slabs(out_features, in_features, weight.best_layout(back)[0] is not None)
        width = in_features if back else out_features
        out = torch.empty(tokens.groups.rows, width, dtype=self.dtype, device=weight.device)
        for group, expert in zip(_each(tokens.groups), _each(weight.groups), strict=True):
            for rows in self._slabs(group.rows, tokens.shape[-1], tokens.rowwise is not None) if group.rows else []:
                left, target = self._slab(tokens, False, group, rows), out[group.start :][rows]
                for features in weight_slabs:
                    right = self._slab(weight, back, expert, features)
                    if back:
                        target.addmm_(left[:, features], right, beta=int(features.start > 0))
                    else:
                        target[:, features].addmm_(left, right.t(), beta=0)
        return out

    def _weight_gradient_in_slabs(
        self, gradient: QuantizedOperand, x: QuantizedOperand, out: torch.Tensor, accumulate: bool
    ) -> None:
        for group, target in zip(_each(gradient.groups), out, strict=True):
            for rows in self._slabs(group.rows, max(target.shape)):
                left, right = self._slab(gradient, True, group, rows).t(), self._slab(x, True, group, rows)
                adds = accumulate or rows.start > 0
                if target.dtype == self.dtype:
                    target.addmm_(left, right, beta=int(adds))
                else:
                    (target.add_ if adds else target.copy_)(left @ right)


class _Group(NamedTuple):
    id: int
    start: int
    padded_start: int
    rows: int


def _each(groups: RowGroups) -> list[_Group]:
    extents = enumerate(groups.extents())
    return [_Group(index, plain.start, padded.start, plain.stop - plain.start) for index, (plain, padded) in extents]


def _weight_matrices(weight: QuantizedOperand, values: torch.Tensor, transposed: bool) -> torch.Tensor:
    """View a weight's values as [groups, out, padded in], or `transposed` as [groups, in, padded out]."""
    if weight.groups.offsets is None:
        return values
    dim, count = int(transposed), weight.groups.size
    return values.unflatten(dim, (count, values.shape[dim] // count)).transpose(0, dim)


def _scale(a: Layout, b: Layout) -> torch.Tensor | None:
    """Return what each group's product of these layouts' values must still be multiplied by, as [groups, 1]."""
    return None if a.spec.power_of_two else a.packed.tensor_scale * b.packed.tensor_scale
