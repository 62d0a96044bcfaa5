"""Checks `data.blend`, and brings the two ways of writing it into one."""

import math
import os

from megafp4.train.config.schema import DataConfig


def checked_blend(data: DataConfig) -> list[float | str] | None:
    """Return `data.blend` as Megatron writes one, [weight, path, weight, path, ...], or None if there is none.

    It may also be given as {path: weight, ...}. Anything else raises `ValueError`.
    """
    blend = data.blend
    if blend is None:
        return None
    if data.path is not None:
        raise ValueError("data.blend and data.path both name the training data: set only one")
    if isinstance(blend, dict):
        blend = [item for path, weight in blend.items() for item in (weight, path)]
    if not isinstance(blend, list) or not blend or len(blend) % 2:
        raise ValueError(f"data.blend must be [weight, path, weight, path, ...] or {{path: weight}}, not {blend!r}")
    checked: list[float | str] = []
    seen: set[str] = set()
    for weight, path in zip(blend[::2], blend[1::2], strict=True):
        if type(weight) not in (int, float) or not 0 < weight < math.inf:
            raise ValueError(f"data.blend: each path needs a weight above 0 before it, not {weight!r}")
        if not isinstance(path, str) or not path or os.path.expanduser(path).startswith("~"):
            raise ValueError(f"data.blend: {path!r} is not a path; put quotes around one that looks like a number")
        if (real_path := os.path.realpath(os.path.expanduser(path))) in seen:
            raise ValueError(f"data.blend names {path} twice: name it once, with the sum of its weights")
        seen.add(real_path)
        checked += [float(weight), path]
    return checked
