"""Recipes from YAML files and dictionaries."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from megafp4.format import QuantSpec
from megafp4.machine.shipped import config_dir
from megafp4.recipe.recipe import OPERANDS, Recipe


def _check_keys(where: str, options: object, schema: type) -> None:
    if not isinstance(options, Mapping):
        raise ValueError(f"{where} must be a mapping of options, got {options!r}")
    allowed = [field.name for field in dataclasses.fields(schema)]
    for key in options:
        if key not in allowed:
            raise ValueError(f"unknown key {where}.{key}; the keys are {', '.join(allowed)}")


def recipe_from_dict(options: Mapping[str, Any]) -> Recipe:
    """Return the `Recipe` that `options` describes, in the shape of a recipe file.

    Each operand is a mapping of `QuantSpec` options, or None. A key that is left out takes its default, and an unknown
    key or a bad value raises `ValueError`.
    """
    _check_keys("recipe", options, Recipe)
    fields = dict(options)
    for operand in OPERANDS:
        if fields.get(operand) is not None:
            _check_keys(f"recipe.{operand}", fields[operand], QuantSpec)
            try:
                fields[operand] = QuantSpec(**fields[operand])
            except ValueError as error:
                raise ValueError(f"recipe.{operand}: {error}") from None
    try:
        return Recipe(**fields)
    except (TypeError, ValueError) as error:
        raise ValueError(f"recipe: {error}") from None


def load_recipe(name: str | Path, overrides: Iterable[str] = ()) -> Recipe:
    """Read a recipe from its YAML file, and return it with `overrides` applied.

    Args:
        name: A shipped recipe's name, such as "fast", or the path of a YAML file.
        overrides: Strings such as "weight.scale_rule=4over6", whose values are YAML. The trainer's spellings,
            "recipe.weight.scale_rule=4over6" with or without "+", work too.

    Raises:
        ValueError: If there is no such recipe, a key is unknown or repeated, or a value is not allowed.
    """
    # Imported here to keep `import megafp4` quick, and usable where only PyTorch is installed.
    from megafp4.recipe.yaml_parsing import parse_yaml

    if not isinstance(name, str | Path):
        raise TypeError(f"name must be a recipe's name or a path, got {type(name).__name__}")
    if isinstance(overrides, str):
        raise TypeError(f"overrides must be a list of 'key=value' strings, got the string {overrides!r}")
    shipped = {path.stem: path for path in (config_dir() / "recipe").glob("*.yaml")}
    path = shipped.get(str(name), Path(name))
    if not path.is_file():
        raise ValueError(f"unknown recipe {str(name)!r}: give a YAML file, or one of {', '.join(sorted(shipped))}")
    try:
        with path.open("rb") as file:
            options = parse_yaml(file)
        _check_keys("recipe", options, Recipe)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals:
            raise ValueError(f"an override must look like 'weight.scale_rule=4over6', got {override!r}")
        try:
            value = parse_yaml(text)
        except ValueError as error:
            raise ValueError(f"the override {override!r} is {error}") from None
        field, dot, option = key.lstrip("+").removeprefix("recipe.").partition(".")
        if dot:
            spec = options.get(field)
            value = {**(spec if isinstance(spec, Mapping) else {}), option: value}
        options[field] = value
    return recipe_from_dict({"name": path.stem, **options})


@functools.cache
def _shipped_recipe(name: str) -> Recipe:
    return load_recipe(name)


def as_recipe(recipe: Recipe | str | Path) -> Recipe:
    """Return `recipe` itself if it is a `Recipe`, or else load the one of that name or path."""
    if isinstance(recipe, Recipe):
        return recipe
    if not isinstance(recipe, str | Path):
        raise TypeError(f"recipe must be a Recipe or a recipe's name, got {type(recipe).__name__}")
    # A model asks once for each layer. Users' own files may change, so those are read each time.
    shipped = isinstance(recipe, str) and (config_dir() / "recipe" / f"{recipe}.yaml").is_file()
    return _shipped_recipe(recipe) if shipped else load_recipe(recipe)
