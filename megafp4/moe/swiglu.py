"""A whole SwiGLU MLP as one node of autograd: its arguments, and the two ways by which autograd reaches its passes."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from megafp4.format.checks import check_float_tensor, check_same_device
from megafp4.moe import swiglu_passes as passes
from megafp4.moe.route import Route
from megafp4.nn.arguments import check_call, needed_gradients, output_dtype, splits_as_tensor
from megafp4.nn.autograd import OP_TAGS, attach, attached, core_of_handle, refuse_second_derivative
from megafp4.nn.core import LinearCore
from megafp4.ops.groups import Splits
from megafp4.ops.library import is_traced, operator, under_checkpoint_policy


class Projection(NamedTuple):
    """One linear without a bias, dense or of experts. The matrix `fused_with` shares its weight's tensor scale."""

    core: LinearCore
    weight: Tensor
    fused_with: Tensor | None = None

    def __call__(self, rows: Tensor, m_splits: Splits | None) -> Tensor:
        """Return the output for `rows`, [rows, in], of which each expert has its `m_splits`."""
        return self.core(rows, self.weight, None, m_splits, () if self.fused_with is None else [self.fused_with])


def swiglu_linears(
    projections: Sequence[Projection],
    x: Tensor,
    m_splits: Splits | None = None,
    row_weights: Tensor | None = None,
    route: Route | None = None,
) -> Tensor:
    """Return row_weights · ((silu(x · gateᵀ) * (x · upᵀ)) · downᵀ), as [rows, out].

    Args:
        projections: Gate, up and down; or one that has the gate's rows before up's, and down. For experts, each weight
            is a stack.
        x: [rows, in].
        m_splits: The rows for each expert.
        row_weights: A factor for each row of the experts' result. Nothing that the forward pass quantizes includes it.
        route: With it, `x` and the result are tokens, which travel to the rows of their experts and back.
    """
    cores, weights = [each.core for each in projections], [each.weight for each in projections]
    # A graph cannot write to a tensor that it was not given, and an op takes no process group.
    between_ranks = route is not None and route.exchange is not None
    if torch.compiler.is_compiling() and (between_ranks or any(core.fuse_main_grad for core in cores)):
        return torch.compiler.disable(swiglu_linears)(projections, x, m_splits, row_weights, route)
    if between_ranks and under_checkpoint_policy():
        with _disable_current_modes():
            return swiglu_linears(projections, x, m_splits, row_weights, route)
    _check(projections, x, m_splits, row_weights, route)

    fused_with = [each.fused_with for each in projections if each.fused_with is not None]
    x, dtype = x.contiguous(), output_dtype(x.device, x, weights[0])
    needs = needed_gradients(x, row_weights, *weights)
    if is_traced(x, row_weights, *weights, *fused_with) or under_checkpoint_policy():
        if between_ranks:
            raise TypeError(f"{cores[0].name}: only ordinary tensors can travel to experts on other ranks")
        splits = splits_as_tensor(m_splits, weights[0].shape[0], x.shape[0] if route is None else route.rows)
        handles, orders = [core.handle() for core in cores], [] if route is None else list(route[:2])
        rows = cores[-1].plan.output_rows(cores[0].plan.output_rows(x.shape[0]))
        return swiglu_forward(handles, x, row_weights, weights, fused_with, splits, orders, rows, dtype, needs)[0]
    linears = passes.begin(cores, x, weights, fused_with, m_splits, route, dtype, needs, in_order=True)
    return _SwiGLUFunction.apply((linears, route, needs), x, row_weights, *weights)


def _check(projections: Sequence[Projection], x: Tensor, m_splits: Any, row_weights: Any, route: Route | None) -> None:
    *firsts, down = projections
    check_float_tensor("x", x)
    for core, weight, other in projections:
        check_float_tensor("weight", weight)
        rows = x.new_empty(0, firsts[0].weight.shape[-2] * len(firsts) // 2) if core is down.core else x
        check_call(core, rows, weight, weight, None, m_splits, () if other is None else [other])
    widths = {2 * down.weight.shape[-1], *(first.weight.shape[-2] * len(firsts) for first in firsts)}
    if x.dim() != 2 or len(widths) > 1 or any(first.weight.shape[:-2] != down.weight.shape[:-2] for first in firsts):
        raise ValueError(
            f"{firsts[0].core.name}: x must be a matrix, and the weights those of one SwiGLU for each expert"
        )
    count = x.shape[0] if route is None else route.rows
    if route is not None and x.shape[0] != route.by_token.shape[0]:
        raise ValueError(f"{down.core.name}: {route.by_token.shape[0]} tokens were routed, and x has {x.shape[0]}")
    if row_weights is not None:
        check_same_device(x=x, row_weights=row_weights)
        if row_weights.shape != (count,):
            raise ValueError(f"{down.core.name}: row_weights must be [{count}], got {list(row_weights.shape)}")


class _SwiGLUFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, begun: tuple[Any, ...], x: Tensor, row_weights: Tensor | None, *weights: Tensor) -> Tensor:
        linears, route, needs = begun
        out, ctx.saved, tensors = passes.forward(linears, x, row_weights, weights, route, needs[1])
        ctx.facts = x.shape[0], x.dtype, needs
        ctx.save_for_backward(row_weights, *weights, *tensors)
        return out

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        if torch.compiler.is_dynamo_compiling():  # compiled autograd, after an eager forward pass
            return _backward_outside_graph(ctx, dy)
        (row_weights, *rest), saved = ctx.saved_tensors, ctx.saved
        weights, tensors = rest[: len(saved.calls)], rest[len(saved.calls) :]
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            ctx.saved = None
        # Under create_graph, the op refuses a second derivative even where only one tensor's is asked for.
        if not is_traced(dy) and not torch.is_grad_enabled():
            return None, *passes.backward(saved, tensors, row_weights, weights, dy)
        return None, *_through_operator(attach(saved, tensors), dy, row_weights, weights, *ctx.facts)


_backward_outside_graph = torch._disable_dynamo(_SwiGLUFunction.backward)


def _fake_forward(_: Any, x: Tensor, row_weights: Any, weights: list[Tensor], *rest: Any) -> Any:
    *_, rows, dtype, _ = rest
    return x.new_empty(rows, weights[-1].shape[-2], dtype=dtype), torch.empty(1, device="cpu")


@operator(_fake_forward, OP_TAGS)
def swiglu_forward(
    handles: list[Tensor],
    x: Tensor,
    row_weights: Tensor | None,
    weights: list[Tensor],
    fused_with: list[Tensor],
    m_splits: Tensor | None,
    orders: list[Tensor],
    rows: int,
    dtype: torch.dtype,
    needs: list[bool],
) -> tuple[Tensor, Tensor]:
    """Return the output of `swiglu_linears`, of `rows` rows, and the state for `swiglu_backward`.

    `orders` is empty, or the first two fields of a `Route` within this rank.
    """
    # The compiler may reuse the memory of an argument, since it does not know that it is kept.
    route = Route(orders[0].clone(), orders[1].clone()) if orders else None
    cores = [core_of_handle(handle) for handle in handles]
    linears = passes.begin(cores, x, weights, fused_with, m_splits, route, dtype, needs, in_order=False)
    out, saved, tensors = passes.forward(linears, x, row_weights, weights, route, needs[1])
    return out, attach(saved, [part.clone() if part is x else part for part in tensors])


def _fake_backward(_: Any, dy: Tensor, row_weights: Any, weights: Any, rows: int, dtype: Any, needs: Any) -> Any:
    dx = dy.new_empty(rows, weights[0].shape[-1], dtype=dtype)
    return [like.new_empty(like.shape) for like in itertools.compress((dx, row_weights, *weights), needs)]


@operator(_fake_backward, OP_TAGS)
def swiglu_backward(
    state: Tensor,
    dy: Tensor,
    row_weights: Tensor | None,
    weights: list[Tensor],
    rows: int,
    dtype: torch.dtype,
    needs: list[bool],
) -> list[Tensor]:
    """Return the needed gradients: of the input, [rows, in] in `dtype`, of the row weights and of the weights."""
    saved, tensors = attached(state)
    gradients = itertools.compress(passes.backward(saved, tensors, row_weights, weights, dy), needs)
    # A gradient that went into `main_grad` may be None, which an op cannot return.
    return [dy.new_empty((0,) * 4) if gradient is None else gradient for gradient in gradients]


def _through_operator(state: Tensor, dy: Tensor, row_weights: Any, weights: Any, *facts: Any) -> list[Any]:
    results = swiglu_backward(state, dy, row_weights, weights, *facts)
    gradients = iter([None if result.dim() == 4 else result for result in results])
    return [next(gradients) if needed else None for needed in facts[-1][:-1]]


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    handles, x, row_weights, weights, fused_with, _, orders, *_, needs = inputs
    ctx.facts, ctx.lengths = (x.shape[0], x.dtype, needs), [len(each) for each in (handles, fused_with, orders)]
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(output[1], row_weights, *weights)


def _differentiate(ctx: Any, dy: Tensor, _: Any) -> tuple[Any, ...]:
    (state, row_weights, *weights), (handles, fused_with, orders) = ctx.saved_tensors, ([None] * n for n in ctx.lengths)
    dx, d_row_weights, *d_weights = _through_operator(state, dy, row_weights, weights, *ctx.facts)
    return handles, dx, d_row_weights, d_weights, fused_with, None, orders, None, None, None


torch.library.register_autograd("megafp4::swiglu_forward", _differentiate, setup_context=_keep)
torch.library.register_autograd("megafp4::swiglu_backward", refuse_second_derivative)
