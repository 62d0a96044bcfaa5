"""Timing for the benchmarks. Contenders take turns, so that a busy machine slows them alike."""

import platform
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch


class Row(NamedTuple):
    """A measurement beside its target: a speed-up that must be `at_least` it, or else a cost that may be at most it."""

    work: str
    ours: float
    peer: float
    relation: str
    target: float
    at_least: bool = False
    unit: str = "ms"

    @property
    def ratio(self) -> float:
        return round(self.peer / self.ours if self.at_least else self.ours / self.peer, 2)

    @property
    def margin(self) -> float:
        """1 or more where the target is met."""
        return self.ratio / self.target if self.at_least else self.target / self.ratio


def uneven_splits(groups: int, rows: int) -> list[int]:
    """As an unbalanced router gives them: log-normal sizes, and one group that is empty."""
    weights = torch.randn(groups, generator=torch.Generator().manual_seed(0)).mul(0.8).exp()
    weights[1] = 0
    return (weights.cumsum(0) / weights.sum() * rows).round().long().diff(prepend=torch.zeros(1).long()).tolist()


def best_ms(*contenders: Callable[[], object], rounds: int = 15) -> list[float]:
    """The shortest of `rounds` calls of each, after one to warm up."""
    best = [float("inf")] * len(contenders)
    for round_number in range(rounds + 1):
        for index, run in enumerate(contenders):
            start = time.perf_counter()
            run()
            if round_number:
                best[index] = min(best[index], (time.perf_counter() - start) * 1e3)
    return best


def machine() -> str:
    info = Path("/proc/cpuinfo")
    names = [line.split(":")[1].strip() for line in info.read_text().splitlines() if line.startswith("model name")]
    return f"{names[0] if names else platform.machine()}, PyTorch {torch.__version__}"
