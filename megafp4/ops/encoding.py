"""The operators that quantize. They allocate outputs and call a backend; callers check the arguments.

A spec travels as `QuantSpec.code`, or -1 for a layout that is not wanted. A backend of "" is the current one.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from megafp4.backends import Operand, get_backend
from megafp4.format import UNSHARDED, Axis, Draft, Form, Packed, Placement, QuantSpec, RowGroups
from megafp4.format.layout import swizzled_size
from megafp4.ops.defining import define


@functools.cache
def _wanted_by_code(rowwise: int, transposed: int) -> list[tuple[QuantSpec, bool]]:
    return [(QuantSpec.from_code(code), turn) for code, turn in ((rowwise, False), (transposed, True)) if code >= 0]


def _wanted(specs: Sequence[int]) -> list[tuple[QuantSpec, bool]]:
    return _wanted_by_code(*specs)


def _by_layout(specs: Sequence[int], operands: list[Operand]) -> tuple[Operand | None, Operand | None]:
    return operands[0] if specs[0] >= 0 else None, operands[-1] if specs[1] >= 0 else None


def share_amax(rowwise: QuantSpec | None, transposed: QuantSpec | None) -> bool:
    """Whether both layouts must have the same amax, so that one measurement serves them."""
    if rowwise is None or transposed is None or rowwise.hadamard or transposed.hadamard:
        return False
    return rowwise.one_scale and transposed.one_scale


def _allocate_amax(
    x: torch.Tensor, offsets: torch.Tensor | None, padded_rows: int, specs: list[int], _backend: str
) -> list[torch.Tensor]:
    groups = RowGroups(offsets, x.shape[0], padded_rows)
    return [
        x.new_empty(groups.scale_shape(spec, x.shape[1], turn), dtype=torch.float32) for spec, turn in _wanted(specs)
    ]


def _fill_amax(
    amaxes: list[torch.Tensor],
    x: torch.Tensor,
    offsets: torch.Tensor | None,
    padded_rows: int,
    specs: list[int],
    backend: str,
) -> None:
    operands = [Operand(spec, amax) for (spec, _), amax in zip(_wanted(specs), amaxes, strict=True)]
    groups = RowGroups(offsets, x.shape[0], padded_rows)
    get_backend(x.device, backend).amax(x.contiguous(), groups, *_by_layout(specs, operands))


amax = define(
    "amax(Tensor x, Tensor? offsets, SymInt padded_rows, int[] specs, str backend) -> Tensor[]",
    _allocate_amax,
    _fill_amax,
    lambda x, *_: (x,),
)


_FORMS = tuple(Form)
_PACKED_FORMS = (Form.PACKED, Form.PACKED)


def _empty_scales(
    like: torch.Tensor, shape: Sequence[int], scale_shape: Sequence[int], swizzle: bool
) -> list[torch.Tensor]:
    """Room for the fields of `Packed` that follow the codes."""
    scales = [like.new_empty(shape, dtype=torch.uint8), like.new_empty(scale_shape, dtype=torch.float32)]
    return [*scales, like.new_empty(swizzled_size(*shape), dtype=torch.uint8)] if swizzle else scales


def split_outputs(
    outputs: Sequence[torch.Tensor], specs: Sequence[int], forms: Sequence[int], others: int
) -> list[tuple[torch.Tensor, torch.Tensor | None, Sequence[torch.Tensor]]]:
    """For each wanted layout of an encoding op: its codes, its values if any, and its `others` further tensors."""
    layouts, start = [], 0
    for _, transposed in _wanted(specs):
        rest = start + 1 + (forms[transposed] >= Form.DECODED)
        layouts.append(
            (outputs[start], outputs[start + 1] if rest > start + 1 else None, outputs[rest : rest + others])
        )
        start = rest + others
    return layouts


def _placement(place: Sequence[int]) -> Placement:
    return Placement(Axis(*place[:3]), Axis(*place[3:6]), place[6]) if any(place) else UNSHARDED


def _allocate_encoded(
    x: torch.Tensor, offsets: torch.Tensor | None, padded_rows: int, specs: list[int], swizzle: bool, *rest: Any
) -> list[torch.Tensor]:
    groups, cols, forms = RowGroups(offsets, x.shape[0], padded_rows), x.shape[1], (*rest[6:], _PACKED_FORMS)[0]
    outputs: list[torch.Tensor] = []
    for spec, transposed in _wanted(specs):
        outputs += _FORMS[forms[transposed]].empty(x, groups, transposed)
        shapes = groups.block_shape(cols, transposed), groups.scale_shape(spec, cols, transposed)
        outputs += _empty_scales(x, *shapes, swizzle)
    return outputs


def _room_for_amaxes(specs: list[QuantSpec], outs: list[Packed]) -> Sequence[torch.Tensor]:
    """An amax has the shape of its tensor scale. Two that must be equal are one tensor."""
    first = outs[0].tensor_scale
    if len(specs) == 2 and share_amax(*specs):
        return (torch.empty_like(first),) * 2
    if len(specs) == 2 and first.shape == outs[1].tensor_scale.shape:
        return first.new_empty((2, *first.shape)).unbind()  # a GPU clears neighbours in one launch
    return [torch.empty_like(out.tensor_scale) for out in outs]


def _fill_encoded(
    outputs: list[torch.Tensor],
    x: torch.Tensor,
    offsets: torch.Tensor | None,
    padded_rows: int,
    specs: list[int],
    swizzle: bool,
    rowwise_amax: torch.Tensor | None,
    transposed_amax: torch.Tensor | None,
    keys: list[int],
    draw: torch.Tensor | None,
    place: list[int],
    backend: str,
    forms: Sequence[int] = _PACKED_FORMS,
) -> None:
    x, groups, kernels = x.contiguous(), RowGroups(offsets, x.shape[0], padded_rows), get_backend(x.device, backend)
    wanted, given = _wanted(specs), (rowwise_amax, transposed_amax)
    layouts = split_outputs(outputs, specs, forms, 2 + swizzle)
    outs = [Packed(codes, *scales) for codes, _, scales in layouts]
    room = _room_for_amaxes([spec for spec, _ in wanted], outs)
    operands: list[Operand | None] = [None, None]
    unmeasured: list[Operand | None] = [None, None]
    for (spec, layout), out, (_, values, _), fresh in zip(wanted, outs, layouts, room, strict=True):
        amax, compact = given[layout], forms[layout] == Form.COMPACT
        operands[layout] = Operand(spec, fresh if amax is None else amax, out, keys[layout], values, compact)
        if amax is None and spec.tensor_scale != "none" and not (unmeasured[0] and unmeasured[0].amax is fresh):
            unmeasured[layout] = operands[layout]
    if unmeasured[0] or unmeasured[1]:
        kernels.amax(x, groups, unmeasured[0], unmeasured[1])
    kernels.encode(x, groups, operands[0], operands[1], draw, _placement(place))


# It measures an amax that it is not given. Power-of-two tensor scales take the next two ops instead.
encode = define(
    "encode(Tensor x, Tensor? offsets, SymInt padded_rows, int[] specs, bool swizzle, Tensor? rowwise_amax, "
    "Tensor? transposed_amax, int[] keys, Tensor? draw, SymInt[] placement, str backend, int[] forms=[0, 0]) "
    "-> Tensor[]",
    _allocate_encoded,
    _fill_encoded,
    lambda x, *_: (x,),
)


def _allocate_drafts(
    x: torch.Tensor, offsets: torch.Tensor | None, padded_rows: int, specs: list[int], forms: list[int], *_: Any
) -> list[torch.Tensor]:
    groups, wanted = RowGroups(offsets, x.shape[0], padded_rows), _wanted(specs)
    outputs: list[torch.Tensor] = []
    for _spec, transposed in wanted:
        outputs += _FORMS[forms[transposed]].empty(x, groups, transposed)
        outputs.append(x.new_empty(groups.block_shape(x.shape[1], transposed), dtype=torch.int16))
    return [*outputs, x.new_empty((len(wanted), groups.size, 1), dtype=torch.float32)]


def _fill_drafts(
    outputs: list[torch.Tensor],
    x: torch.Tensor,
    offsets: torch.Tensor | None,
    padded_rows: int,
    specs: list[int],
    forms: list[int],
    keys: list[int],
    draw: torch.Tensor | None,
    place: list[int],
    backend: str,
) -> None:
    operands = [
        Operand(spec, amax, Draft(codes, wide_scales), keys[layout], values, forms[layout] == Form.COMPACT)
        for (spec, layout), (codes, values, (wide_scales,)), amax in zip(
            _wanted(specs), split_outputs(outputs, specs, forms, 1), outputs[-1].unbind(), strict=True
        )
    ]
    groups, kernels = RowGroups(offsets, x.shape[0], padded_rows), get_backend(x.device, backend)
    kernels.encode(x.contiguous(), groups, *_by_layout(specs, operands), draw, _placement(place))


# The last output holds the layouts' amaxes.
draft = define(
    "draft(Tensor x, Tensor? offsets, SymInt padded_rows, int[] specs, int[] forms, int[] keys, Tensor? draw, "
    "SymInt[] placement, str backend) -> Tensor[]",
    _allocate_drafts,
    _fill_drafts,
    lambda x, *_: (x,),
)


def _allocate_narrowed(
    wide_scales: list[torch.Tensor], amaxes: list[torch.Tensor], swizzle: bool, *_: Any
) -> list[torch.Tensor]:
    pairs = zip(wide_scales, amaxes, strict=True)
    return [part for wide, amax in pairs for part in _empty_scales(wide, wide.shape, amax.shape, swizzle)]


def _fill_narrowed(
    outputs: list[torch.Tensor],
    wide_scales: list[torch.Tensor],
    amaxes: list[torch.Tensor],
    swizzle: bool,
    offsets: torch.Tensor | None,
    shape: list[int],
    specs: list[int],
    backend: str,
    *values: torch.Tensor | None,
) -> None:
    (rows, padded_rows, cols), parts = shape, 2 + swizzle
    operands = []
    for index, (spec, layout) in enumerate(_wanted(specs)):
        # The codes are not touched, so the wide scales fill their place.
        out = Packed(wide_scales[index], *outputs[index * parts : (index + 1) * parts])
        own_values = values[layout] if values else None
        operands.append(Operand(spec, amaxes[index], out, values=own_values, wide_scales=wide_scales[index]))
    kernels = get_backend(outputs[0].device, backend)
    kernels.narrow_scales(RowGroups(offsets, rows, padded_rows), cols, *_by_layout(specs, operands))


def _allocate_four(*args: Any) -> tuple[torch.Tensor, ...]:
    """An op that changes an argument cannot return a list. Values come without swizzled scales, so four are enough."""
    outputs = _allocate_narrowed(*args)
    return *outputs, *(outputs[0].new_empty(0) for _ in range(4 - len(outputs)))


_NARROWING = (
    "Tensor[] wide_scales, Tensor[] amaxes, bool swizzle, Tensor? offsets, SymInt[] shape, int[] specs, str backend"
)
# `shape` is the rows, padded rows and columns of the matrix. The second form also corrects each layout's values.
narrow_scales = define(
    f"narrow_scales({_NARROWING}) -> Tensor[]", _allocate_narrowed, _fill_narrowed, lambda wide_scales, *_: wide_scales
)
narrow_scales_and_values = define(
    f"narrow_scales_and_values({_NARROWING}, Tensor(a!)? rowwise_values, Tensor(b!)? transposed_values) "
    "-> (Tensor, Tensor, Tensor, Tensor)",
    _allocate_four,
    _fill_narrowed,
    lambda wide_scales, *_: wide_scales,
)
