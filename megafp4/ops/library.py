"""The edge between the public functions and the kernels: operators that tracers, modes and the meta device can handle.

Each returns its result and changes no argument. A spec travels as `QuantSpec.code`, and `RowGroups` as its fields.
"""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from megafp4.backends import SUMS, get_backend, kernels
from megafp4.backends.base import product_shape
from megafp4.backends.encoding import Target, allocators, measure
from megafp4.backends.encoding import encode as encode_layouts
from megafp4.format import UNSHARDED, Draw, Layout, Layouts, Packed, QuantSpec, RowGroups
from megafp4.format.checks import PLAIN_TENSORS, has_own_dispatch
from megafp4.machine.pytorch import disable_modes, open_modes

_LIBRARY = torch.library.Library("megafp4", "DEF")
Function = TypeVar("Function", bound=Callable[..., Any])


def define(name: str, schema: str, function: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """Return `function` as the op `torch.ops.megafp4.<name>`. `fake` gives its empty results."""
    _LIBRARY.define(name + schema, tags=[torch.Tag.pt2_compliant_tag])
    _LIBRARY.impl(name, function, "CompositeExplicitAutograd")
    torch.library.register_fake(f"megafp4::{name}", fake, lib=_LIBRARY)
    return getattr(torch.ops.megafp4, name).default


def operator(fake: Callable[..., Any]) -> Callable[[Function], Function]:
    """Return a decorator that `define`s a typed function, which changes no argument, as the op of its own name."""
    return lambda function: define(
        function.__name__, torch.library.infer_schema(function, mutates_args=()), function, fake
    )


def is_traced(*tensors: Tensor | None) -> bool:
    """Return whether kernels must stay behind an op: for a tracer, or because one of `tensors` is no ordinary one."""
    if torch.compiler.is_dynamo_compiling() or torch._C._are_functorch_transforms_active():
        return True
    for tensor in tensors:
        if tensor is None:
            continue
        if (type(tensor) not in PLAIN_TENSORS and has_own_dispatch(tensor)) or tensor.is_meta or tensor.is_neg():
            return True
    # Other dispatch modes only watch, and so they may see a layer's collectives and PyTorch's own products.
    return torch._C._len_torch_dispatch_stack() > 0 and any(mode.is_infra_mode() for mode in open_modes())


def under_checkpoint_policy() -> bool:
    """Return whether a selective checkpoint is choosing which ops' results to keep. It must not keep a bare buffer."""
    return torch._C._len_torch_dispatch_stack() > 0 and any(
        type(mode).__module__ == "torch.utils.checkpoint" for mode in open_modes()
    )


def hidden_from_policy() -> contextlib.AbstractContextManager[Any]:
    """Return a context for work whose results go on changing, so that no selective checkpoint may keep them."""
    hides = not torch.compiler.is_compiling() and under_checkpoint_policy()
    return disable_modes() if hides else contextlib.nullcontext()


def _fake_amax(x: Tensor, offsets: Tensor | None, padded_rows: int, spec: int, transposed: bool) -> Tensor:
    shape = RowGroups(offsets, x.shape[0], padded_rows).scale_shape(QuantSpec.from_code(spec), x.shape[1], transposed)
    return x.new_empty(shape, dtype=torch.float32)


@operator(_fake_amax)
def amax(x: Tensor, offsets: Tensor | None, padded_rows: int, spec: int, transposed: bool) -> Tensor:
    """Return the amax of one layout of the matrix `x`."""
    groups = RowGroups(offsets, len(x), padded_rows)
    return measure(get_backend(x.device), x, groups, QuantSpec.from_code(spec), transposed)


def _fake_encode(x: Tensor, offsets: Any, padded_rows: int, spec: int, transposed: bool, *_: Any) -> list[Tensor]:
    swizzle = x.device.type != "meta" and get_backend(x.device).swizzles(x.device)
    target, groups = Target(QuantSpec.from_code(spec)), RowGroups(offsets, x.shape[0], padded_rows)
    return [make() for make in allocators(target, groups, x.shape[1], transposed, swizzle, x.device)[: 3 + swizzle]]


@operator(_fake_encode)
def encode(
    x: Tensor, offsets: Tensor | None, padded_rows: int, spec: int, transposed: bool, amax: Tensor | None, seed: int
) -> list[Tensor]:
    """Return the tensors of `Packed` for one layout of the matrix `x`. Without an `amax`, it is measured."""
    target, groups = Target(QuantSpec.from_code(spec)), RowGroups(offsets, len(x), padded_rows)
    targets = Layouts(transposed=target) if transposed else Layouts(rowwise=target)
    made = encode_layouts(get_backend(x.device), x, groups, targets, Draw(seed), UNSHARDED, Layouts(amax, amax))
    return next(filter(None, (made.rowwise, made.transposed))).packed.tensors()


@operator(lambda codes, scales, tensor_scale, cols, dtype: codes.new_empty((codes.shape[0], cols), dtype=dtype))
def dequantize(codes: Tensor, scales: Tensor, tensor_scale: Tensor, cols: int, dtype: torch.dtype) -> Tensor:
    """Return `kernels.dequantize` of a dense layout."""
    return kernels.dequantize(get_backend(codes.device), Packed(codes, scales, tensor_scale), cols, dtype)


@operator(lambda x, *_: x.new_empty((1, len(SUMS)), dtype=torch.float64))
def statistics(x: Tensor, spec: int, packed: list[Tensor]) -> Tensor:
    """Return `kernels.compare` of a dense row-wise layout."""
    layout = Layout(QuantSpec.from_code(spec), Packed(*packed))
    return kernels.compare(get_backend(x.device), x, RowGroups.dense(len(x)), layout, transposed=False)


def _fake_gemm(
    a: list[Tensor], b: list[Tensor], offsets: Any, rows: int, padded: int, over: bool, dtype: Any
) -> Tensor:
    return b[0].new_empty(product_shape(a[0], b[0], RowGroups(offsets, rows, padded), over), dtype=dtype)


@operator(_fake_gemm)
def gemm(
    a: list[Tensor], b: list[Tensor], offsets: Tensor | None, rows: int, padded: int, over: bool, dtype: torch.dtype
) -> Tensor:
    """Return `Backend.product`, `over` the contraction or not. An `a` of one tensor is floating point."""
    left, groups = Packed(*a) if len(a) > 1 else a[0].contiguous(), RowGroups(offsets, rows, padded)
    return get_backend(b[0].device).product(left, Packed(*b), groups, over, dtype)


@operator(lambda splits, *_: splits.new_empty(2, splits.shape[0] + 1))
def group_offsets(splits: Tensor, rows: int, capacity: int, align: int) -> Tensor:
    """Return the offsets of `kernels.group_offsets`."""
    return kernels.group_offsets(get_backend(splits.device), splits, rows, capacity, align)[0]


@operator(lambda x, offsets, rows, padded, to_padded, backend: x.new_empty(padded if to_padded else rows, x.shape[1]))
def pad_rows(x: Tensor, offsets: Tensor, rows: int, padded: int, to_padded: bool, backend: str) -> Tensor:
    """Return `kernels.move_rows`. It has a gradient, which runs on the same `backend`."""
    return kernels.move_rows(get_backend(x.device, backend), x, RowGroups(offsets, rows, padded), to_padded)


def _keep_padding(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, ctx.offsets, ctx.rows, ctx.padded, ctx.to_padded, ctx.backend = inputs


def _reverse_padding(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    return pad_rows(gradient, ctx.offsets, ctx.rows, ctx.padded, not ctx.to_padded, ctx.backend), *[None] * 5


torch.library.register_autograd("megafp4::pad_rows", _reverse_padding, setup_context=_keep_padding, lib=_LIBRARY)
