"""The forward and the backward pass of a whole SwiGLU MLP, dense or of experts.

    gate, up = x · firstᵀ           one stacked weight, or one for each
    output = row weights · (silu(gate) * up) · secondᵀ

Of what lies between the linears, only `gate` and `up` are saved as floats. Where a recipe's tensor scales are powers of
two, the activation and its gradient are computed by their quantizers, and tokens on a `Route` travel in 4 bits.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megafp4.backends.encoding import Target, draft_records
from megafp4.backends.kernels import decode_matrix
from megafp4.format import Draw, QuantizedOperand, RowGroups
from megafp4.format.checks import check_memory
from megafp4.format.producers import DraftedRows, SwiGLU
from megafp4.moe.activation import FusedBackward, PlainBackward, produced_operand
from megafp4.moe.route import Route
from megafp4.nn.core import LinearCore
from megafp4.nn.function import Call, SavedInput, begin_backward, forward_pass, gradient_operand, gradients_of
from megafp4.nn.operands import Quantizer
from megafp4.parallel import all_reduce


class Linear(NamedTuple):
    """One linear of the MLP in one call: its input as `begin` made it, and what shares its weight's tensor scale."""

    call: Call
    x: QuantizedOperand
    fused_with: Sequence[Tensor]


class Saved(NamedTuple):
    """What describes the saved tensors. They are the first linears' outputs, then `counts` of each linear's input."""

    calls: list[Call]
    inputs: list[SavedInput]
    counts: list[int]
    route: Route | None
    needs_row_weights: bool


def begin(
    cores: Sequence[LinearCore],
    x: Tensor,
    weights: Sequence[Tensor],
    fused_with: Sequence[Tensor],
    m_splits: Any,
    route: Route | None,
    dtype: torch.dtype,
    needs: Sequence[bool],
    in_order: bool,
) -> list[Linear]:
    """Begin the call of each linear, the second one last.

    `fused_with` is empty, or has a matrix for each first linear. `needs` says whether `x`, the row weights and each of
    `weights` want a gradient, and then whether gradients are enabled.
    """
    needs_dx, needs_row_weights, *needs_firsts, needs_second, enabled = needs

    def begin_one(index: int, x: Tensor, splits: Any, needs_dx: bool, needs_dw: bool) -> Linear:
        others, needs = fused_with[index : index + 1], [needs_dx, needs_dw, enabled]
        return Linear(*cores[index].begin_call(x, weights[index], others, splits, dtype, needs, in_order), others)

    # Of an input that does not exist yet, a call needs only the shape.
    nothing = x.new_empty(())
    rows = x if route is None else nothing.expand(route.rows, x.shape[1])
    firsts = [begin_one(index, rows, m_splits, needs_dx, needs_dw) for index, needs_dw in enumerate(needs_firsts)]
    hidden = nothing.expand(cores[0].plan.output_rows(len(rows)), weights[-1].shape[-1])
    # A gradient that travels in 4 bits does so in its row-wise layout, whose noise the schedule must then provide for.
    needs_hidden = needs_dx or needs_row_weights or any(needs_firsts) or (route is not None and needs_second)
    groups = None if m_splits is None else firsts[0].x.groups
    return [*firsts, begin_one(len(firsts), hidden, groups, needs_hidden, needs_second)]


def forward(
    linears: Sequence[Linear],
    x: Tensor,
    row_weights: Tensor | None,
    weights: Sequence[Tensor],
    route: Route | None,
    needs_row_weights: bool,
) -> tuple[Tensor, Saved, list[Tensor]]:
    """Return the output, and what to save for `backward`."""
    (*firsts, (second, hidden, _)), results = linears, []
    for (call, rows, fused_with), weight in zip(firsts, weights, strict=False):
        if route is not None:
            rows = _sent(x, route, rows.groups, call, call.layer.input, call.draws.tokens)
        results.append(forward_pass(call, rows, weight, fused_with))
        results[-1][1].gradient_dtype = x.dtype
    outputs = [output for output, _, _ in results]
    gate, up = _gate_and_up(outputs)

    if second.layer.input.drafts:
        hidden = produced_operand(SwiGLU(gate, up), hidden.groups, second)
    else:
        hidden.source = F.silu(gate) * up
    call = second if row_weights is None else _before_weighting(second, needs_row_weights)
    results.append(forward_pass(call, hidden, weights[-1], ()))
    out, saved_hidden, _ = results[-1]
    saved_hidden.gradient_dtype = gate.dtype
    if row_weights is not None:
        out.mul_(row_weights.unsqueeze(-1))

    _, inputs, tensors = zip(*results, strict=True)
    saved = Saved([each.call for each in linears], list(inputs), list(map(len, tensors)), route, needs_row_weights)
    return out if route is None else route.to_tokens(out), saved, sum(tensors, outputs)


def backward(
    saved: Saved, tensors: Sequence[Tensor], row_weights: Tensor | None, weights: Sequence[Tensor], dy: Tensor
) -> list[Tensor | None]:
    """Return the gradients of the input, of the row weights and of each of `weights`, or None for those not needed."""
    (*firsts, second), saved_hidden, route, remaining = saved.calls, saved.inputs[-1], saved.route, iter(tensors)
    gate, up = _gate_and_up([next(remaining) for _ in firsts])
    *inputs, hidden = (
        each.restore([next(remaining) for _ in range(count)]) if count else None
        for each, count in zip(saved.inputs, saved.counts, strict=True)
    )
    wanted = [call for call in firsts if call.schedule.needs_dx or call.schedule.needs_dw]
    # With row weights, the activation was saved only if the backward pass follows the forward pass's 4 bits.
    used = decode_matrix(second.layer.backend, hidden) if hidden and row_weights is not None else None
    drafts = second.layer.input.drafts and all(call.layer.gradient.drafts for call in firsts)
    fuses = drafts and used is None and len(wanted) == len(firsts)
    activation = FusedBackward(gate, up, row_weights) if fuses else PlainBackward(gate, up, row_weights, used)

    # The second linear takes the unweighted gradient. So its weight's gradient needs the weighted activation.
    if row_weights is not None:
        hidden = activation.weighted(saved_hidden.groups) if second.schedule.needs_dw else None
    check_memory("the gradient", dy)
    draw = begin_backward(second, dy.device)
    if route is None:
        gradient = gradient_operand(second, saved_hidden, dy)
    else:
        gradient = _sent(dy.contiguous(), route, saved_hidden.groups, second, second.layer.gradient, draw)
    d_hidden, second_gradient = gradients_of(second, draw, gradient, hidden, weights[-1], gate.dtype)
    del gradient, hidden

    # The gradient of a row's weight is dy · output, which equals d_hidden · activation. So no output is saved.
    dx, first_gradients = None, [None] * len(firsts)
    if saved.needs_row_weights:
        activation.start_row_dots(d_hidden)
    for index, gradient in enumerate(activation.gradients(d_hidden, saved_hidden.groups, firsts) if wanted else []):
        if (call := firsts[index]) in wanted:
            arguments = gradient, inputs[index], weights[index], saved.inputs[index].gradient_dtype
            part, first_gradients[index] = gradients_of(call, begin_backward(call, dy.device), *arguments)
            dx = part if dx is None else dx.add_(part)
    weights_gradient = None
    if saved.needs_row_weights and row_weights is not None:
        weights_gradient = activation.row_dots.sum(dim=1, dtype=torch.float32)
        if second.layer.plan.exchanges("row"):
            all_reduce(weights_gradient, second.layer.plan.group).wait()
        weights_gradient = weights_gradient.to(row_weights.dtype)
    dx = dx if route is None or dx is None else route.to_tokens(dx)
    return [dx, weights_gradient, *first_gradients, second_gradient]


def _gate_and_up(outputs: Sequence[Tensor]) -> Sequence[Tensor]:
    return outputs if len(outputs) == 2 else outputs[0].chunk(2, dim=-1)


def _before_weighting(call: Call, needs_row_weights: bool) -> Call:
    """Return the second linear's `call`, changed to save only what the backward pass cannot make from gate and up."""
    schedule, quantizer = call.schedule, call.layer.input
    if quantizer.follows_forward:
        schedule = schedule._replace(needs_dw=schedule.needs_dw or needs_row_weights)
    else:
        rowwise = schedule.input and quantizer.encoder(schedule.input.targets.rowwise, None)
        schedule = schedule._replace(needs_dw=False, input=rowwise)
    return dataclasses.replace(call, schedule=schedule)


def _sent(
    tokens: Tensor, route: Route, groups: RowGroups, call: Call, quantizer: Quantizer, draw: Draw
) -> QuantizedOperand:
    """Return the rows that this rank's experts get of `tokens`. If the recipe allows it, they travel in 4 bits."""
    operand, exchange = QuantizedOperand((route.rows, tokens.shape[1]), groups), route.exchange
    if quantizer.travels:
        assert quantizer.specs.rowwise is not None
        target = Target(quantizer.specs.rowwise, key=quantizer.keys[0])
        first_token = exchange.first_token if exchange else 0
        records = draft_records(quantizer.backend, tokens, target, draw, first_token)
        operand.producer = DraftedRows(*route.send(records), tokens.shape[1])
    # Statistics compare the 4 bits with the floats, and never change a result.
    if not quantizer.travels or (exchange.measured if exchange else call.recorder is not None):
        operand.source = route.to_experts(tokens)
    return operand
