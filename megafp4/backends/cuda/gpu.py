"""The CUDA backend on a real GPU."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch

from megafp4.backends.cuda.backend import CudaBackend
from megafp4.backends.cuda.paths import Paths, choose_paths
from megafp4.backends.cuda.self_check import require_self_checks


class GpuBackend(CudaBackend):
    device_type = "cuda"

    def __init__(self, extension: ModuleType, options: list[str]) -> None:
        if options not in ([], ["safe"]):
            raise ValueError(f"the 'cuda' backend's one option is 'cuda:safe', got {','.join(options)!r}")
        super().__init__(extension)
        self._safe = bool(options)
        self._built = [int(sm) for sm in extension.architectures.split(",")]
        self._paths: dict[int, Paths] = {}
        self._trusted: set[int] = set()
        self._checking = threading.RLock()
        self._in_check = False
        self._fusing_device: int | None = None

    @staticmethod
    def _index(device: torch.device) -> int:
        return torch.cuda.current_device() if device.index is None else device.index

    def paths(self, device: torch.device) -> Paths:
        index = self._index(device)
        if index not in self._paths:
            major, minor = torch.cuda.get_device_capability(index)
            self._paths[index] = choose_paths(10 * major + minor, self._built, self._safe)
        return self._paths[index]

    def describe(self, device: torch.device) -> str:
        major, minor = torch.cuda.get_device_capability(device)
        name = torch.cuda.get_device_name(device)
        return f"cuda ({name}, sm_{major}{minor}; {self.paths(device).large_dense.value})"

    def fuses_tensor_scales(self, device: torch.device) -> bool:
        # PyTorch copies their product to one buffer for the whole process, on the first device that asks. A second
        # stream would overwrite it under a running GEMM, and a second device could not reach it.
        index = self._index(device)
        if self._fusing_device is None:
            self._fusing_device = index
        return index == self._fusing_device and torch.cuda.current_stream(index) == torch.cuda.default_stream(index)

    @contextlib.contextmanager
    def unchecked(self) -> Iterator[None]:
        with self._checking:
            outer, self._in_check = self._in_check, True
            try:
                yield
            finally:
                self._in_check = outer

    def _check_first_use(self, index: int) -> None:
        with self._checking:
            if self._in_check or index in self._trusted:
                return
            if torch.cuda.is_current_stream_capturing():
                raise RuntimeError("megafp4 checks a GPU at first use: run one warm-up call before capturing a graph")
            # The checks read their results back, which a caller's hunt for host syncs would report as their failure.
            sync_mode = torch.cuda.get_sync_debug_mode()
            if sync_mode:
                torch.cuda.set_sync_debug_mode(0)
            try:
                # Only there can every path be taken; see `fuses_tensor_scales`.
                with torch.cuda.stream(torch.cuda.default_stream(index)):
                    require_self_checks(self, torch.device("cuda", index))
            finally:
                if sync_mode:
                    torch.cuda.set_sync_debug_mode(sync_mode)
            self._trusted.add(index)

    def _launch(self, kernel: str, args: Any, device: torch.device) -> None:
        index = self._index(device)
        if index not in self._trusted:
            self._check_first_use(index)
        target = (index, torch.cuda.current_stream(index).cuda_stream)
        if index == torch.cuda.current_device():
            getattr(self._extension, kernel)(args, target)
            return
        with torch.cuda.device(index):
            getattr(self._extension, kernel)(args, target)
