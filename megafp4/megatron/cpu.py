"""Runs Megatron-Core, which assumes CUDA, on the CPU with gloo.

Megatron's modules are handed a view of `torch` in which CUDA means the CPU. All other code keeps the real one.
"""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.tensor_parallel import random as megatron_random
from megatron.core.transformer.moe import token_dispatcher

from megafp4.megatron import compat

_CPU = torch.device("cpu")
_FACTORIES = ("tensor", "zeros", "ones", "empty", "full", "arange", "rand", "randn", "randint")


class _ModuleView(ModuleType):
    """A module with some of its attributes replaced."""

    def __init__(self, original: ModuleType, **replacements: Any) -> None:
        super().__init__(original.__name__)
        self.__dict__.update(replacements, _original=original)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)


class _ImmediateStream:
    """A stand-in for a CUDA stream and its events. CPU work is done when its call returns, so nothing has to wait."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def wait_stream(self, other: "_ImmediateStream") -> None:
        pass

    def synchronize(self) -> None:
        pass

    def record_event(self) -> "_ImmediateStream":
        return self


class _DeviceType(type):
    """Makes a stand-in for `torch.device` that turns CUDA into the CPU, and that real devices are instances of."""

    def __call__(cls, *args: Any, **kwargs: Any) -> torch.device:
        return _CPU if args and str(args[0]).startswith("cuda") else torch.device(*args, **kwargs)

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, torch.device)


def _on_cpu(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def create(*args: Any, **kwargs: Any) -> torch.Tensor:
        if kwargs.get("device") == "cuda":
            kwargs["device"] = _CPU
        kwargs.pop("pin_memory", None)
        return factory(*args, **kwargs)

    return create


def _all_gather_uneven(outputs: list[torch.Tensor], tensor: torch.Tensor, group: Any = None) -> None:
    """Do an `all_gather` of tensors that differ in their number of rows, which gloo refuses."""
    rows = [len(output) for output in outputs]
    padded = tensor.new_zeros(max(rows), *tensor.shape[1:])
    padded[: len(tensor)] = tensor
    gathered = [torch.empty_like(padded) for _ in outputs]
    dist.all_gather(gathered, padded, group=group)
    for output, received in zip(outputs, gathered, strict=True):
        output.copy_(received[: len(output)])


def _all_gather(outputs: list[torch.Tensor], tensor: torch.Tensor, group: Any = None, async_op: bool = False) -> Any:
    if async_op or all(output.shape == tensor.shape for output in outputs):
        return dist.all_gather(outputs, tensor, group=group, async_op=async_op)
    return _all_gather_uneven(outputs, tensor, group)


def _splits_to_host(tensor: Any, as_numpy: bool = False, record_stream: bool = False) -> Any:
    # Megatron's version converts CUDA tensors only, and the collectives do not take tensors as split sizes.
    return tensor.numpy() if as_numpy and torch.is_tensor(tensor) else tensor


def _replace_for_megatron(method_name: str, replacement: Callable[..., Any]) -> None:
    """Replace a tensor method for calls made from Megatron's code: a module view cannot reach methods."""
    original = getattr(torch.Tensor, method_name)

    def method(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if sys._getframe(1).f_globals.get("__name__", "").startswith("megatron."):
            return replacement(original, tensor, *args, **kwargs)
        return original(tensor, *args, **kwargs)

    setattr(torch.Tensor, method_name, method)


def _cuda_type_name(original: Callable[..., Any], tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    # The optimizers tell precisions apart by comparing `tensor.type()` with names like "torch.cuda.FloatTensor".
    result = original(tensor, *args, **kwargs)
    return result.replace("torch.", "torch.cuda.") if isinstance(result, str) else result


def _remove_compilation(owner: Any) -> None:
    """Put back the plain form of each compiled function of a module or class. On a CPU, compiling takes minutes."""
    for name, value in list(vars(owner).items()):
        if isinstance(value, FunctionType) and hasattr(value, "get_compiler_config"):
            setattr(owner, name, vars(value)["_torchdynamo_orig_callable"])
        elif isinstance(owner, ModuleType) and inspect.isclass(value) and value.__module__ == owner.__name__:
            _remove_compilation(value)


@functools.cache
def _install() -> ModuleType:
    """Make the one-time replacements, and return the view of `torch` for Megatron's modules."""
    _replace_for_megatron("type", _cuda_type_name)
    _replace_for_megatron("cuda", lambda original, tensor, *args, **kwargs: tensor)
    megatron_random._get_cuda_rng_state = lambda *args, **kwargs: torch.get_rng_state()
    megatron_random._set_cuda_rng_state = lambda state, *args, **kwargs: torch.set_rng_state(state)
    token_dispatcher.maybe_move_tensor_to_cpu = _splits_to_host
    cuda = _ModuleView(
        torch.cuda,
        current_device=lambda: _CPU,
        synchronize=lambda *args, **kwargs: None,
        Stream=_ImmediateStream,
        current_stream=_ImmediateStream,
        default_stream=_ImmediateStream,
        stream=contextlib.nullcontext,
        manual_seed=torch.default_generator.manual_seed,
        get_rng_state=torch.get_rng_state,
        set_rng_state=torch.set_rng_state,
        is_current_stream_capturing=lambda: False,
    )
    factories = {name: _on_cpu(getattr(torch, name)) for name in _FACTORIES}
    distributed = _ModuleView(dist, all_gather=_all_gather)
    return _ModuleView(torch, cuda=cuda, distributed=distributed, device=_DeviceType("device", (), {}), **factories)


@functools.cache
def _training_loop_view() -> ModuleType:
    """Return the view for Megatron-LM's training loop, which refuses to start unless it finds a GPU."""
    torch_view = _install()
    cuda = _ModuleView(
        torch_view.cuda,
        is_available=lambda: True,
        device_count=lambda: 1,
        set_device=lambda device: None,
        get_device_properties=lambda device: SimpleNamespace(major=0),
    )
    random = _ModuleView(torch.random, fork_rng=lambda **_: torch.random.fork_rng(devices=[]))
    accelerator = _ModuleView(torch.accelerator, memory=SimpleNamespace(empty_host_cache=lambda: None))
    return _ModuleView(torch_view, cuda=cuda, random=random, accelerator=accelerator)


def run_megatron_on_cpu() -> None:
    """Make the Megatron-Core modules imported so far use the CPU in place of CUDA, for the rest of the process.

    Call it after your imports and before `initialize_model_parallel`, and use the gloo backend of `torch.distributed`.
    A second call covers the modules that were imported since the first.
    """
    compat.import_deferred_modules()
    compat.patch_without_transformer_engine()
    torch_view = _install()
    for name, module in list(sys.modules.items()):
        if not name.startswith("megatron."):
            continue
        _remove_compilation(module)
        if vars(module).get("torch") is torch:
            vars(module)["torch"] = _training_loop_view() if name.startswith("megatron.training") else torch_view
