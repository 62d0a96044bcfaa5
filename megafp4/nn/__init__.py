"""NVFP4 layers: one autograd function, and thin modules over it."""

from megafp4.nn.calibration import freeze_input_scales, record_input_amaxes
from megafp4.nn.core import LinearCore
from megafp4.nn.linear import ColumnParallelLinear, GroupedLinear, Linear, RowParallelLinear
from megafp4.nn.padding import RowPadding, RowUnpadding
from megafp4.nn.plan import Plan

__all__ = [
    "ColumnParallelLinear",
    "GroupedLinear",
    "Linear",
    "LinearCore",
    "Plan",
    "RowPadding",
    "RowParallelLinear",
    "RowUnpadding",
    "freeze_input_scales",
    "record_input_amaxes",
]
