"""NVFP4 layers: two passes over tensors, and thin modules around them."""

from megafp4.format import QuantizedOperand
from megafp4.nn.calibration import freeze_input_scales, record_input_amaxes
from megafp4.nn.core import LinearCore
from megafp4.nn.linear import ColumnParallelLinear, GroupedLinear, Linear, RowParallelLinear
from megafp4.nn.owners import drop_cached_weights, hold_weights
from megafp4.nn.padding import RowPadding, RowUnpadding
from megafp4.nn.plan import Plan

__all__ = [
    "ColumnParallelLinear",
    "GroupedLinear",
    "Linear",
    "LinearCore",
    "Plan",
    "QuantizedOperand",
    "RowPadding",
    "RowParallelLinear",
    "RowUnpadding",
    "drop_cached_weights",
    "freeze_input_scales",
    "hold_weights",
    "record_input_amaxes",
]
