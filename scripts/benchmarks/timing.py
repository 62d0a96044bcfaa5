"""Timing for the benchmarks. Contenders take turns, so that a busy machine slows them alike."""

import platform
import time
from collections.abc import Callable
from pathlib import Path

import torch


def best_seconds(contenders: dict[str, Callable[[], object]], rounds: int = 9) -> dict[str, float]:
    """The shortest of `rounds` calls of each, after one to warm up."""
    best = dict.fromkeys(contenders, float("inf"))
    for round_number in range(rounds + 1):
        for name, run in contenders.items():
            start = time.perf_counter()
            run()
            if round_number:
                best[name] = min(best[name], time.perf_counter() - start)
    return best


def machine() -> str:
    info = Path("/proc/cpuinfo")
    names = [line.split(":")[1].strip() for line in info.read_text().splitlines() if line.startswith("model name")]
    return f"{names[0] if names else platform.machine()}, PyTorch {torch.__version__}"
