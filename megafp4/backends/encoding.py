"""Quantizing a matrix in one or both layouts: the outputs, and the two kernel launches that fill them."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from megafp4.backends.base import Backend, Operand
from megafp4.backends.native import NativeBackend
from megafp4.format import (
    NO_DRAW,
    UNSHARDED,
    Axis,
    Draw,
    Form,
    Layout,
    Layouts,
    Packed,
    Placement,
    QuantizedOperand,
    QuantSpec,
    RowGroups,
)
from megafp4.format.layout import make, round_up, swizzled_size
from megafp4.format.producers import DraftedRows, Producer

NO_AMAXES: Layouts[torch.Tensor] = Layouts()
_ALIGNMENT = 256


class Target(NamedTuple):
    """One layout to make: by which spec, in which form, and with which key for its noise."""

    spec: QuantSpec
    form: Form = Form.PACKED
    key: int = 0


def share_amax(rowwise: QuantSpec | None, transposed: QuantSpec | None) -> bool:
    """Return whether layouts with these specs must have the same amax, so that one measurement serves both."""
    if rowwise is None or transposed is None:
        return False
    same_kind = rowwise.one_scale and rowwise.tensor_scale == transposed.tensor_scale
    return same_kind and not (rowwise.hadamard or transposed.hadamard)


def measure(backend: Backend, x: torch.Tensor, groups: RowGroups, spec: QuantSpec, transposed: bool) -> torch.Tensor:
    """Return the amax of one layout of `x` [rows, cols], as float32 in the shape of its tensor scale."""
    operand = Operand(spec, x.new_empty(groups.scale_shape(spec, x.shape[1], transposed), dtype=torch.float32))
    backend.amax(x.contiguous(), groups, *((None, operand) if transposed else (operand, None)))
    return operand.amax


def allocators(
    target: Target, groups: RowGroups, cols: int, transposed: bool, swizzles: bool, device: torch.device
) -> list[Any]:
    """Return what allocates each buffer of one layout: the fields of `Packed`, the values, wide scales and amax.

    Where the layout has no such buffer, there is None.
    """
    (codes, values), scales = target.form.shapes(groups, cols, transposed), groups.block_shape(cols, transposed)
    tensor_scale = groups.scale_shape(target.spec, cols, transposed)
    buffers = [
        (codes, torch.uint8),
        (scales, torch.uint8),
        (tensor_scale, torch.float32),
        ((swizzled_size(*scales),) if swizzles else None, torch.uint8),
        (values, torch.bfloat16),
        (scales if target.spec.power_of_two else None, torch.int16),
        (tensor_scale, torch.float32),
    ]
    # No call allocates faster than `new_empty` with separate sizes and no keywords.
    likes = {dtype: torch.empty(0, dtype=dtype, device=device) for dtype in {dtype for _, dtype in buffers}}
    return [partial(likes[dtype].new_empty, *shape) if shape else None for shape, dtype in buffers]


def _layouts_where(specs: list[QuantSpec | None], holds: Callable[[QuantSpec], bool]) -> Any:
    """Return True or None for each layout, as `holds` says of its spec; or None if it holds for neither."""
    chosen = tuple((spec is not None and holds(spec)) or None for spec in specs)
    return chosen if any(chosen) else None


class Encoder:
    """Makes the `targets` layouts of matrices on `backend`. It works out all that it can once, and keeps it."""

    def __init__(self, backend: Backend, targets: Layouts[Target]) -> None:
        self.backend, self.targets = backend, targets
        specs = [None if target is None else target.spec for target in targets]
        self.shares_amax = share_amax(*specs)
        # A launch takes layouts of one kind. A power-of-two tensor scale is known only after a draft of the codes.
        self.drafted = _layouts_where(specs, lambda spec: spec.power_of_two)
        self.measured = _layouts_where(specs, lambda spec: spec.tensor_scale in ("tensor", "row"))
        self.encoded = _layouts_where(specs, lambda spec: not spec.power_of_two)
        self.is_one_step = isinstance(backend, NativeBackend) and not self.encoded
        self._latest: tuple[Any, Any] = None, None

    def start(
        self,
        operand: QuantizedOperand,
        x: torch.Tensor | Producer,
        draw: Draw = NO_DRAW,
        placement: Placement = UNSHARDED,
        given: Layouts[torch.Tensor] = NO_AMAXES,
        into: Layouts[Layout] | None = None,
    ) -> Encoding:
        """Run the pass that finds the amaxes, and return the rest of the work.

        Args:
            operand: Gets the layouts in the end. Each of its groups of rows has its own tensor scale.
            x: Its values, [rows, cols]. Under power-of-two tensor scales, it may be what computes them.
            draw: Added to each target's key.
            placement: Where `x` lies in the unsharded tensor, for the noise.
            given: Amaxes to use in place of the measured ones.
            into: Earlier results of this encoder for the same shape, whose memory is to be written again.
        """
        groups, is_produced = operand.groups, isinstance(x, tuple)
        shape, _, device = x.like if is_produced else (x.shape, None, x.device)  # type: ignore[union-attr]
        pair: list[Any] = [None, None]
        for index, spec, key, compact, *makers, _ in self._prepared(groups, shape, device)[0]:
            codes, scales, scale, swizzled, values, wide_scales, amax = makers
            if into is None or into[index] is None:
                out = make(Packed, (codes(), scales(), scale(), swizzled and swizzled()))
            else:
                out = into[index].packed  # type: ignore[union-attr]
            amax = amax() if amax else pair[0].amax
            fields = spec, amax, out, key + draw[0], values and values(), compact, wide_scales and wide_scales()
            pair[index] = make(Operand, fields)
        if (
            placement is not UNSHARDED
            and all(pair)
            and not self.shares_amax
            and pair[0].amax.shape == pair[1].amax.shape
        ):
            # Side by side, ranks can reduce them without a copy.
            both = pair[0].amax.new_empty(2, *pair[0].amax.shape)
            pair = [each._replace(amax=amax) for each, amax in zip(pair, both.unbind(), strict=True)]
        if is_produced:
            self._draft_produced(x, groups, pair, draw, placement)  # type: ignore[arg-type]
            return make(Encoding, (self, operand, None, draw, placement, given, pair))
        x, (rowwise, transposed), drafted, measured = x.contiguous(), pair, self.drafted, self.measured  # type: ignore[union-attr]
        if drafted:
            self.backend.encode(x, groups, drafted[0] and rowwise, drafted[1] and transposed, draw[1], placement)
        if measured:
            first = rowwise if measured[0] and given.rowwise is None else None
            known = given.transposed is not None or (first and self.shares_amax)
            second = transposed if measured[1] and not known else None
            if first or second:
                self.backend.amax(x, groups, first, second)
        return make(Encoding, (self, operand, x, draw, placement, given, pair))

    def encode_drafted(self, operand: QuantizedOperand, x: torch.Tensor, draw: Draw) -> None:
        """Do `start` and `finish` at once, for a contiguous matrix that is no shard. It needs `is_one_step`.

        The default recipe takes this way, which costs the host half as much: what only the kernels see is one buffer.
        """
        groups = operand.groups
        pair: list[Any] = [None, None]
        layouts, make_scratch = self._prepared(groups, x.shape, x.device)
        address = (scratch := make_scratch()).data_ptr()
        for index, spec, key, compact, codes, scales, scale, swizzled, values, _, amax, wide_at in layouts:
            out, values = make(Packed, (codes(), scales(), scale(), swizzled and swizzled())), values and values()
            if index:
                amax, operand.transposed = address if amax else operand.amax, make(Layout, (spec, out, values))
            else:
                operand.amax, operand.rowwise = (amax := amax()), make(Layout, (spec, out, values))
            pair[index] = spec, amax, out, key + draw[0], values, compact, address + wide_at
        self.backend.encode_and_narrow(x, groups, pair[0], pair[1], draw[1])  # type: ignore[attr-defined]
        del scratch

    def _draft_produced(
        self, x: Producer, groups: RowGroups, pair: list[Any], draw: Draw, placement: Placement
    ) -> None:
        assert not self.encoded, "only a power-of-two tensor scale lets a matrix be read just once"
        rowwise = pair[0]
        if isinstance(x, DraftedRows) and rowwise:
            self.backend.place_rows(x, groups, rowwise)
            rowwise = None
            if self.shares_amax:  # the values of the codes have another amax than the floats had
                pair[1] = pair[1]._replace(amax=torch.empty_like(pair[1].amax))
        if rowwise or pair[1]:
            self.backend.encode_produced(x, groups, rowwise, pair[1], draw.device, placement)

    def _prepared(self, groups: RowGroups, shape: Any, device: torch.device) -> tuple[list[Any], Any]:
        """Return each layout's constants and allocators, and the allocator of `encode_drafted`'s own buffer."""
        latest_size, prepared = self._latest
        if latest_size == (size := (shape, device, groups[2], groups[0] is None or groups.size)):
            return prepared
        # That buffer has the transposed layout's amaxes, and then each layout's wide scales.
        layouts, scratch_bytes = [], round_up(4 * groups.size, _ALIGNMENT)
        for transposed, target in zip((False, True), self.targets, strict=True):
            if target is not None:
                makers = allocators(target, groups, shape[1], transposed, self.backend.swizzles(device), device)
                makers[-1] = None if transposed and self.shares_amax else makers[-1]
                layouts.append(
                    (transposed, target.spec, target.key, target.form is Form.COMPACT, *makers, scratch_bytes)
                )
                scratch_bytes += round_up(2 * math.prod(groups.block_shape(shape[1], transposed)), _ALIGNMENT)
        prepared = layouts, partial(torch.empty(0, dtype=torch.uint8, device=device).new_empty, scratch_bytes)
        self._latest = size, prepared
        return prepared


class Encoding(NamedTuple):
    """A matrix on its way to 4 bits: its amaxes are measured, and until `finish` they may be raised in place."""

    encoder: Encoder
    operand: QuantizedOperand
    #: None for a matrix that was computed on the way.
    x: Any
    draw: Draw
    placement: Placement
    given: Layouts[torch.Tensor]
    #: What the kernels get for the row-wise layout, and for the transposed one.
    pair: list[Any]

    def amax(self, transposed: int) -> torch.Tensor | None:
        """Return the amax of one layout, if it was measured. Two that must be equal are one tensor."""
        layout = self.pair[transposed]
        return layout.amax if layout and self.given[transposed] is None and layout.spec.tensor_scale != "none" else None

    def finish(self) -> QuantizedOperand:
        """Write the scales, and the codes unless they were drafted. Return the operand, which now has the layouts."""
        encoder, operand, x, draw, placement, given, pair = self
        if given is not NO_AMAXES:
            pair = [
                each if not each or amax is None else each._replace(amax=amax)
                for each, amax in zip(pair, given, strict=True)
            ]
        (rowwise, transposed), drafted, encoded = pair, encoder.drafted, encoder.encoded
        if encoded:
            wanted = encoded[0] and rowwise, encoded[1] and transposed
            encoder.backend.encode(x, operand.groups, *wanted, draw[1], placement)
        if drafted:
            wanted = drafted[0] and rowwise, drafted[1] and transposed
            encoder.backend.narrow_scales(operand.groups, operand.shape[-1], *wanted)
        if rowwise:
            operand.rowwise = make(Layout, (rowwise.spec, rowwise.out, rowwise.values))
            operand.amax = rowwise.amax if given.rowwise is None else None
        if transposed:
            operand.transposed = make(Layout, (transposed.spec, transposed.out, transposed.values))
        return operand


def encode(
    backend: Backend, x: torch.Tensor | Producer, groups: RowGroups, targets: Layouts[Target], *noise_and_amaxes: Any
) -> QuantizedOperand:
    """Return the matrix `x` in the `targets` layouts, in one go. The last arguments are those of `Encoder.start`."""
    operand = QuantizedOperand(x.like[0] if isinstance(x, tuple) else x.shape, groups)
    return Encoder(backend, targets).start(operand, x, *noise_and_amaxes).finish()


def draft_records(backend: Backend, x: torch.Tensor, target: Target, draw: Draw, first_row: int) -> torch.Tensor:
    """Return the rows of the contiguous matrix `x` in 4 bits, as the `records` of `DraftedRows`.

    For the noise, they are the rows from `first_row` on of a larger matrix.
    """
    groups = RowGroups.dense(len(x))
    makers = allocators(target, groups, x.shape[1], False, False, x.device)
    codes, scales, scale, wide_scales, amax = (allocate() for allocate in makers if allocate)
    draft = Operand(target.spec, amax, Packed(codes, scales, scale), target.key + draw.host, wide_scales=wide_scales)
    backend.encode(x, groups, draft, None, draw.device, Placement(Axis(first_row)))
    return backend.seal_records(x, codes, wide_scales)
