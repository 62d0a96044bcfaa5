"""A whole SwiGLU MLP as one node of autograd: its arguments, and the two ways to its passes."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from megafp4.format.checks import check_float_tensor, check_same_device
from megafp4.format.producers import Normalized
from megafp4.machine.pytorch import disable_modes
from megafp4.moe.route import Route
from megafp4.moe.swiglu_passes import SWIGLU
from megafp4.nn.arguments import check_call, needed_gradients, output_dtype, splits_as_tensor, token_groups
from megafp4.nn.autograd import Node, apply_eagerly
from megafp4.nn.core import Projection, apply_ops
from megafp4.nn.ops import PassOps
from megafp4.nn.passes import schedule_call
from megafp4.ops.groups import Splits
from megafp4.ops.library import is_traced, under_checkpoint_policy

_OPS = PassOps("swiglu", SWIGLU, Route.from_arguments)


def swiglu_linears(
    projections: Sequence[Projection],
    x: Tensor,
    m_splits: Splits | None = None,
    row_weights: Tensor | None = None,
    route: Route | None = None,
    norm: Normalized | None = None,
) -> Tensor:
    """Return row_weights · ((silu(x · gateᵀ) * (x · upᵀ)) · downᵀ), as [rows, out].

    Args:
        projections: Gate, up and down; or one that has the gate's rows before up's, and down. For experts, each weight
            is a stack.
        x: [rows, in].
        m_splits: The rows for each expert.
        row_weights: A factor for each row of the experts' result. Nothing that the forward pass quantizes includes it.
        route: With it, `x` and the result are tokens, which travel to the rows of their experts and back.
        norm: The `norm_of` the tensor that `x` is a view of.
    """
    # Under expert parallelism, the number of rows is known only once the tokens are routed.
    varies = route is not None and not route.has_fixed_sizes
    if varies and under_checkpoint_policy():
        with disable_modes():
            return swiglu_linears(projections, x, m_splits, row_weights, route)
    _check(projections, x, m_splits, row_weights, route)

    weights, fused_with = [each.weight for each in projections], [w for each in projections for w in each.fused_with]
    x, dtype = x.contiguous(), output_dtype(x.device, x, weights[0])
    needs, rows = needed_gradients(x, row_weights, *weights), x.shape[0] if route is None else route.rows
    if is_traced(x, row_weights, *weights, *fused_with) or under_checkpoint_policy():
        if varies:
            raise TypeError(f"{projections[0].core.name}: only ordinary tensors can travel to experts on other ranks")
        splits = splits_as_tensor(m_splits, weights[0].shape[0], rows)
        way = ([], "") if route is None else route.as_arguments()
        return apply_ops(_OPS, projections, x, row_weights, splits, *way, dtype, needs, norm)

    calls, late = zip(*(core.begin_call(weight, others, True) for core, weight, others in projections), strict=True)
    groups = token_groups(calls[0].layer, rows, x.device, m_splits, weights[0].shape[0], route is not None)
    SWIGLU.plan(calls, groups, needs, row_weights is not None, route is not None)
    for call, weight in zip(calls, weights, strict=True):
        schedule_call(call, weight, dtype)
    out = apply_eagerly(Node(SWIGLU, calls, late, route), None, x, row_weights, *weights)
    for each, call in zip(projections, calls, strict=True):
        each.core.end_call(call)
    return out


def _check(projections: Sequence[Projection], x: Tensor, m_splits: Any, row_weights: Any, route: Route | None) -> None:
    *firsts, down = projections
    check_float_tensor("x", x)
    for core, weight, others in projections:
        check_float_tensor("weight", weight)
        rows = x.new_empty(0, firsts[0].weight.shape[-2] * len(firsts) // 2) if core is down.core else x
        check_call(core, rows, weight, weight, None, m_splits, others)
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
