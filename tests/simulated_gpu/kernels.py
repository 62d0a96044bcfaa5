"""Gives `GpuBackend` the emulator's kernels as its extension, and the emulator's stand-ins for PyTorch's products."""

import importlib
import sys
from collections import Counter
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from simulated_gpu import memory

#: How often each kernel and each stand-in has run.
launches: Counter[str] = Counter()


class _Extension(ModuleType):
    """`megafp4.backends._cuda`, as built for one architecture."""

    def __init__(self, emulator: ModuleType, sm: int) -> None:
        super().__init__("megafp4.backends._cuda")
        self.architectures = str(sm)
        self._emulator, self._sm = emulator, sm

    def __getattr__(self, name: str) -> Any:
        kernel = getattr(self._emulator, name)
        if not callable(kernel):
            return kernel

        def run(*arguments: Any) -> None:
            kernel(*arguments)

        def launch(args: Any, target: tuple[int, int, bool, bool, int]) -> None:
            if target[0] != torch.cuda.current_device():
                raise RuntimeError(f"this process is on cuda:{torch.cuda.current_device()}, and used cuda:{target[0]}")
            launches[name] += 1
            self._emulator.configure(self._sm, False)
            memory.as_device_work(run, args, (0, *target[1:]))  # the emulator has one device

        return launch


def _on_device(name: str, stand_in: Callable[..., Any]) -> Callable[..., Any]:
    """It runs on the host, so what it reads counts as no wait: the product that it stands for makes none."""

    def product(backend: object, *args: Any, **kwargs: Any) -> Any:
        if memory.host_tensors_in((args, kwargs)):
            raise RuntimeError(f"Expected all tensors to be on the same device, but {name} got one on the host")
        launches[name] += 1
        return memory.run_on_host(stand_in, *args, **kwargs)

    return product


def _only_on_device(address_of: Callable[[torch.Tensor], int]) -> Callable[[torch.Tensor], int]:
    """The emulator could read a host address, where a GPU would fault. The bindings ask from within `run`."""

    def checked(tensor: torch.Tensor) -> int:
        caller = sys._getframe(1).f_globals.get("__name__", "")
        if caller.startswith(("megafp4.backends.", __name__)) and not memory.on_device(tensor):
            raise RuntimeError(f"{caller} gave a kernel the address of a host tensor")
        return address_of(tensor)

    return checked


def install(sm: int) -> None:
    # Imported late, since megafp4 keeps references to the collectives that it finds at import.
    from megafp4.backends.cuda.emulated import EmulatedBackend
    from megafp4.backends.cuda.gpu import GpuBackend
    from megafp4.backends.cuda.paths import binary_for

    emulator = importlib.import_module("megafp4.backends._cuda_emulated")
    sys.modules["megafp4.backends._cuda"] = _Extension(emulator, binary_for(sm))
    emulated = EmulatedBackend(emulator, [])  # its stand-ins are the same for every architecture
    # PyTorch's GPU-only products are the methods that have "mm" as a word of their names.
    for name in vars(EmulatedBackend):
        if "mm" in name.split("_"):
            setattr(GpuBackend, name, _on_device(name, getattr(emulated, name)))
    sys.modules[GpuBackend.__module__].has_cudnn_gemms = lambda: True
    torch.Tensor.data_ptr = _only_on_device(torch._C.TensorBase.data_ptr)
    torch._C._data_address = _only_on_device(torch._C._data_address)
