"""The device, and tensors on it that share their memory with host tensors. Importing this registers the device."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend(rename="simulated")

DEVICE, HOST = torch.device("simulated", 0), torch.device("cpu")
#: The CPU's kernels for views touch no values, so they serve any device.
CPU_KERNELS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)

#: `Tensor.device` as it is without the disguise.
true_device = torch._C.TensorBase.device.__get__


#: The `EmulatedGraph` that is being captured, if there is one.
captures: list[Any] = []


def as_device_work(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return captures[-1].record(function, *args, **kwargs) if captures else function(*args, **kwargs)


def on_device(value: object) -> bool:
    return isinstance(value, torch.Tensor) and true_device(value).type == DEVICE.type


def host_tensors_in(values: object) -> list[torch.Tensor]:
    return [value for value in tree_leaves(values) if isinstance(value, torch.Tensor) and not on_device(value)]


def _storage_on(device: torch.device, storage: torch.UntypedStorage) -> torch.UntypedStorage:
    alias = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), device, storage.nbytes())
    alias.owner = storage  # the alias frees nothing, and must keep the memory alive
    return alias


def _point(tensor: torch.Tensor, device: torch.device, source: torch.Tensor) -> torch.Tensor:
    layout = source.storage_offset(), source.shape, source.stride()
    storage = _storage_on(device, source.untyped_storage())
    return torch.ops.aten.set_.source_Storage_storage_offset.redispatch(CPU_KERNELS, tensor, storage, *layout)


def host_alias(tensor: torch.Tensor) -> torch.Tensor:
    """A host tensor over a device tensor's memory. An empty one gets its own, since operators may resize it."""
    if tensor.numel() == 0:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=HOST)
    return _point(torch.empty(0, dtype=tensor.dtype, device=HOST), HOST, tensor)


def device_alias(tensor: torch.Tensor) -> torch.Tensor:
    return take_memory(torch._C._acc.create_empty_tensor((0,), tensor.dtype), tensor)


def take_memory(tensor: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    """Give a device tensor the memory and the shape of a host tensor."""
    return _point(tensor, DEVICE, source)


def run_on_host(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call `function` on host aliases of its arguments, and put its results on the device. It notes no wait."""
    originals: dict[int, torch.Tensor] = {}

    def to_host(value: Any) -> Any:
        if not on_device(value):
            return HOST if isinstance(value, torch.device) else value
        alias = host_alias(value)
        originals[id(alias)] = value
        return alias

    def to_device(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        if (original := originals.get(id(value))) is None:
            return device_alias(value)
        return original if original.shape == value.shape else take_memory(original, value)

    args, kwargs = tree_map(to_host, (args, kwargs))
    return tree_map(to_device, as_device_work(function, *args, **kwargs))


def pin(tensor: torch.Tensor) -> torch.Tensor:
    """`Tensor.pin_memory`."""
    pinned = tensor.clone()
    pinned.untyped_storage().page_locked = True
    return pinned


def is_pinned(tensor: torch.Tensor) -> bool:
    return getattr(tensor.untyped_storage(), "page_locked", False)
