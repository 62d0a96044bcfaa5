"""Checking the arguments of a layer's call, and what follows from them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from megafp4.format import NVFP4Tensor, QuantizedOperand, RowGroups
from megafp4.format.checks import check_float_tensor, check_same_device
from megafp4.format.layout import make
from megafp4.nn.operands import ResolvedLayer
from megafp4.ops.groups import Splits, check_split_sum, gemm_alignment, read_splits, row_groups

#: What a core takes as its input and as its weight.
FloatsOrQuantized = torch.Tensor | QuantizedOperand | NVFP4Tensor
QUANTIZED = (QuantizedOperand, NVFP4Tensor)


def unwrap(name: str, value: FloatsOrQuantized) -> tuple[Any, Any]:
    """Return the argument `name` as a checked tensor or `QuantizedOperand`, and its floats if it has any."""
    if not isinstance(value, QUANTIZED):
        check_float_tensor(name, value)
        return value, value
    operand = QuantizedOperand.from_tensor(value) if isinstance(value, NVFP4Tensor) else value
    operand.check(name, gemm_alignment(operand.device))
    return operand, operand.source


def check_call(core: Any, x: Any, weight: Any, floats: Any, bias: Any, m_splits: Any, fused: Sequence[Any]) -> None:
    """Raise unless the arguments of a call of `core` fit each other. `floats` are the weight's."""
    shape, grouped = weight.shape, m_splits is not None
    if isinstance(x, QuantizedOperand):
        grouped = x.groups.offsets is not None
        if m_splits is not None or (grouped and x.groups.size != shape[0]):
            raise ValueError(f"{core.name}: a quantized x takes no m_splits, and has one group for each expert")
    if x.device != weight.device:
        check_same_device(x=x, weight=weight)
    if len(shape) != 2 + grouped:
        raise ValueError(f"{core.name}: weight must be [out, in], or [groups, out, in] with m_splits")
    if x.shape[-1] != shape[-1]:
        raise ValueError(f"{core.name}: x must have {shape[-1]} features, got shape {list(x.shape)}")
    if bias is not None:
        check_float_tensor("bias", bias)
        if bias.device != x.device:
            check_same_device(x=x, bias=bias)
        if bias.shape != shape[:-1]:
            raise ValueError(f"{core.name}: bias must have shape {list(shape[:-1])}, got {list(bias.shape)}")
    for other in fused:
        check_float_tensor("each of fused_with", other)
        check_same_device(weight=weight, fused_with=other)
        if other.dim() != 2:
            raise ValueError(f"{core.name}: fused_with must hold matrices, got shape {list(other.shape)}")
    if core.plan.split is not None:
        core.plan.check_call(core.name, x.shape, shape, core.is_quantized)
    if core.fuse_main_grad and floats is not None and floats.requires_grad and torch.is_grad_enabled():
        main_grad = getattr(floats, "main_grad", None)
        if main_grad is None or (main_grad.shape, main_grad.device) != (shape, weight.device):
            raise ValueError(f"{core.name}: fuse_main_grad needs weight.main_grad, in the weight's shape and device")


def accept(layer: ResolvedLayer, role: str, given: QuantizedOperand, needs_transposed: bool) -> QuantizedOperand:
    """Return a copy of a caller's operand for the passes to add layouts to, if it goes with the recipe's others."""
    for layout, spec in zip((given.rowwise, given.transposed), getattr(layer, role).specs, strict=True):
        if layout is not None and layout.spec.hadamard != bool(spec and spec.hadamard):
            raise ValueError(f"{layer.name}: the quantized {role} must be rotated exactly where the recipe's is")
    layout, transposed = given.best_layout(True)
    if needs_transposed and layout is not None and layout.spec.hadamard and not transposed:
        raise ValueError(f"{layer.name}: the backward pass cannot be made from a rotated {role} alone")
    if role == "weight" and given.groups[1:3] != layer.weight_groups(given)[1:3]:
        raise ValueError(f"{layer.name}: the quantized weight must have one group for each expert")
    # Its amax belongs to the recipe that it was made by.
    return QuantizedOperand(given.shape, given.groups, given.source, given.rowwise, given.transposed)


def output_dtype(device: torch.device, x: torch.Tensor | None, weight: torch.Tensor | None) -> torch.dtype:
    """Return autocast's dtype, or else that of the first of the floats that is there, or else float32."""
    if torch._C._is_any_autocast_enabled() and device.type != "meta" and torch.is_autocast_enabled(device.type):
        return torch.get_autocast_dtype(device.type)
    return x.dtype if x is not None else torch.float32 if weight is None else weight.dtype


def needed_gradients(*tensors: torch.Tensor | None) -> list[bool]:
    """Return whether each of `tensors` wants a gradient."""
    enabled = torch.is_grad_enabled()
    return [enabled and tensor is not None and tensor.requires_grad for tensor in tensors]


def splits_as_tensor(m_splits: Splits | None, count: int, rows: int) -> torch.Tensor | None:
    """Return the `count` splits of `rows` rows as an op takes them."""
    sizes = m_splits
    if m_splits is not None and not torch.compiler.is_compiling():
        sizes = read_splits(m_splits, count)
        if isinstance(sizes, list):  # on meta and fake tensors, the op that would check them never runs
            check_split_sum(sizes, rows)
    return sizes if isinstance(sizes, torch.Tensor | None) else torch.tensor(sizes, device="cpu")


def token_groups(
    layer: ResolvedLayer,
    rows: int,
    device: torch.device,
    m_splits: Splits | None,
    count: int | None = None,
    is_routed: bool = False,
) -> RowGroups:
    """Return the groups of an input's `rows` rows. With `m_splits`, there must be `count` of them.

    Splits that `is_routed` are the counts of a `Dispatch`, which always add up.
    """
    if m_splits is None:
        return make(RowGroups, (None, rows, rows, None))
    return row_groups(
        read_splits(m_splits, count), rows, layer.backend.group_alignment(device), device, layer.backend, is_routed
    )
