"""Nested settings as one flat dictionary."""

from typing import Any


def flatten(settings: Any, prefix: str = "") -> dict[str, Any]:
    """Return the values of the nested dictionary `settings`, by keys such as "recipe.weight.block"."""
    if not isinstance(settings, dict):
        return {prefix.removeprefix("."): settings}
    return {key: leaf for name, part in settings.items() for key, leaf in flatten(part, f"{prefix}.{name}").items()}
