"""Quantizing a matrix in one or both layouts: the outputs, and the two kernel launches that fill them."""

from __future__ import annotations

from typing import NamedTuple

import torch

from megafp4.backends.base import Backend, Operand
from megafp4.format import NO_DRAW, UNSHARDED, Draw, Form, Layout, Layouts, Placement, QuantSpec, RowGroups


class Target(NamedTuple):
    """One layout to make: by which spec, in which form, and with which key for its noise."""

    spec: QuantSpec
    form: Form = Form.PACKED
    key: int = 0


NOTHING: Layouts = Layouts()


def share_amax(rowwise: QuantSpec, transposed: QuantSpec) -> bool:
    """Return whether layouts with these specs must have the same amax, so that one measurement serves both."""
    same_kind = rowwise.one_scale and rowwise.tensor_scale == transposed.tensor_scale
    return same_kind and not (rowwise.hadamard or transposed.hadamard)


def measure(backend: Backend, x: torch.Tensor, groups: RowGroups, spec: QuantSpec, transposed: bool) -> torch.Tensor:
    """Return the amax of one layout of `x` [rows, cols], as float32 in the shape of its tensor scale."""
    operand = Operand(spec, x.new_empty(groups.scale_shape(spec, x.shape[1], transposed), dtype=torch.float32))
    backend.amax(x.contiguous(), groups, *((None, operand) if transposed else (operand, None)))
    return operand.amax


class Encoding:
    """A matrix on its way to 4 bits. Between the constructor and `finish`, the caller may raise `amaxes` in place.

    The constructor finds the amaxes, and `finish` writes the codes and scales. With a power-of-two tensor scale the
    first pass already writes the codes, with wide block scales, and `finish` only narrows those.

    Args:
        backend: Runs the kernels.
        x: The matrix, [rows, cols].
        groups: Its rows' groups, each of which gets its own tensor scale.
        targets: The layouts to make.
        draw: Added to each target's key.
        placement: Where `x` lies in the unsharded tensor, for the noise.
        given: Amaxes to use in place of the measured ones.

    Attributes:
        amaxes: The amax of each layout that measured one. Two that must be equal are one tensor.
    """

    def __init__(
        self,
        backend: Backend,
        x: torch.Tensor,
        groups: RowGroups,
        targets: Layouts[Target],
        draw: Draw = NO_DRAW,
        placement: Placement = UNSHARDED,
        given: Layouts[torch.Tensor] = NOTHING,
    ) -> None:
        self._backend, self._x, self._groups, self._noise = backend, x.contiguous(), groups, (draw.device, placement)
        # What each kernel gets for the row-wise layout and for the transposed one.
        to_measure: list[Operand | None] = [None, None]
        to_draft, self._to_encode, self._to_narrow, self._layouts = [None, None], [None, None], [None, None], [None] * 2
        amaxes, swizzles = _empty_amaxes(x, groups, targets, given), backend.swizzles(x.device)
        for transposed, target in enumerate(targets):
            if target is None:
                continue
            (spec, form, key), amax, given_amax = target, amaxes[transposed], given[transposed]
            packed, values = form.empty(x, groups, spec, transposed, swizzles)
            self._layouts[transposed] = Layout(spec, packed, values)
            key = (key + draw.host + 2**63) % 2**64 - 2**63
            wide_scales = x.new_empty(packed.scales.shape, dtype=torch.int16) if spec.power_of_two else None
            operand = Operand(spec, amax, packed, key, values, form is Form.COMPACT, wide_scales)
            final = operand if given_amax is None else operand._replace(amax=given_amax)
            if spec.power_of_two:
                to_draft[transposed], self._to_narrow[transposed] = operand, final
            else:
                self._to_encode[transposed] = final
            if given_amax is not None or spec.tensor_scale == "none":
                amaxes[transposed] = None
            elif not spec.power_of_two and not (transposed and amax is amaxes[0]):
                to_measure[transposed] = operand
        if any(to_measure):
            backend.amax(self._x, groups, *to_measure)
        if any(to_draft):
            backend.encode(self._x, groups, *to_draft, *self._noise)
        self.amaxes = Layouts(*amaxes)

    def finish(self) -> Layouts[Layout]:
        """Return the layouts, scaled by the amaxes as they are now."""
        if any(self._to_encode):
            self._backend.encode(self._x, self._groups, *self._to_encode, *self._noise)
        if any(self._to_narrow):
            self._backend.narrow_scales(self._groups, self._x.shape[1], *self._to_narrow)
        return Layouts(*self._layouts)


def _empty_amaxes(x: torch.Tensor, groups: RowGroups, targets: Layouts[Target], given: Layouts[torch.Tensor]) -> list:
    rowwise, transposed = targets
    if rowwise and transposed and rowwise.spec.one_scale and transposed.spec.one_scale:
        if share_amax(rowwise.spec, transposed.spec) and given.rowwise is None and given.transposed is None:
            return [x.new_empty((groups.size, 1), dtype=torch.float32)] * 2
        return list(x.new_empty((2, groups.size, 1), dtype=torch.float32).unbind())  # a GPU clears both in one launch
    return [
        target and x.new_empty(groups.scale_shape(target.spec, x.shape[1], bool(layout)), dtype=torch.float32)
        for layout, target in enumerate(targets)
    ]
