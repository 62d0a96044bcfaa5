"""Megatron's router, with a balancing loss that the compiler can follow.

Megatron logs that loss in a global table and scales its gradient by a global tensor. Here two ops do so as they run.
"""

import itertools
import weakref
from typing import Any, cast

import torch
from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler
from megatron.core.transformer.moe.router import TopKRouter
from torch import Tensor
from torch.fx.experimental.sym_node import DynamicInt

from megafp4.moe.logits import Logits
from megafp4.ops.library import operator
from megafp4.parallel import group_named, name_of

_routers: weakref.WeakValueDictionary[int, "TraceableRouter"] = weakref.WeakValueDictionary()
_numbers = itertools.count(2)  # the compiler takes 0 and 1 for constants
_FOR_TOKENS = ("valid_token_count", "aux_loss_scale_")
_ROUTER_DTYPES = {"fp32": torch.float32, "fp64": torch.float64}


class TraceableRouter(TopKRouter):
    """Megatron's `TopKRouter`.

    Attributes:
        number: What an op finds it by. The compiler does not specialize on it, so equal layers share a graph.
        loss_total: If it is set, each balancing loss is added to it, without its coefficient.
    """

    number: int
    loss_total: Tensor | None = None

    def gating(self, input: Tensor) -> Tensor:
        """Return the logits. Megatron-Core 0.16's own method needs TransformerEngine."""
        dtype = _ROUTER_DTYPES.get(self.config.moe_router_dtype, input.dtype)
        logits = Logits.apply(input.flatten(0, -2), self.weight, dtype).unflatten(0, input.shape[:-1])
        return logits if self.bias is None else logits + self.bias

    def attach_and_log_load_balancing_loss(
        self, probs: Tensor, coefficient: float, loss: Tensor, name: str, group: Any, **options: Any
    ) -> Tensor:
        """Return `probs`, whose backward pass is now also that of `loss`."""
        if self.loss_total is not None:
            self.loss_total += loss.detach() / coefficient
        # The options that are left out serve only `calculate_per_token_loss`.
        flags = {key: each for key, each in options.items() if each is not None and not key.startswith(_FOR_TOKENS)}
        is_plain = not self.calculate_per_token_loss and all(isinstance(each, bool) for each in flags.values())
        if not (torch.compiler.is_compiling() and is_plain):
            return super().attach_and_log_load_balancing_loss(probs, coefficient, loss, name, group, **options)
        logged = self.number, coefficient, name, name_of(group), ",".join(flags), list(flags.values())
        return attach_router_loss(probs, loss, *logged)


@operator(lambda probs, *_: torch.empty_like(probs))
def attach_router_loss(
    probs: Tensor,
    loss: Tensor,
    router: int,
    coefficient: float,
    name: str,
    group: str,
    flag_names: str,
    flags: list[bool],
) -> Tensor:
    """Have Megatron log `loss`, and return a copy of `probs` whose gradient comes with one for `loss`."""
    options = dict(zip(flag_names.split(","), flags, strict=False))
    log = TopKRouter.attach_and_log_load_balancing_loss
    log(_routers[router], probs, coefficient, loss.detach(), name, group_named(group), **options)
    return probs.clone()


@operator(lambda gradient: gradient.new_empty((), dtype=torch.float32))
def router_loss_scale(gradient: Tensor) -> Tensor:
    """Return Megatron's scale. Taking the `gradient` keeps this out of the forward pass, where it is not yet set."""
    one, scale = gradient.new_ones((), dtype=torch.float32), MoEAuxLossAutoScaler.main_loss_backward_scale
    return one if scale is None else one.mul_(scale.reshape(()))


def _gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    return gradient, router_loss_scale(gradient), *[None] * 6


torch.library.register_autograd("megafp4::attach_router_loss", _gradients)


def make_routers_traceable(layer: torch.nn.Module) -> None:
    """Give the stock routers in `layer` that class."""
    for module in layer.modules():
        if type(module) is TopKRouter:
            router, number = cast(TraceableRouter, module), next(_numbers)
            router.__class__, router.number, _routers[number] = TraceableRouter, DynamicInt(number), router
