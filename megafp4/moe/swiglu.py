"""Two linears with SwiGLU between them, as one node of autograd that saves only the first one's input and output."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megafp4.backends.kernels import decode_matrix
from megafp4.format.checks import check_float_tensor, check_same_device
from megafp4.nn.arguments import check_call, needed_gradients, output_dtype, splits_as_tensor
from megafp4.nn.autograd import OP_TAGS, attach, attached, core_of_handle, refuse_second_derivative
from megafp4.nn.core import LinearCore
from megafp4.nn.function import Call, SavedInput, backward_pass, forward_pass
from megafp4.ops.groups import Splits
from megafp4.ops.library import is_traced, operator, under_checkpoint_policy
from megafp4.parallel import all_reduce


def swiglu(gate_up: Tensor) -> Tensor:
    """Return silu(gate) * up as [rows, width], for `gate_up` [rows, 2 * width] with the gate's columns first."""
    gate, up = gate_up.chunk(2, dim=-1)
    return F.silu(gate) * up


def scale_rows(rows: Tensor, row_weights: Tensor | None) -> Tensor:
    """Return `rows` [rows, cols], each times its entry of `row_weights` [rows] if there are any, in their dtype."""
    return rows if row_weights is None else (rows * row_weights.unsqueeze(-1)).to(rows.dtype)


class _Needs(NamedTuple):
    """Which tensors want a gradient, in the order of the passes' arguments, and whether gradients are enabled."""

    x: bool
    first_weight: bool
    second_weight: bool
    row_weights: bool
    enabled: bool

    @property
    def gate_up(self) -> bool:
        return self.x or self.first_weight

    @property
    def hidden(self) -> bool:
        return self.gate_up or self.row_weights


class _Calls(NamedTuple):
    first: Call
    second: Call
    x: Any
    hidden: Any
    needs: _Needs


class _Saved(NamedTuple):
    """What describes the saved tensors: the first linear's output, `x_tensors` of its input, and the second's input."""

    first: Call
    second: Call
    x: SavedInput
    hidden: SavedInput
    x_tensors: int
    needs: _Needs


def _begin(
    cores: Sequence[Any],
    x: Tensor,
    first: Tensor,
    second: Tensor,
    splits: Any,
    dtype: Any,
    needs: _Needs,
    in_order: bool,
) -> _Calls:
    first_needs, second_needs = [needs.x, needs.first_weight], [needs.hidden, needs.second_weight]
    first_call, x_operand = cores[0].begin_call(x, first, (), splits, dtype, [*first_needs, needs.enabled], in_order)
    # It has only the shape of the hidden activation, which does not exist yet.
    shape = x.new_empty(()).expand(len(x), second.shape[-1])
    second_call, hidden = cores[1].begin_call(
        shape, second, (), splits, dtype, [*second_needs, needs.enabled], in_order
    )
    return _Calls(first_call, second_call, x_operand, hidden, needs)


def _forward(
    calls: _Calls, first: Tensor, second: Tensor, weights: Tensor | None
) -> tuple[Tensor, _Saved, list[Tensor]]:
    gate_up, saved_x, x_tensors = forward_pass(calls.first, calls.x, first, ())
    calls.hidden.source, call = swiglu(gate_up), calls.second
    if calls.needs.row_weights and call.layer.input.follows_forward:
        # Their gradient needs the quantized activation saved, as that of the second weight does.
        call = dataclasses.replace(call, schedule=call.schedule._replace(needs_dw=True))
    elif weights is not None and not call.layer.input.follows_forward:
        # The weight gradient takes the weighted activation, which the backward pass makes from `gate_up`.
        rowwise = call.schedule.input and call.layer.input.encoder(call.schedule.input.targets.rowwise, None)
        call = dataclasses.replace(call, schedule=call.schedule._replace(needs_dw=False, input=rowwise))
    out, saved_hidden, hidden_tensors = forward_pass(call, calls.hidden, second, ())
    if weights is not None:
        out.mul_(weights.unsqueeze(-1))
    saved = _Saved(calls.first, calls.second, saved_x, saved_hidden, len(x_tensors), calls.needs)
    return out, saved, [gate_up, *x_tensors, *hidden_tensors]


def _backward(
    saved: _Saved, tensors: Sequence[Tensor], first: Tensor, second: Tensor, weights: Tensor | None, dy: Tensor
) -> list[Tensor | None]:
    (gate_up, *rest), needs, saved_hidden, layer = tensors, saved.needs, saved.hidden, saved.second.layer
    (gate, up), x_tensors, hidden_tensors = gate_up.chunk(2, dim=-1), rest[: saved.x_tensors], rest[saved.x_tensors :]
    activated, dx, first_gradient, weights_gradient = F.silu(gate), None, None, None
    if weights is not None:
        # Under backward_from=forward, what was saved is the activation as the forward pass quantized it.
        hidden = (
            decode_matrix(layer.backend, saved_hidden.restore(hidden_tensors)) if hidden_tensors else activated * up
        )
        saved_hidden = dataclasses.replace(saved_hidden, spec=None)
        hidden_tensors = [scale_rows(hidden, weights)] if needs.second_weight else []

    d_hidden, second_gradient = backward_pass(saved.second, saved_hidden, hidden_tensors, second, dy)

    if weights is not None and d_hidden is not None:
        if needs.row_weights:
            # The gradient of a row's weight is dy · output, which equals d_hidden · hidden. So no output is saved.
            wide = hidden.float() if hidden.dtype == torch.float16 else hidden  # the products leave float16's range
            weights_gradient = (wide * d_hidden).sum(dim=-1, dtype=torch.float32)
            if layer.plan.exchanges("row"):
                all_reduce(weights_gradient, layer.plan.group).wait()
            weights_gradient = weights_gradient.to(weights.dtype)
        d_hidden.mul_(weights.unsqueeze(-1))
    if needs.gate_up:
        assert d_hidden is not None
        d_gate_up = torch.empty_like(gate_up)
        d_gate, d_up = d_gate_up.chunk(2, dim=-1)
        torch.mul(d_hidden, activated, out=d_up)
        torch.ops.aten.silu_backward.grad_input(d_hidden.mul_(up), gate, grad_input=d_gate)
        dx, first_gradient = backward_pass(saved.first, saved.x, x_tensors, first, d_gate_up)
    return [dx, first_gradient, second_gradient, weights_gradient]


class _SwiGLUFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, _: Tensor, first: Tensor, second: Tensor, weights: Tensor | None, calls: _Calls) -> Tensor:
        out, ctx.saved, tensors = _forward(calls, first, second, weights)
        ctx.save_for_backward(first, second, weights, *tensors)
        return out

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        if torch.compiler.is_dynamo_compiling():  # compiled autograd, after an eager forward pass
            return _backward_outside_graph(ctx, dy)
        (first, second, weights, *tensors), saved = ctx.saved_tensors, ctx.saved
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            ctx.saved = None
        # Under create_graph, the op refuses a second derivative even where only one tensor's is asked for.
        if not is_traced(dy) and not torch.is_grad_enabled():
            return *_backward(saved, tensors, first, second, weights, dy), None
        facts = saved.x.gradient_dtype, saved.needs
        return *_through_operator(attach(saved, tensors), dy, first, second, weights, *facts), None


_backward_outside_graph = torch._disable_dynamo(_SwiGLUFunction.backward)


def _fake_forward(
    _: Any, x: Tensor, first: Any, second: Tensor, weights: Any, splits: Any, dtype: Any, needs: Any
) -> Any:
    return x.new_empty(x.shape[0], second.shape[-2], dtype=dtype), torch.empty(1, device="cpu")


@operator(_fake_forward, OP_TAGS)
def swiglu_forward(
    handles: list[Tensor],
    x: Tensor,
    first: Tensor,
    second: Tensor,
    weights: Tensor | None,
    m_splits: Tensor | None,
    dtype: torch.dtype,
    needs: list[bool],
) -> tuple[Tensor, Tensor]:
    """Return the output of `swiglu_linears`, and the state for `swiglu_backward`."""
    cores = [core_of_handle(handle) for handle in handles]
    calls = _begin(cores, x, first, second, m_splits, dtype, _Needs(*needs), in_order=False)
    out, saved, tensors = _forward(calls, first, second, weights)
    return out, attach(saved, [part.clone() if part is x else part for part in tensors])


def _fake_backward(_: Any, dy: Tensor, first: Tensor, second: Tensor, weights: Any, dtype: Any, needs: Any) -> Any:
    dx = dy.new_empty(dy.shape[0], first.shape[-1], dtype=dtype)
    return [like.new_empty(like.shape) for like in itertools.compress((dx, first, second, weights), needs)]


@operator(_fake_backward, OP_TAGS)
def swiglu_backward(
    state: Tensor,
    dy: Tensor,
    first: Tensor,
    second: Tensor,
    weights: Tensor | None,
    dtype: torch.dtype,
    needs: list[bool],
) -> list[Tensor]:
    """Return those gradients of the input, in `dtype`, of the two weights and of the rows' weights that are needed."""
    saved, tensors = attached(state)
    gradients = itertools.compress(_backward(saved, tensors, first, second, weights, dy), needs)
    # A gradient that went into `main_grad` may be None, which an op cannot return.
    return [dy.new_empty((0,) * 4) if gradient is None else gradient for gradient in gradients]


def _through_operator(state: Tensor, dy: Tensor, first: Any, second: Any, weights: Any, dtype: Any, needs: Any) -> Any:
    results = swiglu_backward(state, dy, first, second, weights, dtype, list(needs))
    gradients = iter([None if result.dim() == 4 else result for result in results])
    return [next(gradients) if needed else None for needed in needs[:4]]


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    _, x, first, second, weights, *_, needs = inputs
    ctx.facts = x.dtype, needs
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(output[1], first, second, weights)


def _differentiate(ctx: Any, dy: Tensor, _: Any) -> tuple[Any, ...]:
    state, *tensors = ctx.saved_tensors
    return [None, None], *_through_operator(state, dy, *tensors, *ctx.facts), None, None, None


torch.library.register_autograd("megafp4::swiglu_forward", _differentiate, setup_context=_keep)
torch.library.register_autograd("megafp4::swiglu_backward", refuse_second_derivative)


def swiglu_linears(
    cores: tuple[LinearCore, LinearCore],
    x: Tensor,
    first: Tensor,
    second: Tensor,
    m_splits: Splits | None = None,
    row_weights: Tensor | None = None,
) -> Tensor:
    """Return row_weights · (swiglu(x · firstᵀ) · secondᵀ), as [rows, out].

    Args:
        cores: Those of the two linears, without sequence parallelism.
        x: [rows, in].
        first: [2 * width, in], the gate's rows before the others; or a stack of those, one for each expert.
        second: [out, width], or a stack.
        m_splits: The rows of `x` for each expert.
        row_weights: A factor for each row of the result, [rows]. Nothing that the forward pass quantizes includes it.
    """
    if (cores[0].fuse_main_grad or cores[1].fuse_main_grad) and torch.compiler.is_compiling():
        return torch.compiler.disable(swiglu_linears)(cores, x, first, second, m_splits, row_weights)
    for name, tensor in (("x", x), ("weight", first), ("weight", second)):
        check_float_tensor(name, tensor)
    check_call(cores[0], x, first, first, None, m_splits, ())
    check_call(cores[1], x.new_empty(0, first.shape[-2] // 2), second, second, None, m_splits, ())
    if x.dim() != 2 or first.shape[-2] % 2 or first.shape[:-2] != second.shape[:-2]:
        raise ValueError(f"{cores[0].name}: x must be a matrix, and the weights those of one SwiGLU for each expert")
    if row_weights is not None:
        check_same_device(x=x, row_weights=row_weights)
        if row_weights.shape != x.shape[:1]:
            raise ValueError(f"{cores[1].name}: row_weights must be [{x.shape[0]}], got {list(row_weights.shape)}")

    x, dtype = x.contiguous(), output_dtype(x.device, x, first)
    tensors = x, first, second, row_weights
    needs = needed_gradients(*tensors)
    if is_traced(*tensors) or under_checkpoint_policy():
        handles, splits = [core.handle() for core in cores], splits_as_tensor(m_splits, first.shape[0], x.shape[0])
        return swiglu_forward(handles, *tensors, splits, dtype, needs)[0]
    return _SwiGLUFunction.apply(*tensors, _begin(cores, x, first, second, m_splits, dtype, _Needs(*needs), True))
