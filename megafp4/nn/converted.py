"""A `torch.nn.Linear` that runs in NVFP4. Only its class changes, so its hooks and every reference to it hold."""

from __future__ import annotations

from typing import Any

import torch

from megafp4.nn.core import LinearCore
from megafp4.recipe import Recipe, as_recipe


class ConvertedLinear(torch.nn.Linear):
    """What `mf.convert` makes of a linear layer."""

    core: LinearCore
    original_class: type[torch.nn.Linear] = torch.nn.Linear

    @property
    def recipe(self) -> Recipe:
        return self.core.recipe

    @recipe.setter
    def recipe(self, recipe: Recipe | str) -> None:
        self.core.recipe = as_recipe(recipe)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return self.core(input, self.weight, self.bias)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, recipe={self.recipe.name}"

    def __reduce_ex__(self, protocol: Any) -> Any:
        # Pickle cannot find a class that was made at run time by its name.
        if is_wrapped(self):
            return super().__reduce_ex__(protocol)
        return _empty_layer, (self.original_class,), self.__getstate__()


_classes: dict[type[torch.nn.Linear], type[ConvertedLinear]] = {torch.nn.Linear: ConvertedLinear}


def _converted_class(original: type[torch.nn.Linear]) -> type[ConvertedLinear]:
    if original not in _classes:
        bases = (ConvertedLinear, original)
        _classes[original] = type(f"Converted{original.__name__}", bases, {"original_class": original})
    return _classes[original]


def _empty_layer(original: type[torch.nn.Linear]) -> ConvertedLinear:
    return object.__new__(_converted_class(original))


def is_wrapped(layer: ConvertedLinear) -> bool:
    """Whether something else, such as a parametrization, has changed the layer's class since its conversion."""
    return type(layer) is not _converted_class(layer.original_class)


def convert_layer(layer: torch.nn.Linear, core: LinearCore) -> None:
    layer.__class__ = _converted_class(type(layer))
    vars(layer)["core"] = core


def restore_layer(layer: ConvertedLinear) -> None:
    del layer.core
    layer.__class__ = layer.original_class  # type: ignore[assignment]
