"""The complete mixture-of-experts layer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from megafp4.format.checks import as_integer, check_factory, check_float_tensor, check_same_device
from megafp4.format.layout import as_matrix
from megafp4.moe.dispatch import Dispatch
from megafp4.moe.experts import SharedExpert, SwiGLUExperts, is_untouched
from megafp4.moe.router import AttachLoss, Routing, TopKRouter, balancing_loss, check_coefficient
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
            by itself.
        aux_loss_scale: Scales the load-balancing loss as you scale your own, such as a `GradScaler`'s `scale` method.
        score_function: The router's "softmax" over all experts, or a "sigmoid" of each.
        bias_update_rate: Above 0, a bias for each expert steers the router's choice, and `update_expert_biases` moves
            it by this much a step towards an even load.
        routed_scale: A factor for the router's weights.
        shared_ffn_hidden_size: The width of one more expert, which every token goes through. Over `ep_group` it is a
            data-parallel weight, as the router is.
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
        aux_loss_scale: Callable[[torch.Tensor], torch.Tensor] | None = None,
        score_function: str = "softmax",
        bias_update_rate: float = 0.0,
        routed_scale: float = 1.0,
        shared_ffn_hidden_size: int | None = None,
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
        check_coefficient("aux_loss_coeff", aux_loss_coeff)
        if aux_loss_scale is not None and not callable(aux_loss_scale):
            raise TypeError(f"aux_loss_scale must be a function of the loss, got {type(aux_loss_scale).__name__}")
        check_factory(device, dtype)
        recipe = as_recipe(recipe)
        ffn_hidden_size = as_integer("ffn_hidden_size", ffn_hidden_size, minimum=1)
        Plan("row", tp_group).shard_size("ffn_hidden_size", ffn_hidden_size, recipe.enabled)
        self.name = layer_name(name, "moe")
        self.aux_loss_coeff, self.aux_loss_scale = aux_loss_coeff, aux_loss_scale
        self.shared_ffn_hidden_size: int | None = None
        self.aux_loss: torch.Tensor | None = None
        self._groups = _Groups(ep_group, tp_group)
        self._router_shared = size_of(tp_group) == 1
        self.router = TopKRouter(
            hidden_size,
            num_experts,
            top_k,
            score_function=score_function,
            bias_update_rate=bias_update_rate,
            routed_scale=routed_scale,
            device=device,
            dtype=dtype,
        )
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
        if shared_ffn_hidden_size is not None:
            width = self.shared_ffn_hidden_size = as_integer(
                "shared_ffn_hidden_size", shared_ffn_hidden_size, minimum=1
            )
            Plan("row", tp_group).shard_size("shared_ffn_hidden_size", width, recipe.enabled)
            self.shared_expert = SharedExpert(
                hidden_size,
                width,
                recipe=recipe,
                name=f"{self.name}.shared_expert",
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
        # Under expert parallelism, sizes follow the routing, so no graph can hold the experts.
        through_experts = self._through_experts
        if size_of(self._groups.ep) > 1 and torch.compiler.is_compiling():
            through_experts = torch.compiler.disable(through_experts)
        out = through_experts(tokens, routing)
        if self.shared_ffn_hidden_size is not None:
            out = out + self.shared_expert(tokens)
        return out.view(x.shape)

    def _through_experts(self, tokens: torch.Tensor, routing: Routing) -> torch.Tensor:
        untouched = is_untouched(self.experts, SwiGLUExperts)
        takes_four_bits = untouched and self.experts.takes_four_bits()
        dispatch = Dispatch(routing.experts, self.num_experts, self._groups.ep, takes_four_bits=takes_four_bits)
        loss = balancing_loss(routing, dispatch.load)
        self.aux_loss = loss.detach()
        weights = routing.weights
        if self.training and self.aux_loss_coeff:
            loss = loss * self.aux_loss_coeff
            weights = AttachLoss.apply(weights, loss if self.aux_loss_scale is None else self.aux_loss_scale(loss))
        return self.experts(tokens, dispatch, weights) if untouched else dispatch.through(self.experts, tokens, weights)
