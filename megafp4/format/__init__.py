"""The NVFP4 format: its number types, the quantization options and the tensor containers."""

from megafp4.format.checks import FLOAT_DTYPES
from megafp4.format.layout import BLOCK, NO_DRAW, UNSHARDED, Axis, Draw, Form, Packed, Placement, RowGroups, block_count
from megafp4.format.operand import Layout, Layouts, QuantizedOperand
from megafp4.format.spec import QuantSpec
from megafp4.format.tensor import GroupedNVFP4Tensor, NVFP4Tensor

__all__ = [
    "BLOCK",
    "FLOAT_DTYPES",
    "NO_DRAW",
    "UNSHARDED",
    "Axis",
    "Draw",
    "Form",
    "GroupedNVFP4Tensor",
    "Layout",
    "Layouts",
    "NVFP4Tensor",
    "Packed",
    "Placement",
    "QuantSpec",
    "QuantizedOperand",
    "RowGroups",
    "block_count",
]
