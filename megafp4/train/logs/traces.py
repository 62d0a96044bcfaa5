"""Records PyTorch profiler traces of the steps in `run.profile_steps`."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist

from megafp4.train.runtime.chores import unhurried
from megafp4.train.runtime.printing import say_fact


@contextlib.contextmanager
def traced(folder: Path, step: int) -> Iterator[None]:
    """Profile the block, and write each rank's trace under the run's `folder`. Every rank must enter it."""
    with torch.profiler.profile(record_shapes=True) as profiler:
        yield
    with unhurried():
        (traces := folder / "traces").mkdir(parents=True, exist_ok=True)
        profiler.export_chrome_trace(str(traces / f"step_{step:08d}_rank_{dist.get_rank()}.json.gz"))
    say_fact("trace", f"step {step}, in {traces}")
