"""The steps of quantizing, for both layouts of a matrix at once. And the way back.

They are `measure`, a reduction over ranks if need be, and `encode`. With a power-of-two tensor scale they are `draft`,
the reduction, and `narrow`, which reads the matrix once.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from megafp4.backends import get_backend
from megafp4.format import BLOCK, UNSHARDED, Decoded, Form, Packed, Placement, QuantSpec, RowGroups
from megafp4.format.layout import block_count
from megafp4.ops import encoding, library
from megafp4.ops.groups import pad_rows, unpad_rows

T = TypeVar("T")
#: Something for the row-wise layout and for the transposed one; None where a layout is not wanted.
Layouts = tuple[T | None, T | None]
Forms = tuple[Form, Form]
PACKED: Forms = (Form.PACKED, Form.PACKED)


class Drafts(NamedTuple):
    """What `draft` made of a matrix. `layouts` has the codes, values and wide scales of each one that is wanted."""

    groups: RowGroups
    cols: int
    specs: Layouts[QuantSpec]
    layouts: list[tuple[torch.Tensor, torch.Tensor | None, Sequence[torch.Tensor]]]
    amaxes: Layouts[torch.Tensor]


def _codes(specs: Layouts[QuantSpec]) -> list[int]:
    rowwise, transposed = specs
    return [-1 if rowwise is None else rowwise.code, -1 if transposed is None else transposed.code]


def measure(x: torch.Tensor, groups: RowGroups, specs: Layouts[QuantSpec], backend: str = "") -> Layouts[torch.Tensor]:
    """Each layout's amax, which a single-level spec does not have. Two that must be equal are one tensor."""
    rowwise, transposed = (spec if spec and spec.tensor_scale != "none" else None for spec in specs)
    if rowwise is None and transposed is None:
        return None, None
    shared = encoding.share_amax(rowwise, transposed)
    codes = _codes((rowwise, None if shared else transposed))
    amaxes = encoding.amax(x, groups.offsets, groups.padded_rows, codes, backend)
    return amaxes[0] if rowwise else None, amaxes[-1] if transposed else None


def raise_to_fused(
    amax: torch.Tensor | None, others: Sequence[torch.Tensor], spec: QuantSpec | None, backend: str = ""
) -> None:
    """Raise a matrix's row-wise amax, in place, to that of the matrices with which it shares a tensor scale."""
    if amax is not None and spec is not None and spec.one_scale:
        for other in others:
            amax.clamp_(min=measure(other, RowGroups.dense(len(other)), (spec, None), backend)[0])


def _by_layout(specs: Layouts[QuantSpec], wanted: Sequence[T]) -> Layouts[T]:
    return wanted[0] if specs[0] else None, wanted[-1] if specs[1] else None


def _place(placement: Placement) -> list[int]:
    return [*placement.rows, *placement.cols, placement.first_group]


def _swizzles(like: torch.Tensor, backend: str) -> bool:
    return not like.is_meta and get_backend(like.device, backend).swizzles(like.device)


def _in_form(packed: Packed, values: torch.Tensor | None, scaled: bool) -> Packed | Decoded:
    if values is None:
        return packed
    return Decoded(values, None if scaled else packed.tensor_scale, packed if len(packed.codes) else None)


def one_pass(specs: Layouts[QuantSpec]) -> bool:
    """Whether `draft` can make these layouts."""
    rowwise, transposed = specs
    return bool(rowwise or transposed) and all(spec is None or spec.power_of_two for spec in specs)


def draft(
    x: torch.Tensor,
    groups: RowGroups,
    specs: Layouts[QuantSpec],
    keys: Sequence[int] = (0, 0),
    draw: torch.Tensor | None = None,
    placement: Placement = UNSHARDED,
    backend: str = "",
    forms: Forms = PACKED,
) -> Drafts:
    """The codes, wide scales and amaxes of layouts with power-of-two tensor scales."""
    codes = _codes(specs)
    outputs = encoding.draft(
        x, groups.offsets, groups.padded_rows, codes, forms, keys, draw, _place(placement), backend
    )
    amaxes = outputs[-1].unbind()
    amaxes = _by_layout(specs, amaxes[:1] if encoding.share_amax(*specs) else amaxes)
    return Drafts(groups, x.shape[1], specs, encoding.split_outputs(outputs, codes, forms, 1), amaxes)


def narrow(drafts: Drafts, amaxes: Layouts[torch.Tensor] = (None, None), backend: str = "") -> Layouts[Any]:
    """Finish the drafts, as `encode` would have made them. An amax that is not given is the draft's own."""
    groups, cols, specs, layouts, own = drafts
    chosen = [own[layout] if amax is None else amax for layout, amax in enumerate(amaxes) if specs[layout]]
    wide_scales, values = [others[0] for _, _, others in layouts], _by_layout(specs, [parts[1] for parts in layouts])
    swizzle, shape = _swizzles(wide_scales[0], backend), [groups.rows, groups.padded_rows, cols]
    arguments = wide_scales, chosen, swizzle, groups.offsets, shape, _codes(specs), backend
    if values[0] is None and values[1] is None:
        scales = encoding.narrow_scales(*arguments)
    else:
        scales = encoding.narrow_scales_and_values(*arguments, *values)
    parts = 2 + swizzle
    finished = [
        _in_form(Packed(codes, *scales[index * parts : (index + 1) * parts]), decoded, scaled=True)
        for index, (codes, decoded, _) in enumerate(layouts)
    ]
    return _by_layout(specs, finished)


def encode(
    x: torch.Tensor,
    groups: RowGroups,
    specs: Layouts[QuantSpec],
    amaxes: Layouts[torch.Tensor] = (None, None),
    keys: Sequence[int] = (0, 0),
    draw: torch.Tensor | None = None,
    placement: Placement = UNSHARDED,
    backend: str = "",
    forms: Forms = PACKED,
) -> Layouts[Any]:
    """Each layout as `Packed`, or `Decoded` if its form says so. An amax that is not given is measured."""
    rowwise, transposed = specs
    if rowwise is None and transposed is None:
        return None, None
    if one_pass(specs):
        return narrow(draft(x, groups, specs, keys, draw, placement, backend, forms), amaxes, backend)
    if rowwise and transposed and rowwise.power_of_two != transposed.power_of_two:
        rest = amaxes, keys, draw, placement, backend, forms
        return encode(x, groups, (rowwise, None), *rest)[0], encode(x, groups, (None, transposed), *rest)[1]
    codes, swizzle = _codes(specs), _swizzles(x, backend)
    outputs = encoding.encode(
        x, groups.offsets, groups.padded_rows, codes, swizzle, *amaxes, keys, draw, _place(placement), backend, forms
    )
    layouts = encoding.split_outputs(outputs, codes, forms, 2 + swizzle)
    return _by_layout(specs, [_in_form(Packed(codes, *scales), values, False) for codes, values, scales in layouts])


def compare(
    x: torch.Tensor, groups: RowGroups, spec: QuantSpec, operand: Packed, transposed: bool, backend: str = ""
) -> torch.Tensor:
    """float64 [groups, SUMS] of an operand that was made from `x`."""
    if len(operand.codes) != len(operand.scales):  # Form.COMPACT
        operand = operand._replace(codes=pad_rows(operand.codes, groups, backend))
    return library.statistics(x, groups.offsets, groups.padded_rows, spec.code, operand[:3], transposed, backend)


def decode_operand(
    operand: Packed, groups: RowGroups, cols: int, transposed: bool, dtype: torch.dtype, scaled: bool, backend: str = ""
) -> torch.Tensor:
    """The values of `Decoded` in one pass, on a backend that `decodes_operands`. `scaled` includes the tensor scale."""
    shape = [groups.rows, groups.padded_rows, cols]
    return library.decode_operand(list(operand[: 2 + scaled]), groups.offsets, shape, transposed, dtype, backend)


def decode_rows(
    operand: Packed, group: int, rows: slice, cols: int, transposed: bool, dtype: torch.dtype, backend: str = ""
) -> torch.Tensor:
    """Some padded rows of one group, of the matrix that an operand was made from. They must start on a block."""
    codes, scales, tensor_scale, _ = operand
    if transposed:
        first, end = rows.start // BLOCK, block_count(rows.stop)
        codes, scales = codes[:, first * BLOCK // 2 : end * BLOCK // 2], scales[:, first:end]
        return library.dequantize(codes, scales, tensor_scale[group, None], rows.stop - rows.start, dtype, backend).t()
    tensor_scale = tensor_scale[:, rows] if tensor_scale.shape[1] > 1 else tensor_scale[group % len(tensor_scale), None]
    return library.dequantize(codes[rows], scales[rows], tensor_scale, cols, dtype, backend)


def decode(rowwise: Packed, groups: RowGroups, cols: int, backend: str = "") -> torch.Tensor:
    """The whole matrix that a row-wise operand was made from, in float32, to quantize it again."""
    codes, scales, tensor_scale, _ = rowwise
    if len(tensor_scale) > 1:
        tensor_scale = tensor_scale[groups.group_of_rows(padded=True)].t()
    return unpad_rows(library.dequantize(codes, scales, tensor_scale, cols, torch.float32, backend), groups, backend)
