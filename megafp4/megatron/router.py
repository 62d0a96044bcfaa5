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

from megafp4.ops.library import operator
from megafp4.parallel import group_named, name_of

_routers: weakref.WeakValueDictionary[int, "TraceableRouter"] = weakref.WeakValueDictionary()
_numbers = itertools.count(2)  # the compiler takes 0 and 1 for constants


class TraceableRouter(TopKRouter):
    """Megatron's `TopKRouter`.

    Attributes:
        number: What an op finds it by. The compiler does not specialize on it, so equal layers share a graph.
        loss_total: If it is set, each balancing loss is added to it, without its coefficient.
    """

    number: int
    loss_total: Tensor | None = None

    def attach_and_log_load_balancing_loss(
        self, probs: Tensor, coefficient: float, loss: Tensor, name: str, group: Any, **options: Any
    ) -> Tensor:
        """Return `probs`, whose backward pass is now also that of `loss`."""
        if self.loss_total is not None:
            self.loss_total += loss.detach() / coefficient
        flags = {key: value for key, value in options.items() if key != "valid_token_count" and value is not None}
        if not torch.compiler.is_compiling() or not all(isinstance(value, bool) for value in flags.values()):
            return super().attach_and_log_load_balancing_loss(probs, coefficient, loss, name, group, **options)
        tokens = options.get("valid_token_count")
        scaled = loss * (len(probs) if tokens is None else tokens) if self.calculate_per_token_loss else loss
        logged = loss.detach(), self.number, coefficient, name, name_of(group), ",".join(flags), list(flags.values())
        return attach_router_loss(probs, scaled, *logged)


@operator(lambda probs, *_: torch.empty_like(probs))
def attach_router_loss(
    probs: Tensor,
    scaled_loss: Tensor,
    loss: Tensor,
    router: int,
    coefficient: float,
    name: str,
    group: str,
    flag_names: str,
    flags: list[bool],
) -> Tensor:
    """Have Megatron log `loss`, and return a copy of `probs` whose gradient comes with one for `scaled_loss`."""
    options = dict(zip(flag_names.split(","), flags, strict=False))
    log = TopKRouter.attach_and_log_load_balancing_loss
    log(_routers[router], probs, coefficient, loss, name, group_named(group), **options)
    return probs.clone()


@operator(lambda gradient: gradient.new_empty((), dtype=torch.float32))
def router_loss_scale(gradient: Tensor) -> Tensor:
    """Return Megatron's scale. Taking the `gradient` keeps this out of the forward pass, where it is not yet set."""
    one, scale = gradient.new_ones((), dtype=torch.float32), MoEAuxLossAutoScaler.main_loss_backward_scale
    return one if scale is None else one.mul_(scale.reshape(()))


def _gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    return gradient, router_loss_scale(gradient), *[None] * 7


torch.library.register_autograd("megafp4::attach_router_loss", _gradients)


def make_routers_traceable(layer: torch.nn.Module) -> None:
    """Give the stock routers in `layer` that class."""
    for module in layer.modules():
        if type(module) is TopKRouter:
            router, number = cast(TraceableRouter, module), next(_numbers)
            router.__class__, router.number, _routers[number] = TraceableRouter, DynamicInt(number), router
