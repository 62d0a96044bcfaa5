"""The one forward pass of all experts, and the SwiGLU modules that `MoELayer` is made of."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch

from megafp4.format.layout import as_matrix
from megafp4.moe.activation import scale_rows, swiglu
from megafp4.moe.dispatch import Dispatch
from megafp4.moe.swiglu import swiglu_linears
from megafp4.nn import GroupedLinear, Linear, Plan
from megafp4.nn.core import Projection
from megafp4.ops.groups import Splits
from megafp4.parallel import Group
from megafp4.recipe import Recipe


def is_untouched(module: Any, expected: type, known_hooks: int = 0) -> bool:
    """Return whether `module` is of the `expected` class, and its work may be done without calling it.

    It has to be called where a hook, a wrapper or a parametrization may bring or change its weight, or wants to see its
    tensors. `known_hooks` is how many of its forward pre-hooks the caller has dealt with.
    """
    hooked = module._forward_hooks or module._backward_pre_hooks or module._backward_hooks
    plain = type(module) is expected and "forward" not in module.__dict__
    return plain and not hooked and len(module._forward_pre_hooks) == known_hooks


def projection_of(linear: Any, expected: type, known_hooks: int = 0) -> Any:
    """Return the core and the weight of an untouched `linear` without a bias; or else the module, to be called."""
    plain = is_untouched(linear, expected, known_hooks) and linear.core is not None
    return Projection(linear.core, linear.weight) if plain and getattr(linear, "bias", None) is None else linear


def run_experts(
    first: Projection | Callable[..., torch.Tensor],
    second: Projection | Callable[..., torch.Tensor],
    rows: torch.Tensor,
    m_splits: Splits | Dispatch,
    router_weights: torch.Tensor | None,
    activation: Callable[[torch.Tensor], torch.Tensor] = swiglu,
) -> torch.Tensor:
    """Return each row's output from its expert, times the router's weight for it, as [rows, hidden].

    The weight comes after the second linear, as in a server, so that both quantize the same tensors.

    Args:
        first: The first linear of all experts, which takes rows and `m_splits`.
        second: Their second linear.
        rows: The tokens, [rows, hidden], sorted by expert.
        m_splits: Each expert's number of rows. With a `Dispatch` in its place, `rows` are the unsorted tokens, and the
            result is the sum over each one's experts.
        router_weights: [rows], or None for no weighting. With a `Dispatch`, [tokens, top_k].
        activation: Makes the second linear's input from the first one's output. With `swiglu` between two
            `Projection`s, all of it is one pass, which fuses the activation and lets tokens travel in 4 bits.
    """
    projections = [each for each in (first, second) if isinstance(each, Projection)]
    joined = activation is swiglu and len(projections) == 2
    if isinstance(m_splits, Dispatch):
        dispatch = m_splits
        assert router_weights is not None
        if not joined or dispatch.sends_floats:
            experts = functools.partial(run_experts, first, second, activation=activation)
            return dispatch.through(experts, rows, router_weights)
        row_weights = dispatch.row_weights(router_weights)
        return swiglu_linears(projections, dispatch.joining(rows), dispatch.m_splits, row_weights, dispatch.route)
    if joined:
        return swiglu_linears(projections, rows, m_splits, router_weights)
    return scale_rows(second(activation(first(rows, m_splits)), m_splits), router_weights)


class SwiGLUExperts(torch.nn.Module):
    """A set of SwiGLU experts in NVFP4, each of which computes `down(silu(gate(x)) * up(x))`.

    `linear_fc1.weight` is [count, 2 * ffn_hidden_size, hidden_size], with the rows of gate before those of up.
    `linear_fc2.weight` is [count, hidden_size, ffn_hidden_size].

    Args:
        count: How many experts this rank holds.
        hidden_size: The width of the input and of the output.
        ffn_hidden_size: The width inside each expert, before sharding.
        recipe: A `Recipe` or its name, which says how to quantize.
        name: The prefix of the two linears' names, which label their statistics and key their rounding noise.
        first_expert: The number of this rank's first expert among those of all ranks.
        total_experts: The number of experts on all ranks together. With it, ranks that start from one seed get the
            initial weights that a single rank would.
        tp_group: The ranks that each hold a part of every expert's `ffn_hidden_size`, or None.
        **factory: The `device` and `dtype` of the weights.
    """

    def __init__(
        self,
        count: int,
        hidden_size: int,
        ffn_hidden_size: int,
        *,
        recipe: Recipe | str,
        name: str,
        first_expert: int = 0,
        total_experts: int | None = None,
        tp_group: Group = None,
        **factory: Any,
    ) -> None:
        super().__init__()
        row = Plan("row", tp_group, first_expert=first_expert, total_experts=total_experts)
        column = dataclasses.replace(row, split="column", segments=2)
        self.linear_fc1 = GroupedLinear(
            count, hidden_size, 2 * ffn_hidden_size, recipe=recipe, name=f"{name}.linear_fc1", plan=column, **factory
        )
        self.linear_fc2 = GroupedLinear(
            count, ffn_hidden_size, hidden_size, recipe=recipe, name=f"{name}.linear_fc2", plan=row, **factory
        )

    def takes_four_bits(self) -> bool:
        """Return whether its rows may arrive in 4 bits, which they may not if a hook has to see them."""
        both = projection_of(self.linear_fc1, GroupedLinear), projection_of(self.linear_fc2, GroupedLinear)
        return all(isinstance(each, Projection) for each in both)

    def forward(
        self, rows: torch.Tensor, m_splits: Splits | Dispatch, router_weights: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Apply each expert to its own rows.

        Args:
            rows: The tokens, [rows, hidden_size], sorted by expert.
            m_splits: Each expert's number of rows, as a list or an integer tensor of length `count`. `MoELayer`
                passes a `Dispatch` instead: see `run_experts`.
            router_weights: A factor for each row's output, [rows].

        Returns:
            The outputs in the same order, [rows, hidden_size].
        """
        first, second = projection_of(self.linear_fc1, GroupedLinear), projection_of(self.linear_fc2, GroupedLinear)
        if not isinstance(rows, torch.Tensor) or m_splits is None:
            first = self.linear_fc1  # which says what is wrong
        elif rows.dim() != 2:
            return self.forward(as_matrix(rows), m_splits, router_weights).view(
                *rows.shape[:-1], self.linear_fc2.out_features
            )
        return run_experts(first, second, rows, m_splits, router_weights)


class SharedExpert(torch.nn.Module):
    """One SwiGLU expert that every token goes through. The arguments are those of `SwiGLUExperts`.

    `linear_fc1.weight` is [2 * ffn_hidden_size, hidden_size], and `linear_fc2.weight` [hidden_size, ffn_hidden_size].
    """

    def __init__(
        self, hidden_size: int, ffn_hidden_size: int, *, recipe: Recipe, name: str, tp_group: Group, **factory: Any
    ) -> None:
        super().__init__()
        options: dict[str, Any] = {"bias": False, "recipe": recipe, **factory}
        column, row = Plan("column", tp_group, segments=2), Plan("row", tp_group)
        self.linear_fc1 = Linear(hidden_size, 2 * ffn_hidden_size, name=f"{name}.linear_fc1", plan=column, **options)
        self.linear_fc2 = Linear(ffn_hidden_size, hidden_size, name=f"{name}.linear_fc2", plan=row, **options)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        """Return the output for `tokens`. Both are [tokens, hidden_size]."""
        first, second = projection_of(self.linear_fc1, Linear), projection_of(self.linear_fc2, Linear)
        if isinstance(first, Projection) and isinstance(second, Projection):
            return swiglu_linears((first, second), tokens)
        return self.linear_fc2(swiglu(self.linear_fc1(tokens)))
