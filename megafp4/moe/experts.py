"""SwiGLU experts on the grouped GEMM."""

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
    """`linear_fc1.weight` is [experts, gate then up, hidden], and `linear_fc2.weight` [experts, hidden, ffn].

    `tp_group` shards gate, up and the second layer's input.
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
        gate, up = self.linear_fc1(rows, m_splits).chunk(2, dim=-1)
        return self.linear_fc2(F.silu(gate) * up, m_splits)
