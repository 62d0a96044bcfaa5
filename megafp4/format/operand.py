"""The type in which a layer holds its input, its weight and its gradient."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import torch

from megafp4.format.checks import check_float_tensor
from megafp4.format.layout import BLOCK, Packed, RowGroups, as_matrix
from megafp4.format.producers import Producer
from megafp4.format.spec import QuantSpec
from megafp4.format.tensor import NVFP4Tensor, check_packed

T = TypeVar("T")


class Layouts(NamedTuple, Generic[T]):
    """Something for each layout of a matrix, or None where that layout is not wanted."""

    rowwise: T | None = None
    transposed: T | None = None


class Layout(NamedTuple):
    """A matrix in 4 bits, in blocks along its rows or along its columns, and the spec that made it.

    `values` is set under the decoded kinds of `Form`.
    """

    spec: QuantSpec
    packed: Packed
    values: torch.Tensor | None = None

    def in_four_bits(self) -> Layout:
        """Return the layout without its `values`, to keep it."""
        return self if self.values is None else Layout(self.spec, self.packed)


@dataclass(eq=False, slots=True)
class QuantizedOperand:
    """A tensor in the layouts that a linear's three GEMMs need. A layer's core takes it as input and as weight.

    A layer uses the layouts that are there as they are. It makes a missing one from `source`, or without that from the
    decoded `rowwise` layout.

    Attributes:
        shape: The tensor's shape, [..., columns]. Its leading dimensions are the rows of a matrix.
        groups: How those rows divide among experts. A dense tensor is one group.
        source: The floating-point tensor, if it is at hand. Gradients flow to it.
        rowwise: Blocked along each row, for a product over the columns.
        transposed: Blocked along each column, for a product over the rows.
        amax: What the tensor scale of `rowwise` was made from, if that was measured.
        producer: Inside a layer, what the quantizer reads in place of `source`.
    """

    shape: tuple[int, ...]
    groups: RowGroups
    source: torch.Tensor | None = None
    rowwise: Layout | None = None
    transposed: Layout | None = None
    amax: torch.Tensor | None = None
    producer: Producer | None = None

    @staticmethod
    def from_tensor(tensor: NVFP4Tensor) -> QuantizedOperand:
        """Return an operand that shares the memory of `tensor`, as its row-wise layout. It gets no gradient."""
        packed = tensor.packed()
        # Of the spec, only these two matter once the bytes exist.
        spec = QuantSpec(hadamard=tensor.hadamard, tensor_scale="tensor" if packed.tensor_scale.numel() == 1 else "row")
        packed = packed._replace(tensor_scale=packed.tensor_scale.contiguous())
        return QuantizedOperand(tensor.shape, RowGroups.dense(len(packed.codes)), None, Layout(spec, packed))

    @property
    def device(self) -> torch.device:
        """The device that holds it."""
        if layout := self.rowwise or self.transposed:
            return layout.packed.codes.device
        if self.producer is not None:
            return self.producer.like[2]
        if self.source is None:
            raise ValueError("a quantized operand needs a source or a layout")
        return self.source.device

    def matrix(self) -> torch.Tensor:
        """Return `source` as [rows, columns]."""
        assert self.source is not None
        return as_matrix(self.source)

    def with_source(self, source: torch.Tensor | None) -> QuantizedOperand:
        """Return an operand with the same layouts and this `source`. With None, it keeps no floats alive."""
        return QuantizedOperand(self.shape, self.groups, source, self.rowwise, self.transposed, self.amax)

    def layout_tensors(self) -> list[torch.Tensor | None]:
        """Return the four fields of `Packed` for each layout, or None for those that are missing."""
        layouts = self.rowwise, self.transposed
        return [part for layout in layouts for part in ((None,) * 4 if layout is None else layout.packed)]

    def best_layout(self, transposed: bool) -> tuple[Layout | None, bool]:
        """Return what a GEMM takes where it asks for this layout, or None for `source`; and if that is transposed."""
        layout = self.transposed if transposed else self.rowwise
        return (self.rowwise, False) if layout is None and self.source is None else (layout, transposed)

    def check(self, name: str, align: int = BLOCK) -> None:
        """Raise unless the parts fit each other, with groups padded to `align` rows. A kernel trusts their sizes."""
        if self.source is None and self.rowwise is None:
            raise ValueError(f"{name} needs a source or a rowwise layout")
        if self.source is not None:
            check_float_tensor(f"{name}.source", self.source)
        fits = self.source is None or (self.source.shape, self.source.device) == (self.shape, self.device)
        if not fits or torch.Size(self.shape[:-1]).numel() != self.groups.rows:
            raise ValueError(f"{name}'s source and groups must have its shape, {list(self.shape)}, on {self.device}")
        for transposed, layout in ((False, self.rowwise), (True, self.transposed)):
            if layout is not None:
                per_row = layout.spec.tensor_scale == "row"
                check_packed(layout.packed, self.groups, self.shape[-1], transposed, per_row, self.device, align)
