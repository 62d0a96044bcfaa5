"""The complete mixture-of-experts layer."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.distributed as dist

from megafp4.format.checks import as_integer, check_factory, check_float_tensor, check_same_device
from megafp4.format.layout import as_matrix
from megafp4.moe.dispatch import Dispatch
from megafp4.moe.experts import SwiGLUExperts
from megafp4.moe.router import AttachLoss, TopKRouter, balancing_loss
from megafp4.nn import Plan
from megafp4.nn.core import layer_name
from megafp4.nn.linear import Device
from megafp4.parallel import Group, rank_in, size_of
from megafp4.recipe import Recipe, as_recipe


class _Groups:
    """Process groups, which a copied layer shares with the original."""

    def __init__(self, ep_group: Group, tp_group: Group) -> None:
        self.ep, self.tp = ep_group, tp_group

    def __deepcopy__(self, memo: Any) -> _Groups:
        return self


class MoELayer(torch.nn.Module):
    """A mixture-of-experts layer: a top-k router in float32, and SwiGLU experts in NVFP4. No token is dropped.

    Args:
        hidden_size: The width of the input and of the output.
        ffn_hidden_size: The width inside each expert, before sharding.
        num_experts: The number of experts on all ranks together.
        top_k: How many experts each token goes to.
        recipe: A `Recipe` or its name, which says how to quantize.
        ep_group: The expert-parallel ranks, which bring their own tokens and hold different experts. Over this group
            the router is a data-parallel weight: initialize it alike, and reduce its gradient yourself.
        tp_group: The tensor-parallel ranks, which bring the same tokens and hold different parts of each expert. They
            copy their first rank's router at the first call.
        aux_loss_coeff: The weight of the load-balancing loss. In training, the backward pass adds that loss's gradient
            by itself, so if you scale your own loss, scale this too.
        name: The layer's name, which labels its statistics and keys its rounding noise. Unnamed layers are numbered.
        device: The device of the weights.
        dtype: The dtype of the weights.

    Attributes:
        aux_loss: The latest load-balancing loss, without its coefficient, for logging. Under expert parallelism, it is
            this rank's share.
    """

    def __init__(
        self,
        hidden_size: int,
        ffn_hidden_size: int,
        num_experts: int,
        top_k: int,
        *,
        recipe: Recipe | str,
        ep_group: Group = None,
        tp_group: Group = None,
        aux_loss_coeff: float = 0.01,
        name: str | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.hidden_size = as_integer("hidden_size", hidden_size, minimum=1)
        self.num_experts = as_integer("num_experts", num_experts, minimum=1)
        if as_integer("top_k", top_k, minimum=1) > num_experts:
            raise ValueError(f"top_k must be at most num_experts={num_experts}, got {top_k}")
        if num_experts % size_of(ep_group):
            raise ValueError(f"num_experts={num_experts} must divide among the {size_of(ep_group)} ranks of ep_group")
        if not isinstance(aux_loss_coeff, int | float):
            raise TypeError(f"aux_loss_coeff must be a number, got {type(aux_loss_coeff).__name__}")
        if not 0 <= aux_loss_coeff < math.inf:
            raise ValueError(f"aux_loss_coeff must be finite and 0 or more, got {aux_loss_coeff}")
        check_factory(device, dtype)
        recipe = as_recipe(recipe)
        ffn_hidden_size = as_integer("ffn_hidden_size", ffn_hidden_size, minimum=1)
        Plan("row", tp_group).shard_size("ffn_hidden_size", ffn_hidden_size, recipe.enabled)
        self.name = layer_name(name, "moe")
        self.aux_loss_coeff = aux_loss_coeff
        self.aux_loss: torch.Tensor | None = None
        self._groups = _Groups(ep_group, tp_group)
        self._router_shared = size_of(tp_group) == 1
        self.router = TopKRouter(hidden_size, num_experts, top_k, device=device, dtype=dtype)
        local = num_experts // size_of(ep_group)
        self.experts = SwiGLUExperts(
            local,
            hidden_size,
            ffn_hidden_size,
            recipe=recipe,
            name=f"{self.name}.experts",
            first_expert=local * rank_in(ep_group),
            total_experts=num_experts,
            tp_group=tp_group,
            device=device,
            dtype=dtype,
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """Send each token to its `top_k` experts, and add up their outputs with the router's weights.

        Args:
            x: The tokens, [..., hidden_size].

        Returns:
            A tensor with the shape of `x`.
        """
        check_float_tensor("x", x)
        check_float_tensor("router.weight", self.router.weight)
        check_same_device(x=x, weights=self.router.weight)
        if x.shape[-1] != self.hidden_size:
            raise ValueError(f"{self.name}: x must have {self.hidden_size} features, got shape {list(x.shape)}")
        if not self._router_shared and not x.is_meta:
            # Ranks that routed differently would add up parts of different experts. The weight has its device by now.
            dist.broadcast(self.router.weight.data, group=self._groups.tp, group_src=0)
            self._router_shared = True
        tokens = as_matrix(x)
        routing = self.router(tokens)
        dispatch = Dispatch(routing.experts, self.num_experts, self._groups.ep)
        loss = balancing_loss(routing, dispatch.load)
        self.aux_loss = loss.detach()
        weights = routing.weights
        if self.training and self.aux_loss_coeff:
            weights = AttachLoss.apply(weights, loss * self.aux_loss_coeff)
        outputs = dispatch.from_experts(self.experts(dispatch.to_experts(tokens), dispatch.m_splits))
        return (outputs * weights.unsqueeze(-1)).sum(dim=1).to(outputs.dtype).view(x.shape)
