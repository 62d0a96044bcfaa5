"""Notes each point where the host would wait for the device, by the function that waits."""

import sys
from collections import Counter

import torch

from simulated_gpu import memory

#: How often each (function, reason) has waited. A function is named as in "megafp4.train.step.passes.run_batch".
counts: Counter[tuple[str, str]] = Counter()


def note(reason: str) -> None:
    """Charge a wait to the innermost caller outside PyTorch and the simulation."""
    if memory.captures:
        raise RuntimeError(f"operation not permitted when stream is capturing: {reason}")
    frame = sys._getframe()
    while frame is not None:
        module, function = frame.f_globals.get("__name__", ""), frame.f_code.co_qualname
        if module.partition(".")[0] not in ("torch", __package__):
            # A comprehension has a frame of its own only before Python 3.12.
            counts[f"{module}.{function.partition('.<locals>')[0]}", reason] += 1
            return
        frame = frame.f_back
    # Only a built-in operator's backward pass has no caller in Python.
    counts[f"autograd.{torch._C._current_autograd_node().name()}", reason] += 1
