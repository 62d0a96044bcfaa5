"""Modules that `mf.convert` has put in NVFP4. Only their class changes, so hooks and references to them hold."""

from __future__ import annotations

import functools
from typing import Any, ClassVar

import torch

from megafp4.moe.dispatch import Dispatch
from megafp4.nn.core import HasCore, LinearCore


class Converted(torch.nn.Module):
    #: The attribute that holds each weight's core.
    CORES: ClassVar[dict[str, str]]
    original_class: ClassVar[type]

    def __reduce_ex__(self, protocol: Any) -> Any:
        # Pickle cannot find a class that was made at run time by its name.
        if is_wrapped(self):
            return super().__reduce_ex__(protocol)
        return _empty_module, (self.original_class,), self.__getstate__()


class ConvertedLinear(HasCore, Converted, torch.nn.Linear):
    """`fused_with` holds the layers that a server stacks with this one, under one tensor scale."""

    CORES: ClassVar = {"weight": "core"}
    fused_with: tuple[ConvertedLinear, ...] = ()

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return self.core(
            input, self.weight, self.bias, fused_with=[self._weight_for_amax(other) for other in self.fused_with]
        )

    def _weight_for_amax(self, other: ConvertedLinear) -> torch.Tensor:
        weight = other.weight.detach()
        if hasattr(weight, "full_tensor"):  # FSDP2 shards it apart from this layer, and only its amax matters
            return weight.abs().amax().full_tensor().reshape(1, 1).to(self.weight)  # type: ignore[attr-defined]
        return weight

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, recipe={self.recipe.name}"


class ConvertedExperts(Converted):
    """The fused experts of transformers' MoE models, on two grouped GEMMs."""

    CORES: ClassVar = {"gate_up_proj": "gate_up_core", "down_proj": "down_core"}
    gate_up_core: LinearCore
    down_core: LinearCore
    gate_up_proj: torch.nn.Parameter
    down_proj: torch.nn.Parameter
    _apply_gate: Any

    def forward(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        dispatch = Dispatch(top_k_index, len(self.gate_up_proj), None)
        gate_up = self.gate_up_core(dispatch.to_experts(hidden_states), self.gate_up_proj, m_splits=dispatch.m_splits)
        rows = self.down_core(self._apply_gate(gate_up), self.down_proj, m_splits=dispatch.m_splits)
        return (dispatch.from_experts(rows) * top_k_weights.unsqueeze(-1)).sum(dim=1).to(hidden_states.dtype)

    def extra_repr(self) -> str:
        return f"recipe={self.gate_up_core.recipe.name}"


@functools.cache
def _converted_class(original: type) -> type[Converted]:
    base = ConvertedLinear if issubclass(original, torch.nn.Linear) else ConvertedExperts
    return type(f"Converted{original.__name__}", (base, original), {"original_class": original})


def _empty_module(original: type) -> Converted:
    return object.__new__(_converted_class(original))


def is_wrapped(module: Converted) -> bool:
    """Whether something else, such as a parametrization, has changed the module's class since its conversion."""
    return type(module) is not _converted_class(module.original_class)


def core_of(module: torch.nn.Module, weight: str) -> LinearCore | None:
    return getattr(module, module.CORES[weight]) if isinstance(module, Converted) else None


def convert_weight(module: Any, weight: str, core: LinearCore) -> None:
    if not isinstance(module, Converted):
        kind: Any = type(module)
        module.__class__ = _converted_class(kind)
    vars(module)[module.CORES[weight]] = core


def restore(module: Converted) -> None:
    for attribute in (*module.CORES.values(), "fused_with"):
        vars(module).pop(attribute, None)
    module.__class__ = module.original_class
