"""SwiGLU and its backward pass, in two ways: by PyTorch's kernels, or inside the quantizers that read the results."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from megafp4.format import QuantizedOperand, RowGroups
from megafp4.format.producers import DOT_COLUMNS, SwiGLU, SwiGLUGradient
from megafp4.nn.passes import Call, produced_operand


def swiglu(gate_up: Tensor) -> Tensor:
    """Return silu(gate) * up as [rows, width], for `gate_up` [rows, 2 * width] with the gate's columns first."""
    gate, up = gate_up.chunk(2, dim=-1)
    return F.silu(gate) * up


def scale_rows(rows: Tensor, row_weights: Tensor | None) -> Tensor:
    """Return `rows` [rows, cols], each times its entry of `row_weights` [rows] if there are any, in their dtype."""
    return rows if row_weights is None else (rows * row_weights.unsqueeze(-1)).to(rows.dtype)


class PlainBackward:
    """The backward pass of row_weights · silu(gate) * up, as autograd would compute it.

    `used` is the activation as the second linear took it, if the gradients are to follow that.
    """

    #: [rows, parts]. Each row adds up to the gradient of its weight, once `gradients` have been quantized.
    row_dots: Tensor

    def __init__(self, gate: Tensor, up: Tensor, row_weights: Tensor | None, used: Tensor | None) -> None:
        self._gate, self._up, self._row_weights, self._silu = gate, up, row_weights, F.silu(gate)
        if row_weights is not None:
            self._hidden = self._silu * up if used is None else used

    def weighted(self, second: Call) -> QuantizedOperand:
        """Return the activation times the row weights, as the input of the `second` linear."""
        return QuantizedOperand(self._hidden.shape, second.groups, scale_rows(self._hidden, self._row_weights))

    def start_row_dots(self, d_hidden: Tensor) -> None:
        """Ask for `row_dots`, given the unweighted gradient of the activation."""
        hidden = self._hidden  # in float16, the products would leave its range
        self.row_dots = (hidden.float() if hidden.dtype == torch.float16 else hidden) * d_hidden

    def gradients(self, d_hidden: Tensor, groups: RowGroups, calls: Sequence[Call]) -> list[QuantizedOperand]:
        """Return the gradient of the output of each of the first linears' `calls`. This overwrites `d_hidden`."""
        if self._row_weights is not None:
            d_hidden.mul_(self._row_weights.unsqueeze(-1))
        rows, width = d_hidden.shape
        results = [d_hidden.new_empty(rows, 2 * width // len(calls)) for _ in calls]
        d_gate, d_up = results if len(calls) == 2 else results[0].chunk(2, dim=-1)
        torch.mul(d_hidden, self._silu, out=d_up)
        torch.ops.aten.silu_backward.grad_input(d_hidden.mul_(self._up), self._gate, grad_input=d_gate)
        return [QuantizedOperand(result.shape, groups, result) for result in results]


class FusedBackward:
    """The same, but each operand is computed by the kernel that quantizes it."""

    row_dots: Tensor

    def __init__(self, gate: Tensor, up: Tensor, row_weights: Tensor | None) -> None:
        # Saved-tensor hooks may give the two back with other strides.
        gate, up = (
            (gate, up) if gate.stride() == up.stride() and gate.stride(1) == 1 else (gate.contiguous(), up.contiguous())
        )
        self._activation = SwiGLU(gate, up, None if row_weights is None else row_weights.float().contiguous())
        self._dots: Tensor | None = None

    def weighted(self, second: Call) -> QuantizedOperand:
        """Return the activation times the row weights, as the input of the `second` linear."""
        return produced_operand(self._activation, second.groups, second)

    def start_row_dots(self, d_hidden: Tensor) -> None:
        """Ask for `row_dots`, which the gradient's kernel fills."""
        rows, width = d_hidden.shape
        self.row_dots = self._dots = d_hidden.new_empty(rows, -(-width // DOT_COLUMNS), dtype=torch.float32)

    def gradients(self, d_hidden: Tensor, groups: RowGroups, calls: Sequence[Call]) -> list[QuantizedOperand]:
        """Return the gradient of the output of each of the first linears' `calls`."""
        each = 2 * d_hidden.shape[1] // len(calls)
        columns = (range(index * each, (index + 1) * each) for index in range(len(calls)))
        producers = (SwiGLUGradient(self._activation, d_hidden, part, self._dots) for part in columns)
        return [produced_operand(producer, groups, call) for producer, call in zip(producers, calls, strict=True)]
