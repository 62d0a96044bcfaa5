"""Choosing experts, and keeping their load even."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F


class Routing(NamedTuple):
    experts: torch.Tensor  # [tokens, top_k]
    weights: torch.Tensor  # [tokens, top_k]
    probabilities: torch.Tensor  # [tokens, experts]


class TopKRouter(torch.nn.Module):
    """Softmax over all experts, then the top k, renormalised. Always in float32."""

    def __init__(self, hidden_size: int, num_experts: int, top_k: int, **factory: Any) -> None:
        super().__init__()
        self.top_k = top_k
        self.weight = torch.nn.Parameter(torch.empty(num_experts, hidden_size, **factory))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = 1 / math.sqrt(self.weight.shape[1])
        torch.nn.init.uniform_(self.weight, -bound, bound)

    def forward(self, tokens: torch.Tensor) -> Routing:
        with torch.autocast(tokens.device.type, enabled=False):
            probabilities = F.linear(tokens.float(), self.weight.float()).softmax(dim=-1)
        weights, experts = probabilities.topk(self.top_k, dim=-1)
        # A lone weight renormalised is always 1, and the router would learn nothing from the model's loss.
        if self.top_k > 1:
            weights = weights / weights.sum(dim=-1, keepdim=True)
        return Routing(experts, weights, probabilities)


def balancing_loss(routing: Routing, load: torch.Tensor) -> torch.Tensor:
    """This rank's share of the Switch Transformer loss, which is 1 at an even load. `load` counts all ranks' tokens."""
    assignments = load.sum().clamp(min=1)
    mean_probability = routing.probabilities.sum(dim=0) * routing.experts.shape[1] / assignments
    return len(load) * (mean_probability * load / assignments).sum()


class AttachLoss(torch.autograd.Function):
    """Passes `x` on, and backpropagates `loss` whenever `x` gets a gradient."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, loss: torch.Tensor) -> torch.Tensor:
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return gradient, gradient.new_ones((), dtype=torch.float32)
