"""Lets recipe files leave out their defaults, although Hydra knows only the keys that a file states."""

import contextlib
import dataclasses
import functools
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf

from megafp4.format import QuantSpec
from megafp4.paths import config_dir
from megafp4.recipe import Recipe, load_recipe

# A run's default folder is named by a digest of its settings, in which these recipes have every key. Any other file
# counts as it is written, so a new recipe need not be listed.
_COMPLETED_RECIPES = ("4over6", "fast", "none", "nvidia", "qat", "search")


@contextlib.contextmanager
def configs_with_complete_recipes() -> Iterator[Path]:
    """Yield a temporary folder of links to configs/, in which the shipped recipes have their defaults filled in.

    The files are completed, and not the composed settings, because a user's file can extend one through Hydra's
    `defaults` list and refer to its keys.
    """
    with tempfile.TemporaryDirectory(prefix="megafp4-configs-") as name:
        folder = Path(name)
        (folder / "recipe").mkdir()
        for file in (f"recipe/{recipe}.yaml" for recipe in _COMPLETED_RECIPES):
            (folder / file).write_text(_complete_text(config_dir() / file))
        for source in (*config_dir().iterdir(), *(config_dir() / "recipe").iterdir()):
            if not (link := folder / source.relative_to(config_dir())).exists():
                link.symlink_to(source)
        yield folder


@functools.cache
def _complete_text(shipped_recipe: Path) -> str:
    return yaml.safe_dump(dataclasses.asdict(load_recipe(shipped_recipe)), sort_keys=False)


def omitted_keys(recipe: Any) -> set[str]:
    """Return the settings, such as "recipe.weight.block", that the composed `recipe` section leaves at their defaults.

    An operand in high precision has no options, so that setting one of them cannot quantize it by accident.
    """
    if not isinstance(recipe, DictConfig):
        return set()
    stated: Any = OmegaConf.to_container(recipe)
    omitted = {f"recipe.{field.name}" for field in dataclasses.fields(Recipe) if field.name not in stated}
    for operand, spec in stated.items():
        if isinstance(spec, dict):
            options = (field.name for field in dataclasses.fields(QuantSpec))
            omitted |= {f"recipe.{operand}.{option}" for option in options if option not in spec}
    return omitted
