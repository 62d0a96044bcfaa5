"""Keeps apex and TransformerEngine, which NVIDIA's container has, from the tests that run Megatron on the CPU."""

import sys
from importlib.machinery import PathFinder

INSTALLED = [name for name in ("apex", "transformer_engine") if PathFinder.find_spec(name)]


def hide() -> None:
    """Call it before Megatron is imported, which takes its Adam from them whatever the device."""
    sys.modules.update(dict.fromkeys(INSTALLED))
