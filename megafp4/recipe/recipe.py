"""A `QuantSpec` for each of a linear layer's six GEMM operands, and the layers that use them."""

from __future__ import annotations

import dataclasses
import fnmatch
import math
from collections.abc import Iterable
from dataclasses import dataclass

from megafp4.format import QuantSpec

GEMMS = {
    "forward": ("input", "weight"),
    "data gradient": ("gradient", "weight_t"),
    "weight gradient": ("gradient_t", "input_t"),
}
OPERANDS = tuple(operand for pair in GEMMS.values() for operand in pair)


def matches(pattern: str, layer_name: str) -> bool:
    """Whether a shell-style pattern matches whole dot-separated parts of a layer's name."""
    return fnmatch.fnmatchcase(f".{layer_name}.", f"*.{pattern}.*")


@dataclass(frozen=True)
class Recipe:
    """An operand that is None stays in high precision. The `_t` operands are the transposed ones.

    `exclude` names layers to leave in high precision, and so does `exclude_last_fraction`, as a share of the depth.
    `invariant=False` drops the amax reductions that only make the bytes independent of the parallel layout.
    """

    name: str = "custom"
    input: QuantSpec | None = None
    weight: QuantSpec | None = None
    gradient: QuantSpec | None = None
    weight_t: QuantSpec | None = None
    gradient_t: QuantSpec | None = None
    input_t: QuantSpec | None = None
    exclude: tuple[str, ...] = ()
    exclude_last_fraction: float = 0.15
    invariant: bool = True

    def __post_init__(self) -> None:
        for operand in OPERANDS:
            if not isinstance(getattr(self, operand), QuantSpec | None):
                raise TypeError(f"{operand} must be a QuantSpec or None, got {getattr(self, operand)!r}")
        for gemm, pair in GEMMS.items():
            if len({bool(spec and spec.hadamard) for spec in (getattr(self, operand) for operand in pair)}) > 1:
                raise ValueError(
                    f"the Hadamard rotation cancels only on both operands of the {gemm} GEMM: "
                    f"set hadamard alike on {pair[0]} and {pair[1]}"
                )
        if not isinstance(self.exclude, list | tuple) or not all(isinstance(item, str) for item in self.exclude):
            raise TypeError(f"exclude must be a list of layer name patterns, got {self.exclude!r}")
        object.__setattr__(self, "exclude", tuple(self.exclude))
        if not isinstance(self.exclude_last_fraction, int | float) or not 0 <= self.exclude_last_fraction <= 1:
            raise ValueError(f"exclude_last_fraction must lie between 0 and 1, got {self.exclude_last_fraction!r}")
        if not isinstance(self.invariant, bool):
            raise TypeError(f"invariant must be true or false, got {self.invariant!r}")

    @property
    def enabled(self) -> bool:
        """Whether any operand is quantized."""
        return any(getattr(self, operand) is not None for operand in OPERANDS)

    def high_precision(self) -> Recipe:
        return dataclasses.replace(self, **dict.fromkeys(OPERANDS))  # type: ignore[arg-type]

    def for_layer(self, name: str, index: int | None = None, depth: int | None = None) -> Recipe:
        """The recipe of the linear `name`, in transformer layer `index` of `depth`."""
        excluded = any(matches(pattern, name) for pattern in self.exclude)
        if index is not None and depth is not None:
            # The nudge keeps a product such as 0.29 * 100 from flooring to 28.
            excluded |= index >= depth - math.floor(self.exclude_last_fraction * depth + 1e-9)
        return self.high_precision() if excluded else self

    def check_patterns(self, layer_names: Iterable[str]) -> None:
        """Refuse a pattern that matches no layer, since it is most likely misspelt."""
        names = list(layer_names)
        for pattern in self.exclude:
            if not any(matches(pattern, name) for name in names):
                raise ValueError(
                    f"the exclude pattern {pattern!r} matches no layer; layers have names like {', '.join(names[:4])}"
                )
