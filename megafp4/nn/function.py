"""The forward and the backward pass of every plain, tensor-parallel and grouped linear.

    output = input · weightᵀ                from the row-wise input and the row-wise weight
    input's gradient = gradient · weight    from the row-wise gradient and the transposed weight
    weight's gradient = gradientᵀ · input   from the transposed gradient and the transposed input

Each of the three tensors is a `QuantizedOperand`. `start` measures those layouts of the call's schedule that it lacks,
and `finish` adds them to it, in place. Where the recipe has no spec for a layout, the GEMM takes the operand's floats.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from megafp4.clock import Draws, LayerClock, Moment, unknown_recompute
from megafp4.format import NO_DRAW, Draw, Layout, Packed, QuantizedOperand, RowGroups
from megafp4.format.checks import check_memory
from megafp4.nn.operands import InputScale, ResolvedLayer, Schedule
from megafp4.nn.plan import Plan
from megafp4.parallel import all_reduce, reduce_scatter_rows
from megafp4.stats.collector import Recorder


@dataclass(eq=False, slots=True)
class Call:
    """One call of a layer, from its forward pass to its backward pass. `LinearCore` sets it up."""

    layer: ResolvedLayer
    schedule: Schedule
    clock: LayerClock
    moment: Moment
    draws: Draws
    recorder: Recorder | None
    input_scale: InputScale
    grad_enabled: bool
    fuse_main_grad: bool
    #: The weight's layouts without its floats. If `caches_weight`, the layer's other calls share this object.
    kept_weight: QuantizedOperand
    caches_weight: bool
    #: The weight as it was passed. What saved-tensor hooks give back may lack the attributes that Megatron sets.
    parameter: Any


@dataclass(slots=True)
class SavedInput:
    """What describes the saved tensors of an input. They are its floats, or one of its layouts."""

    shape: tuple[int, ...]
    groups: RowGroups
    gradient_dtype: torch.dtype | None
    spec: Any = None
    transposed: bool = False

    def restore(self, tensors: Sequence[torch.Tensor]) -> QuantizedOperand:
        """Return the operand that `tensors` were saved of."""
        if self.spec is None:
            check_memory("x", tensors[0])
            return QuantizedOperand(self.shape, self.groups, source=tensors[0])
        layout = Layout(self.spec, Packed(*tensors))
        if self.transposed:
            return QuantizedOperand(self.shape, self.groups, transposed=layout)
        return QuantizedOperand(self.shape, self.groups, rowwise=layout)


def forward_pass(
    call: Call, x: QuantizedOperand, weight_floats: torch.Tensor | None, fused_with: Sequence[torch.Tensor]
) -> tuple[torch.Tensor, SavedInput, list[torch.Tensor]]:
    """Return x [tokens, in] times the weight's transpose, as [tokens, out], and what to save of `x`."""
    layer, schedule, scale = call.layer, call.schedule, call.input_scale
    weight = call.kept_weight.with_source(weight_floats)

    # Layouts that are there already, from the caller or from the cache, pass through.
    started_x = layer.input.start(x, schedule.input, call.draws.tokens, scale.given_amax)
    started_weight = layer.weight.start(weight, schedule.weight, call.draws.weight)
    if fused_with:
        layer.weight.share_scale(started_weight, fused_with)
    layer.finish(started_x, started_weight)
    wait_for_tokens = layer.input.gather(x, transposed=False)
    scale.observe(started_x, call.grad_enabled)
    if call.recorder is not None:
        _record_forward(call, call.recorder, x, weight)

    out = schedule.products.times_weight(wait_for_tokens(), weight, backward=False, dtype=schedule.products.dtype)

    if started_weight is not None:
        _keep_weight(call, weight)
    wait_for_output = _sum_over_ranks(out, layer.plan, if_split="row")
    return wait_for_output(), *_save_input(call, x)


def backward_pass(
    call: Call, saved: SavedInput, tensors: Sequence[torch.Tensor], weight_floats: torch.Tensor | None, dy: torch.Tensor
) -> tuple[torch.Tensor | None, torch.Tensor | None]:
    """Return the gradients of the input and of the weight, given that of the output, `dy` [tokens, out]."""
    check_memory("the gradient", dy)
    gradient, x = gradient_operand(call, saved, dy), saved.restore(tensors) if call.schedule.needs_dw else None
    return gradients_of(call, begin_backward(call, dy.device), gradient, x, weight_floats, saved.gradient_dtype)


def gradient_operand(call: Call, saved: SavedInput, dy: torch.Tensor) -> QuantizedOperand:
    """Return `dy` as an operand. Under sequence parallelism, it has other rows than the input had."""
    regrouped = call.layer.plan.sequence_parallel and saved.groups.offsets is None
    return QuantizedOperand(dy.shape, RowGroups.dense(dy.shape[0]) if regrouped else saved.groups, dy.contiguous())


def begin_backward(call: Call, device: torch.device) -> Draw:
    """Note that the backward pass of `call` has come, and return its noise."""
    random = call.schedule.backward_is_random
    if not call.moment.is_known and random and call.clock.latest_step is not None:
        raise unknown_recompute(call.layer.name)
    call.clock.end_call(call.moment)
    return call.clock.backward_draw(call.moment, device) if random else NO_DRAW


def gradients_of(
    call: Call,
    draw: Draw,
    gradient: QuantizedOperand,
    x: QuantizedOperand | None,
    weight_floats: torch.Tensor | None,
    dx_dtype: torch.dtype | None,
) -> tuple[Any, Any]:
    """Return the gradients of the input and of the weight that are needed. `x` is None if the weight needs none."""
    layer, schedule, needs_dx = call.layer, call.schedule, call.schedule.needs_dx
    if weight_floats is not None:
        check_memory("weight", weight_floats)
    # Without its floats, an operand's transposed layout comes from the values that the forward pass used.
    weight = call.kept_weight.with_source(None if layer.weight.follows_forward else weight_floats)
    started_weight = layer.weight.start(weight, schedule.late_weight, call.draws.weight)
    started_x = None if x is None else layer.input.start(x, schedule.late_input, draw)
    layer.finish(started_x, started_weight, layer.gradient.start(gradient, schedule.gradient, draw))
    if started_weight is not None and call.caches_weight:
        call.kept_weight.transposed = weight.transposed and weight.transposed.in_four_bits()

    # The gathers start before the first GEMM, and the reduction of its result overlaps the second.
    if needs_dx:
        wait_for_rows = layer.gradient.gather(gradient, transposed=False)
    if x is not None:
        # A gradient that stays in high precision serves both GEMMs, and is gathered once.
        same_floats = needs_dx and schedule.gradient is None
        wait_for_columns = wait_for_rows if same_floats else layer.gradient.gather(gradient, transposed=True)
        wait_for_x = layer.input.gather(x, transposed=True)
    if call.recorder is not None:
        _record_backward(call, call.recorder, gradient, weight)
        if x is not None and started_x is not None and layer.recipe.input is None:
            layer.input.record(call.recorder, x)  # its only layout was left to this pass

    wait_for_dx = dw = None
    if needs_dx:
        assert dx_dtype is not None
        partial = schedule.products.times_weight(wait_for_rows(), weight, backward=True, dtype=dx_dtype)
        wait_for_dx = _sum_over_ranks(partial, layer.plan, if_split="column")
    if x is not None:
        assert weight_floats is not None
        dw = _weight_gradient(call, weight_floats, wait_for_columns(), wait_for_x())
    return None if wait_for_dx is None else wait_for_dx(), dw


def _keep_weight(call: Call, weight: QuantizedOperand) -> None:
    """Keep what the cache or the backward pass wants of the layouts that the forward pass has made."""
    kept = call.kept_weight
    kept.amax, kept.transposed = weight.amax, weight.transposed
    if weight.rowwise is not None and (call.caches_weight or call.layer.weight.follows_forward):
        kept.rowwise = weight.rowwise.in_four_bits()


def _save_input(call: Call, x: QuantizedOperand) -> tuple[SavedInput, list[torch.Tensor]]:
    """Return the one layout of `x` that the weight gradient needs, in 4 bits unless the recipe takes its floats."""
    saved = SavedInput(x.shape, x.groups, None if x.source is None else x.source.dtype)
    if not call.schedule.needs_dw:
        return saved, []
    layout, saved.transposed = (x.rowwise, False) if call.layer.input.follows_forward else x.best_layout(True)
    if layout is None:
        return saved, [x.matrix()]
    saved.spec = layout.spec
    return saved, layout.packed.tensors()


def _sum_over_ranks(partial: torch.Tensor, plan: Plan, if_split: str) -> Callable[[], torch.Tensor]:
    """Start to add up the ranks' `partial` results if the layer is split so, and return what waits for the sum."""
    if not plan.exchanges(if_split):
        return lambda: partial
    return (reduce_scatter_rows if plan.sequence_parallel else all_reduce)(partial, plan.group).wait


def _weight_gradient(
    call: Call, weight: torch.Tensor, gradient: QuantizedOperand, x: QuantizedOperand
) -> torch.Tensor | None:
    products, parameter = call.schedule.products, call.parameter
    if not call.fuse_main_grad:
        return products.weight_gradient(gradient, x, weight.dtype)
    products.weight_gradient(gradient, x, weight.dtype, parameter.main_grad)
    if not hasattr(parameter, "grad_added_to_main_grad"):
        return None
    # Megatron's DDP hook needs some gradient in order to fire, and reads it only where zero_out_wgrad is set.
    parameter.grad_added_to_main_grad = True
    return torch.zeros_like(weight) if getattr(parameter, "zero_out_wgrad", False) else torch.empty_like(weight)


def _record_forward(call: Call, recorder: Recorder, x: QuantizedOperand, weight: QuantizedOperand) -> None:
    layer, moment, recompute = call.layer, call.moment, torch._C._current_graph_task_id() != -1
    # A checkpoint's first pass may run without gradients, which leaves a lone `input_t` to the recompute.
    if not recompute or (x.rowwise is None and not moment.input_recorded):
        layer.input.record(recorder, x)
        moment.input_recorded = x.transposed is not None
    layer.weight.record(recorder, weight)
    if not recompute and x.groups.offsets is not None and layer.plan.is_first_rank:
        recorder.add_tokens(x.groups.offsets[0].diff(), layer.plan.first_expert)


def _record_backward(call: Call, recorder: Recorder, gradient: QuantizedOperand, weight: QuantizedOperand) -> None:
    call.layer.gradient.record(recorder, gradient)
    if call.layer.recipe.weight is None and call.schedule.needs_dx:
        call.layer.weight.record(recorder, weight)
    if call.schedule.needs_dw and len(weight.shape) == 3:
        recorder.watch_gradient(call.parameter, call.fuse_main_grad, call.layer.plan.first_expert)
