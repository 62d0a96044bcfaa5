"""How fast a run goes, how long it has left, and how much memory it takes."""

import resource
import time

import torch
import torch.distributed as dist

from megafp4.train.config.schema import Config
from megafp4.train.plan.sizes import flops_per_token
from megafp4.train.runtime.chores import largest_on_any_rank

# NVIDIA's figures for bfloat16 without sparsity, in TFLOP/s. The first entry that is a part of a GPU's name counts.
_PEAK_TFLOPS = {
    "A100": 312,
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "L40S": 362,
    "GB200": 2500,
    "B200": 2250,
}


def peak_tflops(gpu_name: str) -> int | None:
    """Return the bfloat16 peak of the GPU that CUDA calls `gpu_name`, or None if it is unknown or only a slice."""
    is_slice = "MIG" in gpu_name
    return next((peak for name, peak in _PEAK_TFLOPS.items() if name in gpu_name and not is_slice), None)


class Speedometer:
    """Turns the time of each step of the run of `config` into its row's figures. `device` is this rank's."""

    def __init__(self, config: Config, device: torch.device) -> None:
        self._steps = config.train.steps
        self._tokens = config.train.global_batch_size * config.data.sequence_length
        self._flops = self._tokens * flops_per_token(config.model, config.data.sequence_length)
        self._device = device
        self._peak = peak_tflops(torch.cuda.get_device_name(device)) if device.type == "cuda" else None
        self._first: tuple[int, float] | None = None  # the job's first step, and when it ended

    def figures(self, step: int, seconds: float) -> dict[str, float]:
        """Return the figures of `step`, which has just ended and took `seconds`. Every rank must call it."""
        # The first step also compiles and connects. Later ones are counted with their validations and saves.
        first_step, since = self._first = self._first or (step, time.perf_counter())
        pace = (time.perf_counter() - since) / (step - first_step) if step > first_step else seconds
        tflops = self._flops / seconds / dist.get_world_size() / 1e12
        return {
            "tokens_per_second": self._tokens / seconds,
            "step_seconds": seconds,
            "seconds_left": pace * max(0, self._steps - step),
            "tflops_per_rank": tflops,
            **({"mfu": tflops / self._peak} if self._peak else {}),
            "peak_memory_gib": largest_on_any_rank(self._peak_bytes()) / 2**30,
        }

    def _peak_bytes(self) -> int:
        if self._device.type == "cuda":
            return torch.cuda.max_memory_allocated(self._device)
        return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
