"""Quantizing a matrix in one or both layouts: the outputs, and the two kernel launches that fill them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from megafp4.backends.base import Backend, Operand
from megafp4.format import NO_DRAW, UNSHARDED, Draw, Form, Layout, Placement, QuantSpec, RowGroups


class Target(NamedTuple):
    """One layout to make: by which spec, in which form, and with which key for its noise."""

    spec: QuantSpec
    form: Form = Form.PACKED
    key: int = 0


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

    Every pair here has an entry for the row-wise layout and one for the transposed layout, as `Layouts` has.

    Args:
        backend: Runs the kernels.
        x: The matrix, [rows, cols].
        groups: Its rows' groups, each of which gets its own tensor scale.
        targets: The pair of layouts to make.
        draw: Added to each target's key.
        placement: Where `x` lies in the unsharded tensor, for the noise.
        given: A pair of amaxes to use in place of the measured ones.

    Attributes:
        amaxes: The pair of amaxes that were measured. Two that must be equal are one tensor.
    """

    __slots__ = ("_layouts", "_second_pass", "amaxes")

    def __init__(
        self,
        backend: Backend,
        x: torch.Tensor,
        groups: RowGroups,
        targets: Sequence[Any],
        draw: Draw = NO_DRAW,
        placement: Placement = UNSHARDED,
        given: Sequence[torch.Tensor | None] = (None, None),
    ) -> None:
        x, cols, device = x.contiguous(), x.shape[1], x.device
        self.amaxes: list[Any] = [None, None]
        self._layouts: list[Layout | None] = [None, None]
        to_measure: list[Operand | None] = [None, None]
        to_draft, to_encode, to_narrow = to_measure[:], to_measure[:], to_measure[:]
        swizzles = backend.swizzles(device)
        for transposed in (False, True):
            if targets[transposed] is None:
                continue
            spec, form, key = targets[transposed]
            packed, values = form.empty(groups, cols, spec, transposed, swizzles, device)
            self._layouts[transposed] = Layout(spec, packed, values)
            shared = self.amaxes[0] is not None and share_amax(targets[0].spec, spec)
            amax = self.amaxes[0] if shared else torch.empty_like(packed.tensor_scale)
            key = (key + draw.host + 2**63) % 2**64 - 2**63 if spec.random else 0
            wide_scales = torch.empty_like(packed.scales, dtype=torch.int16) if spec.power_of_two else None
            operand = final = Operand(spec, amax, packed, key, values, form is Form.COMPACT, wide_scales)
            if (given_amax := given[transposed]) is not None:
                final = operand._replace(amax=given_amax)
            elif spec.tensor_scale != "none":
                self.amaxes[transposed] = amax
                to_measure[transposed] = None if shared or spec.power_of_two else operand
            if spec.power_of_two:
                to_draft[transposed], to_narrow[transposed] = operand, final
            else:
                to_encode[transposed] = final
        if to_measure[0] or to_measure[1]:
            backend.amax(x, groups, *to_measure)
        if to_draft[0] or to_draft[1]:
            backend.encode(x, groups, to_draft[0], to_draft[1], draw.device, placement)
        self._second_pass = backend, x, groups, to_encode, to_narrow, draw.device, placement

    def finish(self) -> list[Layout | None]:
        """Return the pair of layouts, scaled by the amaxes as they are now."""
        backend, x, groups, to_encode, to_narrow, draw, placement = self._second_pass
        if to_encode[0] or to_encode[1]:
            backend.encode(x, groups, to_encode[0], to_encode[1], draw, placement)
        if to_narrow[0] or to_narrow[1]:
            backend.narrow_scales(groups, x.shape[1], *to_narrow)
        return self._layouts
