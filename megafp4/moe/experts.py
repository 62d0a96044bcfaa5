"""SwiGLU experts, computed together with grouped matrix multiplications."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
import torch.nn.functional as F

from megafp4.nn import GroupedLinear, Plan
from megafp4.ops.groups import Splits
from megafp4.parallel import Group
from megafp4.recipe import Recipe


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

    def forward(self, rows: torch.Tensor, m_splits: Splits) -> torch.Tensor:
        """Apply each expert to its own rows.

        Args:
            rows: The tokens, [rows, hidden_size], sorted by expert.
            m_splits: Each expert's number of rows, as a list or an integer tensor of length `count`.

        Returns:
            The outputs in the same order, [rows, hidden_size].
        """
        gate, up = self.linear_fc1(rows, m_splits).chunk(2, dim=-1)
        return self.linear_fc2(F.silu(gate) * up, m_splits)
