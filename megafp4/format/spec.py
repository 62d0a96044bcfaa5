"""The options of one quantization."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

# The order of each tuple is that of its enum in csrc/core/args.h.
CHOICES: dict[str, tuple[Any, ...]] = {
    "scale_rule": ("max", "4over6", "search", "search4"),
    "error": ("mse", "mae", "integer_mse"),
    "fast_math": (False, True),
    "block": ((1, 16), (16, 16)),
    "rounding": ("nearest", "stochastic", "unbiased", "unbiased_fast"),
    "hadamard": (False, True),
    "tensor_scale": ("tensor", "row", "none", "pow2"),
    "scale_ceiling": (None, 256, 448),
}


@dataclass(frozen=True)
class QuantSpec:
    """How to quantize one tensor. docs/format.md defines each option."""

    scale_rule: str = "max"
    error: str = "mse"
    fast_math: bool = False
    block: tuple[int, int] = (1, 16)
    rounding: str = "nearest"
    hadamard: bool = False
    tensor_scale: str = "tensor"
    scale_ceiling: float | None = None

    def __post_init__(self) -> None:
        if isinstance(self.block, list):
            object.__setattr__(self, "block", tuple(self.block))
        code = 0
        for name, choices in reversed(CHOICES.items()):
            value = getattr(self, name)
            if value not in choices:
                raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")
            code = code * len(choices) + choices.index(value)
        object.__setattr__(self, "_code", code)
        if self.rounding == "stochastic" and self.scale_rule != "max":
            raise ValueError(
                f"rounding='stochastic' is biased with scale_rule={self.scale_rule!r}: use rounding='unbiased'"
            )
        if self.tiled and self.tensor_scale == "row":
            raise ValueError("block=(16, 16) shares a scale between rows, so it cannot have tensor_scale='row'")
        if self.power_of_two and self.scale_rule != "max" and self.ceiling != 256:
            raise ValueError(
                f"with tensor_scale='pow2', scale_rule={self.scale_rule!r} needs the room that scale_ceiling=256 leaves"
            )

    def __setstate__(self, state: dict[str, Any]) -> None:
        # The code depends on the number of choices, which a pickle from an earlier release knew nothing of.
        self.__dict__.update(state)
        self.__post_init__()

    @property
    def ceiling(self) -> float:
        """The block scale that the tensor's largest value gets."""
        return float(self.scale_ceiling or (448 if self.scale_rule == "max" else 256))

    @property
    def tiled(self) -> bool:
        return self.block == (16, 16)

    @property
    def one_scale(self) -> bool:
        """Whether a matrix has one tensor scale, which follows from its amax."""
        return self.tensor_scale in ("tensor", "pow2")

    @property
    def power_of_two(self) -> bool:
        return self.tensor_scale == "pow2"

    @property
    def unbiased(self) -> bool:
        return self.rounding in ("unbiased", "unbiased_fast")

    @property
    def random(self) -> bool:
        return self.rounding != "nearest"

    @property
    def code(self) -> int:
        """The spec as one integer, which can pass through a `torch.library` op."""
        return self.__dict__["_code"]

    @staticmethod
    @functools.cache
    def from_code(code: int) -> QuantSpec:
        options = {}
        for name, choices in CHOICES.items():
            code, index = divmod(code, len(choices))
            options[name] = choices[index]
        return QuantSpec(**options)
