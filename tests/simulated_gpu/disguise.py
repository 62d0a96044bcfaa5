"""Makes the device answer to the name "cuda", for all code but PyTorch's own, which would go looking for a driver."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, Self

import torch
from torch._subclasses import FakeTensor

from simulated_gpu import memory, syncs
from simulated_gpu.memory import on_device

_FACTORIES = ("tensor", "as_tensor", "arange", "empty_strided", "eye", "randint", "randperm")
_FILLED = ("empty", "zeros", "ones", "full")


def caller_is_pytorch() -> bool:
    """Of the function that calls this."""
    return sys._getframe(2).f_globals.get("__name__", "").partition(".")[0] == "torch"


class _Stream:
    """Every stream and event. Work is done when its call returns, so only the host's waits are worth noting."""

    cuda_stream = 0

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Stream)

    def wait_stream(self, other: Self) -> None:
        pass

    def record_event(self) -> Self:
        return self

    def synchronize(self) -> None:
        syncs.note("synchronize")


class _Cuda(ModuleType):
    """`torch.cuda` on a node of eight GPUs. A process may use only the one that it chose with `set_device`."""

    Stream = Event = current_stream = default_stream = _Stream
    stream = contextlib.nullcontext

    def __init__(self, sm: int) -> None:
        super().__init__("torch.cuda")
        self._sm, self._current = sm, 0
        self.made_graphs: list[Any] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(sys.modules["torch.cuda"], name)

    def is_available(self) -> bool:
        return not caller_is_pytorch()

    def device_count(self) -> int:
        return 0 if caller_is_pytorch() else 8

    def set_device(self, device: torch.device) -> None:
        self._current = device.index

    def current_device(self) -> int:
        return self._current

    def get_device_capability(self, device: object = None) -> tuple[int, int]:
        return divmod(self._sm, 10)

    def get_device_name(self, device: object = None) -> str:
        return "simulated GPU"

    def max_memory_allocated(self, device: object = None) -> int:
        return 0

    def mem_get_info(self, device: object = None) -> tuple[int, int]:
        return 80 * 10**9, 80 * 10**9

    def get_arch_list(self) -> list[str]:
        return [f"sm_{self._sm}"]

    def synchronize(self, device: object = None) -> None:
        syncs.note("synchronize")

    def set_stream(self, stream: _Stream) -> None:
        pass

    def is_current_stream_capturing(self) -> bool:
        return bool(memory.captures)

    def CUDAGraph(self) -> Any:
        from megafp4.backends.cuda.emulated_graph import EmulatedGraph

        self.made_graphs.append(graph := EmulatedGraph())
        return graph

    @contextlib.contextmanager
    def graph(self, graph: Any, **_: Any) -> Iterator[None]:
        with graph.capture(operators=False):
            memory.captures.append(graph)
            try:
                yield
            finally:
                memory.captures.remove(graph)

    def get_sync_debug_mode(self) -> int:
        return 0

    # The device draws from the host's generator.
    def manual_seed(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)

    def get_rng_state(self, device: object = None) -> torch.Tensor:
        return torch.get_rng_state()


def _undisguised(value: Any) -> Any:
    """The true device for a name of the GPU. Anything else stays."""
    if not isinstance(value, str | torch.device) or not str(value).startswith("cuda"):
        return value
    if torch.device(value).index not in (None, torch.cuda.current_device()):
        raise RuntimeError(f"this process is on cuda:{torch.cuda.current_device()}, and used {value}")
    return memory.DEVICE


def _taking_cuda(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if (device := kwargs.get("device")) is not None:
            kwargs["device"] = _undisguised(f"cuda:{device}" if isinstance(device, int) else device)
        pinned = kwargs.pop("pin_memory", False)
        result = function(*map(_undisguised, args), **kwargs)
        return memory.pin(result) if pinned else result

    return call


def _device(tensor: torch.Tensor) -> torch.device:
    if on_device(tensor) and not caller_is_pytorch():
        return torch.device("cuda", torch.cuda.current_device())
    return memory.true_device(tensor)


def _type(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """Megatron's optimizers tell precisions apart by names such as "torch.cuda.FloatTensor"."""
    result = torch._C.TensorBase.type(tensor, *args, **kwargs)
    return result.replace(memory.DEVICE.type, "cuda") if isinstance(result, str) else result


def _disguise_tensors() -> None:
    for name in (*_FACTORIES, *(name + suffix for name in (*_FILLED, "rand", "randn") for suffix in ("", "_like"))):
        setattr(torch, name, _taking_cuda(getattr(torch, name)))
    for name in ("to", "new_tensor", *(f"new_{name}" for name in _FILLED)):
        setattr(torch.Tensor, name, _taking_cuda(getattr(torch.Tensor, name)))
    torch._C._nn._parse_to = _taking_cuda(torch._C._nn._parse_to)  # for `Module.to`
    torch.Tensor.device = property(_device)
    torch.Tensor.is_cuda = property(on_device)
    torch.Tensor.type = _type
    torch.Tensor.cuda = lambda tensor, device=None, **options: tensor.to(device=device or "cuda", **options)
    torch.Tensor.pin_memory = memory.pin
    torch.Tensor.record_stream = lambda tensor, stream: None


def _disguise_for_the_compiler() -> None:
    """Traced code sees "cuda" too. Inductor has no kernels for the device, so graphs run operator by operator."""
    from torch._dynamo.variables import ConstantVariable, TensorVariable

    def device(tensor: Any, _: Any) -> Any:
        is_simulated = tensor.device.type == memory.DEVICE.type
        return ConstantVariable.create(torch.device("cuda", torch.cuda._current) if is_simulated else tensor.device)

    def fake_device(tensor: FakeTensor) -> torch.device:
        found = true_fake_device(tensor)
        is_disguised = found.type == memory.DEVICE.type and not caller_is_pytorch()
        return torch.device("cuda", torch.cuda.current_device()) if is_disguised else found

    true_fake_device, FakeTensor.device = FakeTensor.device.fget, property(fake_device)
    TensorVariable.method_attr_device = device
    TensorVariable.method_attr_is_cuda = lambda tensor, _: ConstantVariable.create(tensor.device.type != "cpu")
    torch.compile = functools.partial(torch.compile, backend="aot_eager")


def share_generator_with_megatron() -> None:
    """Megatron reaches past `torch.cuda`'s functions, to generators that only a CUDA build of PyTorch has."""
    from megatron.core.tensor_parallel import random

    random._get_cuda_rng_state = lambda *args, **kwargs: torch.get_rng_state()
    random._set_cuda_rng_state = lambda state, *args, **kwargs: torch.set_rng_state(state)


def install(sm: int) -> None:
    _disguise_tensors()
    torch.cuda, torch.version.cuda = _Cuda(sm), "13.0"
    _disguise_for_the_compiler()
    # PyTorch's checkpoint writer asks the device's own module for a stream.
    own_module = getattr(torch, memory.DEVICE.type)
    own_module.current_stream, own_module.stream = _Stream, contextlib.nullcontext
