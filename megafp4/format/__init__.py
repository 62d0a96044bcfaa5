"""The NVFP4 format: its number types, the quantization options and the tensor containers."""

from megafp4.format.layout import (
    BLOCK,
    UNSHARDED,
    Axis,
    Decoded,
    Draft,
    Form,
    Packed,
    Placement,
    RowGroups,
    block_count,
)
from megafp4.format.spec import QuantSpec
from megafp4.format.tensor import FLOAT_DTYPES, GroupedNVFP4Tensor, NVFP4Tensor

__all__ = [
    "BLOCK",
    "FLOAT_DTYPES",
    "UNSHARDED",
    "Axis",
    "Decoded",
    "Draft",
    "Form",
    "GroupedNVFP4Tensor",
    "NVFP4Tensor",
    "Packed",
    "Placement",
    "QuantSpec",
    "RowGroups",
    "block_count",
]
