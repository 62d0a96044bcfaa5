"""Finds NVIDIA's apex, which shares its name with an unrelated web toolkit on PyPI."""

from __future__ import annotations

import importlib.metadata
import importlib.util
from pathlib import Path
from typing import NamedTuple


class Apex(NamedTuple):
    """What an installation of NVIDIA's apex offers.

    A Python-only install has the fused classes but not their extensions, and fails once they are used.

    Attributes:
        version: The installed version.
        fused_adam: Whether the extension behind `FusedAdam` is built.
        fused_norms: Whether the extension behind the fused norms is built.
    """

    version: str
    fused_adam: bool
    fused_norms: bool


def find_apex() -> Apex | None:
    """Return what NVIDIA's apex offers, or None without it. It imports nothing, since the web toolkit would raise."""
    spec = importlib.util.find_spec("apex")
    folders = (spec.submodule_search_locations or []) if spec else []
    if not any(Path(folder, "optimizers", "fused_adam.py").is_file() for folder in folders):
        return None
    try:
        version = importlib.metadata.version("apex")
    except importlib.metadata.PackageNotFoundError:
        version = "unknown version"
    return Apex(version, *(importlib.util.find_spec(name) is not None for name in ("amp_C", "fused_layer_norm_cuda")))
