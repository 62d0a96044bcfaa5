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
    """How to quantize one tensor to NVFP4. docs/format.md gives the exact arithmetic of each option.

    Args:
        scale_rule: How a block's scale is chosen. "max" takes the block's largest magnitude to 6, the largest code.
            "4over6", "search4" and "search" try 2, 4 and 9 scales, and keep the one with the least error.
        error: What those three rules minimise under nearest rounding: "mse", "mae", or "integer_mse", a squared error
            in whole numbers that is cheaper to compute.
        fast_math: Whether "mse" and "mae" are measured on the scaled values, which needs no division.
        block: The elements that share a scale: (1, 16), or (16, 16) so that a matrix and its transpose decode alike.
        rounding: "nearest", or at random. "stochastic" keeps the max rule's scale, which may clip a little. "unbiased"
            takes a scale that does not clip, and "unbiased_fast" does that with half as many random bits.
        hadamard: Whether each block is rotated by a 16×16 Hadamard matrix first, which spreads its outliers.
        tensor_scale: The scale above those of the blocks: "tensor" for one in all, "row" for one a row, "none" for a
            fixed 1, or "pow2" for one power of two, which lets the input be read only once.
        scale_ceiling: The block scale that the tensor's largest value gets: 256 or 448. None means 448 under the "max"
            rule, and 256 under the others.

    Raises:
        ValueError: If a value is unknown, or if two options do not go together.
    """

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
        for name, choices in CHOICES.items():
            value = getattr(self, name)
            if value not in choices:
                raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")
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
        # A pickle also holds the cached `code`, which means another spec once a choice has been added.
        self.__dict__.update({name: state[name] for name in CHOICES})
        self.__post_init__()

    @functools.cached_property
    def ceiling(self) -> float:
        """The block scale that the tensor's largest value gets: `scale_ceiling`, or else the scale rule's default."""
        return float(self.scale_ceiling or (448 if self.scale_rule == "max" else 256))

    @functools.cached_property
    def tiled(self) -> bool:
        """Whether each 16×16 tile shares a scale, instead of each 16 elements of a row."""
        return self.block == (16, 16)

    @functools.cached_property
    def one_scale(self) -> bool:
        """Whether a matrix has a single tensor scale, which is made from its largest magnitude."""
        return self.tensor_scale in ("tensor", "pow2")

    @functools.cached_property
    def power_of_two(self) -> bool:
        """Whether the tensor scale is rounded up to a power of two."""
        return self.tensor_scale == "pow2"

    @functools.cached_property
    def unbiased(self) -> bool:
        """Whether rounding is random and the block scales are raised so that nothing clips."""
        return self.rounding in ("unbiased", "unbiased_fast")

    @functools.cached_property
    def random(self) -> bool:
        """Whether rounding needs random numbers."""
        return self.rounding != "nearest"

    @functools.cached_property
    def code(self) -> int:
        """The spec as one integer, which can pass through a `torch.library` op. `from_code` turns it back."""
        code = 0
        for name, choices in reversed(CHOICES.items()):
            code = code * len(choices) + choices.index(getattr(self, name))
        return code

    @functools.cached_property
    def record(self) -> tuple[int | bool | float, ...]:
        """The spec as the fields of `Spec` in csrc/core/args.h, for the kernels."""
        rule, error, fast_math, tiled, rounding, hadamard, scaling, _ = (
            choices.index(getattr(self, name)) for name, choices in CHOICES.items()
        )
        return rule, error, bool(fast_math), bool(tiled), rounding, bool(hadamard), scaling, self.ceiling

    @staticmethod
    @functools.cache
    def from_code(code: int) -> QuantSpec:
        """Return the spec whose `code` property is the integer `code`."""
        options = {}
        for name, choices in CHOICES.items():
            code, index = divmod(code, len(choices))
            options[name] = choices[index]
        return QuantSpec(**options)
