"""A token dispatcher for Megatron's MoE layer, under which tokens and their gradients travel in 4 bits."""

from typing import Any

import torch
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.core.transformer.moe.token_dispatcher import (
    MoEAllGatherTokenDispatcher,
    MoEAlltoAllTokenDispatcher,
    MoETokenDispatcher,
)

from megafp4.format.layout import as_matrix
from megafp4.megatron import compat
from megafp4.megatron.experts import ExpertsLinear, GroupedExperts
from megafp4.megatron.mlp import is_swiglu
from megafp4.moe.dispatch import Dispatch
from megafp4.moe.experts import is_untouched


class FourBitDispatcher(MoETokenDispatcher):
    """Only plans the tokens' way, and hands that to `GroupedExperts`, which quantizes them and then moves them.

    `replaced` is the dispatcher that Megatron made, which has the configuration and the process groups. While `experts`
    or their linears have a hook, this moves floats itself, and they get the arguments that Megatron would pass.
    """

    def __init__(self, replaced: MoETokenDispatcher, experts: GroupedExperts) -> None:
        self.__dict__.update(vars(replaced))
        self.replaced, self._experts = replaced, experts

    def dispatch_preprocess(self, tokens: torch.Tensor, routing_map: torch.Tensor, probs: torch.Tensor) -> Any:
        """Return the tokens as a matrix, and the weights of their experts, [tokens, top_k].

        `routing_map` and `probs` are [tokens, experts]: whether a token goes to an expert, and with which weight.
        """
        experts = routing_map.to(torch.uint8).topk(self.config.moe_router_topk).indices
        self._shape = tokens.shape
        first, second = self._experts.linear_fc1, self._experts.linear_fc2
        parts = (self._experts, GroupedExperts), (first, ExpertsLinear), (second, ExpertsLinear)
        untouched = all(is_untouched(part, kind, len(compat.parameter_gather_hooks(part))) for part, kind in parts)
        receiver = first.core if untouched else None
        self._dispatch = Dispatch(experts, routing_map.shape[1], self.ep_group, self.tp_group, receiver)
        self._moves_floats = not untouched or self._dispatch.sends_floats
        return as_matrix(tokens), probs.gather(1, experts)

    def token_dispatch(self, tokens: torch.Tensor, weights: torch.Tensor) -> Any:
        """Move nothing yet."""
        return tokens, weights

    def dispatch_postprocess(self, tokens: torch.Tensor, weights: torch.Tensor) -> Any:
        """Return the arguments of the experts."""
        return self._dispatch.to_experts(tokens, weights) if self._moves_floats else (tokens, self._dispatch, weights)

    def combine_preprocess(self, tokens: torch.Tensor) -> torch.Tensor:
        """Return each token's sum over its experts, which under 4-bit dispatch they have made already."""
        return self._dispatch.to_tokens(tokens) if self._moves_floats else tokens

    def token_combine(self, tokens: torch.Tensor) -> torch.Tensor:
        """Move nothing more."""
        return tokens

    def combine_postprocess(self, tokens: torch.Tensor) -> torch.Tensor:
        """Return the result in the shape of the layer's input."""
        return tokens.view(self._shape)


def choose_dispatchers(layer: torch.nn.Module) -> None:
    """Give each MoE layer in `layer` a `FourBitDispatcher` if its recipe has a use for one, and else Megatron's.

    A layer that drops tokens, or that was given another kind of dispatcher such as DeepEP's, keeps its own.
    """
    for moe in layer.modules():
        if not isinstance(moe, MoELayer) or not isinstance(moe.experts, GroupedExperts):
            continue
        stock, experts = getattr(moe.token_dispatcher, "replaced", moe.token_dispatcher), moe.experts
        plain = type(stock) in (MoEAllGatherTokenDispatcher, MoEAlltoAllTokenDispatcher)
        first, second = experts.linear_fc1.core, experts.linear_fc2.core
        travels = first and second and (first.recipe.travels("input") or second.recipe.travels("gradient"))
        fits = plain and is_swiglu(moe.config) and moe.config.moe_expert_capacity_factor is None
        moe.token_dispatcher = FourBitDispatcher(stock, experts) if travels and fits else stock
