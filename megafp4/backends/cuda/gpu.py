"""The CUDA backend on a real GPU."""

from __future__ import annotations

import copy
import threading
import warnings
from types import ModuleType
from typing import Any

import torch

from megafp4.backends.cuda.backend import CudaBackend
from megafp4.backends.cuda.library import has_cudnn_gemms
from megafp4.backends.cuda.paths import Gemm, Paths, choose_paths
from megafp4.backends.cuda.self_check import Findings, check_paths
from megafp4.backends.cuda.tallies import Tallies


class GpuBackend(CudaBackend):
    """The CUDA backend on real GPUs.

    At its first use of each GPU, it checks every path against the reference backend. It warns of one that fails, and
    takes that path's fallback.

    Args:
        extension: The compiled module that launches the kernels.
        options: Empty, or ["safe"] to keep to the general quantizer and our own bfloat16 kernels.
    """

    device_type = "cuda"

    def __init__(self, extension: ModuleType, options: list[str]) -> None:
        if options not in ([], ["safe"]):
            raise ValueError(f"the 'cuda' backend's one option is 'cuda:safe', got {','.join(options)!r}")
        super().__init__(extension)
        self._safe = bool(options)
        self._built = [int(sm) for sm in extension.architectures.split(",")]
        self._findings: dict[int, Findings] = {}
        self._tallies: dict[int, Tallies] = {}
        self._checking = threading.Lock()
        self._fusing_device: int | None = None
        self._adopted: torch.cuda.Stream | None = None

    @staticmethod
    def _index(device: torch.device) -> int:
        return torch.cuda.current_device() if device.index is None else device.index

    def findings(self, device: torch.device) -> Findings:
        """Return what the self-checks found on `device`. The first call for a device runs them."""
        index = self._index(device)
        if index not in self._findings:
            self._check_first_use(index)
        return self._findings[index]

    def paths(self, device: torch.device) -> Paths:
        """Return the paths that `device` takes, with a fallback in place of each that failed its self-check."""
        return self.findings(device).paths

    def on_paths(self, device: torch.device, paths: Paths) -> CudaBackend:
        """Return a copy of the backend in which `paths` count as already checked on `device`."""
        other = copy.copy(self)
        other._findings = {self._index(device): Findings(paths, outcomes=[], unusable={})}
        return other

    def describe(self, device: torch.device) -> str:
        """Return the name and architecture of `device`, its path for large products, and any checks that failed."""
        major, minor = torch.cuda.get_device_capability(device)
        name = torch.cuda.get_device_name(device)
        findings = self.findings(device)
        failed = "".join(f"; {outcome.name} FAILED" for outcome in findings.outcomes if outcome.problem)
        if findings.paths.grouped is Gemm.SCALED_GROUPED_MM and not has_cudnn_gemms():
            failed += "; weight gradients take a second pass without megafp4[sm100]"
        return f"cuda ({name}, sm_{major}{minor}; {findings.paths.large_dense.value}{failed})"

    def fuses_tensor_scales(self, device: torch.device) -> bool:
        """Return True only on one stream of the first `device` that asked: the default one, or an adopted one."""
        # PyTorch copies their product to one buffer for the whole process, on the first device that asks. A second
        # stream would overwrite it under a running GEMM, and a second device could not reach it.
        index = self._index(device)
        if self._fusing_device is None:
            self._fusing_device = index
        return index == self._fusing_device and torch.cuda.current_stream(index) == (
            self._adopted or torch.cuda.default_stream(index)
        )

    def adopt_stream(self, device: torch.device) -> None:
        """Take the current stream for the one on which all products run, captured or replayed, from now on."""
        self.findings(device)  # the self-checks need the default stream
        torch.cuda.synchronize(device)
        self._adopted = torch.cuda.current_stream(device)

    def _check_first_use(self, index: int) -> None:
        with self._checking:
            if index in self._findings:
                return
            if torch.cuda.is_current_stream_capturing():
                raise RuntimeError("megafp4 checks a GPU at first use: run one warm-up call before capturing a graph")
            major, minor = torch.cuda.get_device_capability(index)
            paths = choose_paths(10 * major + minor, self._built, self._safe, has_cudnn_gemms())
            device = torch.device("cuda", index)
            # The checks read their results back, which a caller's hunt for host syncs would report as their failure.
            sync_mode = torch.cuda.get_sync_debug_mode()
            if sync_mode:
                torch.cuda.set_sync_debug_mode(0)
            try:
                # Only there can every path be taken; see `fuses_tensor_scales`.
                with torch.cuda.stream(torch.cuda.default_stream(index)):
                    self.fuses_tensor_scales(device)
                    self._tallies[index] = Tallies(device)
                    self._findings[index] = check_paths(self.on_paths, device, paths)
            finally:
                if sync_mode:
                    torch.cuda.set_sync_debug_mode(sync_mode)
        for outcome in self._findings[index].outcomes:
            if outcome.problem:
                warnings.warn(f"megafp4 on {device}: {outcome}", RuntimeWarning, stacklevel=2)

    def _launch(self, kernel: str, args: Any, device: torch.device) -> None:
        index, findings = self._index(device), self.findings(device)
        if kernel in findings.unusable:
            raise RuntimeError(f"megafp4 on {device}: {findings.unusable[kernel]}")
        if index != torch.cuda.current_device():
            with torch.cuda.device(index):
                return self._launch(kernel, args, device)
        paths, stream = findings.paths, torch.cuda.current_stream(index).cuda_stream
        tally = self._tallies[index].address(kernel, args, stream, torch.cuda.is_current_stream_capturing())
        getattr(self._extension, kernel)(args, (index, stream, paths.specialised, paths.general, tally))
