"""Which statistics to take, of which layers, and on which steps."""

from __future__ import annotations

import math
import re
from collections.abc import Collection
from dataclasses import dataclass

TENSORS = ("activation", "weight", "gradient")

# TransformerEngine's fused modules, and the linears that do their work here.
_FUSED_MODULES = {
    "layernorm_linear": ("linear_qkv",),
    "layernorm_qkv": ("linear_qkv",),
    "layernorm_mlp": ("linear_fc1", "linear_fc2"),
}


@dataclass(frozen=True)
class Request:
    """A request for some statistics of one tensor, on a schedule.

    Attributes:
        tensor: "activation", "weight" or "gradient".
        statistics: The names of the statistics.
        freq: They are recorded on the steps that are multiples of this.
        windows: Pairs of a first and a last step, both included. A step must lie in one of them.
    """

    tensor: str
    statistics: tuple[str, ...]
    freq: int = 1
    windows: tuple[tuple[float, float], ...] = ((-math.inf, math.inf),)

    def due(self, step: int) -> bool:
        """Return whether the statistics are recorded on `step`."""
        return step % self.freq == 0 and any(start <= step <= end for start, end in self.windows)


def _has_type(layer: str, layer_type: str) -> bool:
    return any(part in layer for part in (layer_type, *_FUSED_MODULES.get(layer_type, ())))


@dataclass(frozen=True)
class Section:
    """One section of a configuration: some requests, and the layers that they apply to.

    Attributes:
        name: What messages call the section.
        requests: What to record of each selected layer.
        layer_types: A layer is selected if its name contains one of these.
        pattern: A layer is also selected if this regular expression is found in its name.
    """

    name: str
    requests: tuple[Request, ...]
    layer_types: tuple[str, ...] = ()
    pattern: str | None = None

    def _matches_pattern(self, layer: str) -> bool:
        return self.pattern is not None and re.search(self.pattern, layer) is not None

    def selects(self, layer: str) -> bool:
        """Return whether the section applies to the layer named `layer`."""
        return any(_has_type(layer, layer_type) for layer_type in self.layer_types) or self._matches_pattern(layer)

    def unmatched(self, layers: Collection[str]) -> str | None:
        """Return a message that names the types and the pattern that select none of `layers`, or None if all do."""
        idle = [kind for kind in self.layer_types if not any(_has_type(layer, kind) for layer in layers)]
        if self.pattern is not None and not any(map(self._matches_pattern, layers)):
            idle.append(self.pattern)
        if not idle:
            return None
        hint = f"layers have names like {', '.join(sorted(layers)[:4])}" if layers else "no megafp4 layer has run"
        return f"statistics section {self.name}: no layer matches {' or '.join(map(repr, idle))}; {hint}"
