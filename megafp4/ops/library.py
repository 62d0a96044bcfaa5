"""The operators on quantized operands: statistics, decoding, products and padding. Callers check the arguments.

A backend of "" is the current one.
"""

from __future__ import annotations

from typing import Any

import torch

from megafp4.backends import SUMS, get_backend
from megafp4.backends.base import product_shape
from megafp4.format import BLOCK, Packed, QuantSpec, RowGroups
from megafp4.ops.defining import LIBRARY, define, needs_dispatcher, register


def _allocate_sums(x: torch.Tensor, offsets: torch.Tensor | None, padded_rows: int, *_: Any) -> torch.Tensor:
    return x.new_empty((RowGroups(offsets, x.shape[0], padded_rows).size, len(SUMS)), dtype=torch.float64)


def _fill_sums(
    sums: torch.Tensor,
    x: torch.Tensor,
    offsets: torch.Tensor | None,
    padded_rows: int,
    spec: int,
    operand: list[torch.Tensor],
    transposed: bool,
    backend: str,
) -> None:
    groups, packed = RowGroups(offsets, x.shape[0], padded_rows), Packed(*(part.contiguous() for part in operand))
    kernels = get_backend(x.device, backend)
    kernels.statistics(x.contiguous(), groups, QuantSpec.from_code(spec), packed, transposed, sums)


statistics = define(
    "statistics(Tensor x, Tensor? offsets, SymInt padded_rows, int spec, Tensor[] operand, bool transposed, "
    "str backend) -> Tensor",
    _allocate_sums,
    _fill_sums,
)


def _fill_decoded(
    out: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor, scale: torch.Tensor, *rest: Any
) -> None:
    get_backend(out.device, rest[-1]).dequantize(Packed(codes, scales, scale), out)


dequantize = define(
    "dequantize(Tensor codes, Tensor scales, Tensor tensor_scale, SymInt cols, ScalarType dtype, str backend) "
    "-> Tensor",
    lambda codes, scales, tensor_scale, cols, dtype, backend: codes.new_empty((codes.shape[0], cols), dtype=dtype),
    _fill_decoded,
)


def _allocate_values(
    operand: list[torch.Tensor],
    offsets: torch.Tensor | None,
    shape: list[int],
    transposed: bool,
    dtype: torch.dtype,
    _: str,
) -> torch.Tensor:
    scales = operand[1]
    return scales.new_empty((len(scales) if transposed else shape[0], scales.shape[1] * BLOCK), dtype=dtype)


def _fill_values(
    out: torch.Tensor,
    operand: list[torch.Tensor],
    offsets: torch.Tensor | None,
    shape: list[int],
    transposed: bool,
    _dtype: torch.dtype,
    backend: str,
) -> None:
    (rows, padded_rows, cols), (codes, scales, *scale) = shape, (part.contiguous() for part in operand)
    groups, kernels = RowGroups(offsets, rows, padded_rows), get_backend(out.device, backend)
    kernels.decode_operand(codes, scales, scale[0] if scale else None, groups, cols, transposed, out)


# `operand` is the codes and scales, and the tensor scale if the values are to include it.
decode_operand = define(
    "decode_operand(Tensor[] operand, Tensor? offsets, SymInt[] shape, bool transposed, ScalarType dtype, str backend) "
    "-> Tensor",
    _allocate_values,
    _fill_values,
    lambda operand, *_: operand,
)


def _empty_product(
    a: list[torch.Tensor],
    b: list[torch.Tensor],
    offsets: torch.Tensor | None,
    rows: int,
    padded_rows: int,
    over_contraction: bool,
    dtype: torch.dtype,
    _backend: str,
) -> torch.Tensor:
    shape = product_shape(a[0], b[0], RowGroups(offsets, rows, padded_rows), over_contraction)
    return b[0].new_empty(shape, dtype=dtype)


def _multiply(*args: Any) -> torch.Tensor:
    a, b, offsets, rows, padded_rows, over_contraction, dtype, backend = args
    kernels, groups = get_backend(b[0].device, backend), RowGroups(offsets, rows, padded_rows)
    if b[0].shape[-1] == 0 or 0 in product_shape(a[0], b[0], groups, over_contraction):
        return _empty_product(*args).zero_()
    left = Packed(*a) if len(a) > 1 else a[0].contiguous()
    return kernels.product(left, Packed(*b), groups, over_contraction, dtype)


_gemm = register(
    "gemm(Tensor[] a, Tensor[] b, Tensor? offsets, SymInt rows, SymInt padded_rows, bool over_contraction, "
    "ScalarType dtype, str backend) -> Tensor",
    _multiply,
    _empty_product,
)


def gemm(a: list[torch.Tensor], b: list[torch.Tensor], *rest: Any) -> torch.Tensor:
    """The backend makes the result, since PyTorch's products bring their own."""
    return (_gemm if needs_dispatcher(*a, *b) else _multiply)(a, b, *rest)


def _fill_product(
    _: None,
    out: torch.Tensor,
    a: list[torch.Tensor],
    b: list[torch.Tensor],
    offsets: torch.Tensor | None,
    rows: int,
    padded_rows: int,
    over_contraction: bool,
    accumulate: bool,
    backend: str,
) -> None:
    kernels = get_backend(out.device, backend)
    if out.numel() == 0 or b[0].shape[-1] == 0:
        if not accumulate:
            out.zero_()
        return
    left = Packed(*a) if len(a) > 1 else a[0].contiguous()
    kernels.gemm(left, Packed(*b), RowGroups(offsets, rows, padded_rows), over_contraction, out, accumulate)


gemm_into = define(
    "gemm_into(Tensor(a!) out, Tensor[] a, Tensor[] b, Tensor? offsets, SymInt rows, SymInt padded_rows, "
    "bool over_contraction, bool accumulate, str backend) -> ()",
    lambda *args: None,
    _fill_product,
    lambda out, a, b, *_: (out, *a, *b),
)


def _fill_repadded(
    out: torch.Tensor,
    x: torch.Tensor,
    offsets: torch.Tensor,
    rows: int,
    padded_rows: int,
    to_padded: bool,
    backend: str,
) -> None:
    get_backend(x.device, backend).pad_rows(x.contiguous(), out, RowGroups(offsets, rows, padded_rows), to_padded)


pad_rows = define(
    "pad_rows(Tensor x, Tensor offsets, SymInt rows, SymInt padded_rows, bool to_padded, str backend) -> Tensor",
    lambda x, offsets, rows, padded_rows, to_padded, backend: x.new_empty(
        padded_rows if to_padded else rows, x.shape[1]
    ),
    _fill_repadded,
)


def _keep_padding(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    _, ctx.offsets, ctx.rows, ctx.padded_rows, ctx.to_padded, ctx.backend = inputs


def _reverse_padding(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    return pad_rows(gradient, ctx.offsets, ctx.rows, ctx.padded_rows, not ctx.to_padded, ctx.backend), *[None] * 5


torch.library.register_autograd("megafp4::pad_rows", _reverse_padding, setup_context=_keep_padding, lib=LIBRARY)


def _fill_offsets(out: torch.Tensor, splits: torch.Tensor, rows: int, capacity: int, align: int, backend: str) -> None:
    get_backend(out.device, backend).group_offsets(splits.contiguous(), out, rows, capacity, align)


group_offsets = define(
    "group_offsets(Tensor splits, SymInt rows, SymInt capacity, int align, str backend) -> Tensor",
    lambda splits, *_: splits.new_empty(2, splits.shape[0] + 1),
    _fill_offsets,
)
