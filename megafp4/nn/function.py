"""The one autograd function behind every plain, tensor-parallel and grouped linear."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.autograd.function import once_differentiable

from megafp4 import clock
from megafp4.format import Decoded, Form, Packed, QuantSpec, RowGroups
from megafp4.format.tensor import check_memory
from megafp4.nn.history import ForwardPass
from megafp4.nn.noise import NO_DRAW, Draw, PassCounter, draws_at
from megafp4.nn.operands import InputScale, Quantizer, Source, in_four_bits
from megafp4.nn.plan import Plan, Role
from megafp4.nn.products import ForwardOperand, Operand, Products
from megafp4.ops.checks import as_matrix
from megafp4.ops.encoding import share_amax
from megafp4.ops.passes import Layouts
from megafp4.parallel import Pending, all_reduce, reduce_scatter_rows
from megafp4.stats.collector import Recorder


@dataclass
class QuantizedWeight:
    """What is known of the weight. Under `mf.step`, a step's calls share one."""

    amaxes: Layouts[torch.Tensor] | None = None
    draw: Draw = NO_DRAW
    rowwise: Packed | None = None
    transposed: Packed | None = None


class Call(NamedTuple):
    """One call of a layer. `local_tokens` groups this rank's input, and `products.tokens` all that the GEMMs see."""

    quantizer: Quantizer
    products: Products
    local_tokens: RowGroups
    forward_pass: ForwardPass
    passes: PassCounter
    input_scale: InputScale
    step_weight: QuantizedWeight | None
    recorder: Recorder | None
    grad_enabled: bool
    fuse_main_grad: bool
    fused_with: Sequence[torch.Tensor]


class Context(NamedTuple):
    """What a backward pass needs beside the saved tensors."""

    call: Call
    needs_dx: bool
    needs_dw: bool
    input_dtype: torch.dtype
    gradient_specs: Layouts[QuantSpec]
    known: QuantizedWeight
    # What comes back from saved-tensor hooks may lack the attributes that Megatron puts on a parameter.
    weight_owner: Any


def _form(call: Call, role: Role, operand: str, kept: bool = False) -> Form:
    """For an operand that goes to its GEMM at once. Its 4 bits are needed too if it is `kept`, or for statistics."""
    if call.products.best_form is Form.PACKED or call.quantizer.plan.gathers(role):
        return Form.PACKED
    return call.products.form_of(operand, kept or call.recorder is not None)


def _or_plain(operand: Packed | Decoded | None, matrix: torch.Tensor) -> Operand:
    return matrix if operand is None else operand


def _sum_over_ranks(partial: torch.Tensor, plan: Plan, split: str) -> Pending[torch.Tensor]:
    if not plan.exchanges(split):
        return Pending(lambda: partial)
    return (reduce_scatter_rows if plan.sequence_parallel else all_reduce)(partial, plan.group)


def _forward_draws(call: Call, device: torch.device) -> tuple[Draw, Draw]:
    """The draws of the weight and of the input."""
    recipe = call.quantizer.recipe
    random = recipe.random_operands
    if random.isdisjoint(("input", "weight", "input_t", "weight_t")):
        return NO_DRAW, NO_DRAW
    this = call.forward_pass
    if this.position is not None:
        return draws_at(this.position, device)
    if random.isdisjoint(("input", "weight")):
        draw = call.passes.upcoming_backward(device)
        return draw, draw
    this.draw = this.draw or call.passes.forward(device)
    return this.draw, this.draw


def _backward_draw(call: Call, sources: list[Source]) -> Draw:
    if not any(spec and spec.random for source in sources for spec in source.specs):
        return NO_DRAW
    device, position = sources[0].matrix.device, call.forward_pass.position
    return call.passes.backward(device) if position is None else draws_at(position, device)[1]


def _prepare_transposed_weight(call: Call, known: QuantizedWeight, source: Source) -> None:
    source.draw = known.draw
    source.forms = Form.PACKED, _form(call, "weight", "weight_t", kept=call.step_weight is not None)


def _transposed_weight(call: Call, known: QuantizedWeight, weight: torch.Tensor, decoded: Source | None) -> Operand:
    if known.transposed is not None:
        return known.transposed
    if decoded is None and known.rowwise is not None and call.quantizer.recipe.follows_forward("weight"):
        return ForwardOperand(known.rowwise)
    assert known.amaxes is not None
    specs = (None, call.quantizer.recipe.weight_t)
    source = decoded or Source("weight", as_matrix(weight), call.products.weights, specs, known.amaxes)
    _prepare_transposed_weight(call, known, source)
    transposed = call.quantizer.encode(source)[1]
    if call.quantizer.recipe.weight is None:
        call.quantizer.record(call.recorder, source, (None, transposed))
    if call.step_weight is not None:
        known.transposed = in_four_bits(transposed)
    return _or_plain(transposed, source.matrix)


def _weight_gradient(
    call: Call, owner: Any, weight: torch.Tensor, gradient: Operand, x: Operand
) -> torch.Tensor | None:
    if not call.fuse_main_grad:
        return call.products.weight_gradient(gradient, x, weight.dtype).view(weight.shape)
    call.products.weight_gradient(gradient, x, weight.dtype, owner.main_grad)
    if not hasattr(owner, "grad_added_to_main_grad"):
        return None
    # Megatron's DDP hook needs some gradient in order to fire, and reads it only where zero_out_wgrad is set.
    owner.grad_added_to_main_grad = True
    return torch.zeros_like(weight) if getattr(owner, "zero_out_wgrad", False) else torch.empty_like(weight)


def _record_forward(
    call: Call, inputs: Source, x_operands: Layouts[Any], weights: Source, weight_operands: Layouts[Any]
) -> None:
    recorder, quantizer, this = call.recorder, call.quantizer, call.forward_pass
    if recorder is None:
        return
    recompute = clock.in_backward()
    # A checkpoint's first pass may run without gradients, which leaves a lone `input_t` to the recompute.
    if not recompute or (quantizer.recipe.input is None and not this.input_recorded):
        quantizer.record(recorder, inputs, x_operands)
        this.input_recorded = any(operand is not None for operand in x_operands)
    quantizer.record(recorder, weights, weight_operands)
    if not recompute and inputs.groups.offsets is not None and quantizer.plan.leads:
        recorder.add_tokens(inputs.groups.offsets[0].diff(), quantizer.plan.first_expert)


def forward_pass(
    call: Call, x: torch.Tensor, weight: torch.Tensor, needs_dx: bool, needs_dw: bool
) -> tuple[torch.Tensor, Context, list[torch.Tensor]]:
    """x [tokens, in] times weight [out, in] or [groups, out, in]. Of the input, one 4-bit layout is to be saved."""
    quantizer, recipe = call.quantizer, call.quantizer.recipe
    weight_draw, input_draw = _forward_draws(call, x.device)
    # An operand that follows the forward pass is made in the backward pass, from the decoded values.
    input_t = recipe.input_t if needs_dw and not recipe.follows_forward("input") else None
    weight_t = None if recipe.follows_forward("weight") else recipe.weight_t
    frozen_amax = call.input_scale.given_amax(recipe.input)
    inputs = Source("input", x, call.local_tokens, (recipe.input, input_t), draw=input_draw)
    inputs.forms = _form(call, "input", "input", recipe.follows_forward("input")), Form.PACKED
    inputs.frozen_amax, inputs.keeps_amaxes = frozen_amax, call.input_scale.observes(call.grad_enabled)
    weights = Source("weight", as_matrix(weight), call.products.weights, (recipe.weight, weight_t), draw=weight_draw)
    # Outside a step, the transposed weight is made in the backward pass rather than kept until then.
    weights.defers_transposed = not (needs_dx and call.step_weight)
    kept = call.step_weight is not None or recipe.follows_forward("weight")
    later = _form(call, "weight", "weight_t")
    weights.forms = _form(call, "weight", "weight", kept), Form.PACKED if later.decoded else later
    reused_amax = needs_dx and call.step_weight is None and share_amax(*weights.specs)
    weights.keeps_amaxes, weights.fused_with = reused_amax, call.fused_with
    known = call.step_weight or QuantizedWeight()

    quantizer.check_tokens("input", inputs.groups.rows, (recipe.input, recipe.input_t if needs_dw else None))
    gradient_specs = (recipe.gradient if needs_dx else None, recipe.gradient_t if needs_dw else None)
    quantizer.check_tokens("gradient", len(x) // quantizer.plan.ranks, gradient_specs)
    quantizer.measure([inputs, weights] if known.amaxes is None else [inputs])
    if inputs.keeps_amaxes:
        call.input_scale.observe(inputs.amaxes[0])
    x_operands = quantizer.encode(inputs)
    all_tokens = quantizer.gather("input", _or_plain(x_operands[0], x), transposed=False)
    weight_operands: Layouts[Any] = known.rowwise, known.transposed
    if known.amaxes is None:
        weight_operands = quantizer.encode(weights)
        known.rowwise, known.transposed = map(in_four_bits, weight_operands)
        known.amaxes, known.draw = weights.amaxes, weight_draw
    _record_forward(call, inputs, x_operands, weights, weight_operands)

    right = _or_plain(weight_operands[0], weights.matrix)
    out = call.products.times_weight(all_tokens.wait(), right, False, call.products.dtype)

    if call.step_weight is None and not recipe.follows_forward("weight"):
        known = QuantizedWeight(known.amaxes, known.draw)
    owner = weight if call.fuse_main_grad or call.recorder else None
    context = Context(call, needs_dx, needs_dw, x.dtype, gradient_specs, known, owner)
    operand = in_four_bits(x_operands[0 if recipe.follows_forward("input") else 1])
    saved = [x] if operand is None else operand.tensors()
    return _sum_over_ranks(out, quantizer.plan, "row").wait(), context, saved if needs_dw else []


def backward_pass(
    context: Context, saved: list[torch.Tensor], weight: torch.Tensor, dy: torch.Tensor
) -> tuple[torch.Tensor | None, torch.Tensor | None]:
    call, needs_dx, needs_dw = context[:3]
    quantizer, specs = call.quantizer, context.gradient_specs
    for name, tensor in (("the gradient", dy), ("weight", weight), *(("x", part) for part in saved[:1])):
        check_memory(name, tensor)
    dy = dy.contiguous()
    groups = RowGroups.dense(len(dy)) if quantizer.plan.gathers("gradient") else call.products.tokens
    gradients = Source("gradient", dy, groups, specs)
    gradients.forms = _form(call, "gradient", "gradient"), _form(call, "gradient", "gradient_t")

    recipe, known, width = quantizer.recipe, context.known, weight.shape[-1]
    x: Any = Packed(*saved) if len(saved) > 1 else saved[0] if saved else None
    decoded_x = decoded_weight = None
    if needs_dw and recipe.follows_forward("input") and recipe.input_t is None:
        x = ForwardOperand(x)
    elif needs_dw and recipe.follows_forward("input"):
        decoded_x = quantizer.decoded("input", x, call.local_tokens, width)
        decoded_x.forms = Form.PACKED, _form(call, "input", "input_t")
    if needs_dx and recipe.follows_forward("weight") and recipe.weight_t and known.transposed is None:
        assert known.rowwise is not None
        decoded_weight = quantizer.decoded("weight", known.rowwise, call.products.weights, width)
        _prepare_transposed_weight(call, known, decoded_weight)

    sources = [source for source in (gradients, decoded_x, decoded_weight) if source is not None]
    gradients.draw = _backward_draw(call, sources)
    if decoded_x is not None:
        decoded_x.draw = gradients.draw
    quantizer.measure(sources)
    operands = quantizer.encode(gradients)
    if decoded_x is not None:
        x = quantizer.encode(decoded_x)[1]
    # Gathers start before the data-gradient GEMM, and its own reduction overlaps the weight-gradient GEMM.
    if needs_dx:
        dy_rows = quantizer.gather("gradient", _or_plain(operands[0], dy), transposed=False)
    if needs_dw:
        same_tensor = needs_dx and specs == (None, None)
        dy_columns = dy_rows if same_tensor else quantizer.gather("gradient", _or_plain(operands[1], dy), True)
        x_columns = quantizer.gather("input", x, transposed=True)
    quantizer.record(call.recorder, gradients, operands)

    dx = dw = None
    if needs_dx:
        right = _transposed_weight(call, known, weight, decoded_weight)
        partial = call.products.times_weight(dy_rows.wait(), right, True, context.input_dtype)
        dx = _sum_over_ranks(partial, quantizer.plan, "column")
    if needs_dw:
        dw = _weight_gradient(call, context.weight_owner, weight, dy_columns.wait(), x_columns.wait())
        if call.recorder is not None and weight.dim() == 3:
            call.recorder.watch_gradient(context.weight_owner, call.fuse_main_grad, quantizer.plan.first_expert)
    return None if dx is None else dx.wait(), dw


class LinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor, call: Call) -> torch.Tensor:
        needs_dx, needs_dw = (call.grad_enabled and needed for needed in ctx.needs_input_grad[:2])
        out, ctx.context, saved = forward_pass(call, x, weight, needs_dx, needs_dw)
        ctx.save_for_backward(weight, *saved)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor | None, torch.Tensor | None, None]:
        weight, *saved = ctx.saved_tensors
        return *backward_pass(ctx.context, saved, weight, dy), None
