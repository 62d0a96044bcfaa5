"""Choosing experts, and keeping their load even."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F


class Routing(NamedTuple):
    """A router's decision for a batch of tokens.

    Attributes:
        experts: Each token's chosen experts, int64 [tokens, top_k].
        weights: The weights of those experts' outputs, [tokens, top_k].
        probabilities: The softmax over all experts, [tokens, experts].
    """

    experts: torch.Tensor
    weights: torch.Tensor
    probabilities: torch.Tensor


class TopKRouter(torch.nn.Module):
    """Chooses each token's experts: it takes a softmax over all of them, and keeps the `top_k` most likely.

    It always computes in float32. If `top_k` is above 1, the chosen experts' weights are scaled to add up to 1.

    Args:
        hidden_size: The width of a token.
        num_experts: How many experts there are to choose from.
        top_k: How many experts each token gets.
        **factory: The `device` and `dtype` of the weight, which is [num_experts, hidden_size].
    """

    def __init__(self, hidden_size: int, num_experts: int, top_k: int, **factory: Any) -> None:
        super().__init__()
        self.top_k = top_k
        self.weight = torch.nn.Parameter(torch.empty(num_experts, hidden_size, **factory))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw the weight anew, uniformly within ±1 / sqrt(hidden_size), as `torch.nn.Linear` does."""
        bound = 1 / math.sqrt(self.weight.shape[1])
        torch.nn.init.uniform_(self.weight, -bound, bound)

    def forward(self, tokens: torch.Tensor) -> Routing:
        """Choose the experts for a batch of tokens.

        Args:
            tokens: The tokens, [tokens, hidden_size].

        Returns:
            A named tuple of the chosen `experts` and their `weights`, both [tokens, top_k], and the `probabilities` of
            all experts, [tokens, num_experts].
        """
        with torch.autocast(tokens.device.type, enabled=False):
            probabilities = F.linear(tokens.float(), self.weight.float()).softmax(dim=-1)
        weights, experts = probabilities.topk(self.top_k, dim=-1)
        # A lone weight renormalised is always 1, and the router would learn nothing from the model's loss.
        if self.top_k > 1:
            weights = weights / weights.sum(dim=-1, keepdim=True)
        return Routing(experts, weights, probabilities)


def balancing_loss(routing: Routing, load: torch.Tensor) -> torch.Tensor:
    """Return this rank's share of the Switch Transformer's load-balancing loss, as a scalar.

    `routing` is of this rank's tokens, and `load`, [experts], counts those of all ranks for each expert. The ranks'
    shares add up to 1 when the load is even.
    """
    assignments = load.sum().clamp(min=1)
    mean_probability = routing.probabilities.sum(dim=0) * routing.experts.shape[1] / assignments
    return len(load) * (mean_probability * load / assignments).sum()


class AttachLoss(torch.autograd.Function):
    """Ties an auxiliary loss to a tensor, so that the loss is backpropagated whenever the tensor gets a gradient."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, loss: torch.Tensor) -> torch.Tensor:
        """Return a view of `x`, which autograd now takes to depend on the scalar `loss` too."""
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return `gradient` unchanged for `x`, and a gradient of 1 for the loss."""
        return gradient, gradient.new_ones((), dtype=torch.float32)
