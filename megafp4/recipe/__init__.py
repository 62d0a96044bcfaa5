"""Which operands of which layers are quantized, and how."""

from megafp4.recipe.loading import as_recipe, load_recipe, recipe_from_dict
from megafp4.recipe.recipe import Recipe

__all__ = ["Recipe", "as_recipe", "load_recipe", "recipe_from_dict"]
