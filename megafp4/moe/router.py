"""Choosing experts, and keeping their load even."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch
import torch.distributed as dist

from megafp4.clock import context
from megafp4.format.checks import check_type
from megafp4.moe.logits import Logits
from megafp4.ops.library import hidden_from_policy, operator
from megafp4.parallel import Group


class Routing(NamedTuple):
    """A router's decision for a batch of tokens.

    Attributes:
        experts: Each token's chosen experts, int64 [tokens, top_k].
        weights: The weights of those experts' outputs, [tokens, top_k].
        probabilities: The scores of all experts, scaled to add up to 1, [tokens, experts].
    """

    experts: torch.Tensor
    weights: torch.Tensor
    probabilities: torch.Tensor


@operator(lambda experts, count, _: experts.new_empty(count))
def count_choices(experts: torch.Tensor, count: int, has_gradients: bool) -> torch.Tensor:
    """Return how often each of `count` experts is among the chosen `experts`, or zeros in a pass that does not count.

    A checkpoint's first pass counts, though it may run without gradients, and its recompute does not.
    """
    load = experts.new_zeros(count)
    if context.in_backward() or not (has_gradients or context.in_function_forward()):
        return load
    return load.scatter_add_(0, experts.flatten(), torch.ones_like(experts).flatten())


def check_coefficient(name: str, value: float) -> None:
    """Raise unless the argument `name` is a finite number, 0 or more."""
    if not isinstance(value, int | float):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    if not 0 <= value < math.inf:
        raise ValueError(f"{name} must be finite and 0 or more, got {value}")


class TopKRouter(torch.nn.Module):
    """Chooses each token's experts: it scores all of them, and keeps the `top_k` best.

    It always computes in float32. If `top_k` is above 1, the chosen experts' weights are scaled to add up to 1.

    Args:
        hidden_size: The width of a token.
        num_experts: How many experts there are to choose from.
        top_k: How many experts each token gets.
        score_function: "softmax" over all experts, or a "sigmoid" of each.
        bias_update_rate: Above 0, the router has an `expert_bias` [num_experts], which is added to the scores for the
            choice but not for the weights. `update_expert_biases` moves it by this much, to even out the load.
        routed_scale: A factor for all weights.
        **factory: The `device` and `dtype` of the weight, which is [num_experts, hidden_size].
    """

    expert_bias: torch.Tensor

    def __init__(
        self,
        hidden_size: int,
        num_experts: int,
        top_k: int,
        *,
        score_function: str = "softmax",
        bias_update_rate: float = 0.0,
        routed_scale: float = 1.0,
        **factory: Any,
    ) -> None:
        super().__init__()
        if score_function not in ("softmax", "sigmoid"):
            raise ValueError(f"score_function must be 'softmax' or 'sigmoid', got {score_function!r}")
        check_coefficient("bias_update_rate", bias_update_rate)
        check_coefficient("routed_scale", routed_scale)
        self.top_k, self.score_function = top_k, score_function
        self.bias_update_rate, self.routed_scale = bias_update_rate, routed_scale
        self.weight = torch.nn.Parameter(torch.empty(num_experts, hidden_size, **factory))
        if bias_update_rate:
            self.register_buffer("expert_bias", self.weight.new_empty(num_experts, dtype=torch.float32))
            # No buffer, since DDP would overwrite it with the first rank's.
            self._load = self.weight.new_empty(num_experts, dtype=torch.int64)
        self.reset_parameters()

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        if not self.bias_update_rate:
            return super()._apply(fn, recurse)
        bias = self.expert_bias
        super()._apply(fn, recurse)
        # In 16 bits, the bias would soon be too coarse for its updates.
        if self.expert_bias.dtype != torch.float32:
            self.expert_bias = bias.to(self.expert_bias.device)
        self._counts()
        return self

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        if self.bias_update_rate:  # with assign=True, the bias is the state's own tensor
            self.expert_bias = self.expert_bias.float()

    def _counts(self) -> torch.Tensor:
        """Return the load since the last update, on the bias's device. Loaders and FSDP2 move only buffers there."""
        load, device = self._load, self.expert_bias.device
        if load.device != device:
            self._load = torch.zeros_like(load, device=device) if load.is_meta else load.to(device)
        return self._load

    def reset_parameters(self) -> None:
        """Draw the weight anew, uniformly within ±1 / sqrt(hidden_size), as `torch.nn.Linear` does. Zero any bias."""
        bound = 1 / math.sqrt(self.weight.shape[1])
        torch.nn.init.uniform_(self.weight, -bound, bound)
        if self.bias_update_rate:
            self.expert_bias.zero_()
            self._load.zero_()

    def forward(self, tokens: torch.Tensor) -> Routing:
        """Choose the experts for a batch of tokens.

        Args:
            tokens: The tokens, [tokens, hidden_size].

        Returns:
            A named tuple of the chosen `experts` and their `weights`, both [tokens, top_k], and the `probabilities` of
            all experts, [tokens, num_experts].
        """
        with torch.autocast(tokens.device.type, enabled=False):
            # 16-bit tokens are copied, so that the caller may go on to change them in place, as in `x += layer(x)`.
            copies = tokens.dtype != torch.float32 and self.weight.requires_grad and torch.is_grad_enabled()
            logits = Logits.apply(tokens.clone() if copies else tokens, self.weight, torch.float32)
        scores = probabilities = logits.softmax(dim=-1) if self.score_function == "softmax" else logits.sigmoid()
        if self.score_function == "sigmoid":
            probabilities = _normalized(scores)
        if self.bias_update_rate:
            experts = (scores.detach() + self.expert_bias).topk(self.top_k, dim=-1).indices
            weights = scores.gather(-1, experts)
            if self.training:
                with hidden_from_policy():
                    self._counts().add_(count_choices(experts, len(self.expert_bias), torch.is_grad_enabled()))
        else:
            weights, experts = scores.topk(self.top_k, dim=-1)
        # A lone weight renormalised is always 1, and the router would learn nothing from the model's loss.
        if self.top_k > 1:
            weights = _normalized(weights)
        return Routing(experts, weights if self.routed_scale == 1 else weights * self.routed_scale, probabilities)


def _normalized(scores: torch.Tensor) -> torch.Tensor:
    # All of a token's sigmoids may be 0, and so may the scores that a bias has chosen.
    return scores / (scores.sum(dim=-1, keepdim=True) + 1e-20)


@torch.no_grad()
def update_expert_biases(model: torch.nn.Module, group: Group = None) -> None:
    """Move each router's bias towards an even load. Call it once after each optimizer step, on every rank of `group`.

    An expert that got fewer tokens than the mean since the last call gains `bias_update_rate`, and one that got more
    loses it. Only calls in training mode with gradients count.

    Args:
        model: Any module that holds `MoELayer`s.
        group: The ranks that hold the same layers, whose tokens count together. The default is all ranks.
    """
    check_type("model", model, torch.nn.Module)
    routers = [module for module in model.modules() if isinstance(module, TopKRouter) and module.bias_update_rate]
    if not routers:
        raise ValueError("the model has no router with a bias: build its MoELayers with a bias_update_rate above 0")
    loads = torch.cat([router._counts().to(routers[0].expert_bias.device) for router in routers])
    if dist.is_initialized():
        dist.all_reduce(loads, group=group)
    for router, load in zip(routers, loads.split([len(router._load) for router in routers]), strict=True):
        below_mean = (load.sum() - load * len(load)).sign()
        router.expert_bias.add_(below_mean.to(router.expert_bias), alpha=router.bias_update_rate)
        router._load.zero_()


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
