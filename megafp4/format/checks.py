"""Argument checks that the public functions share. Each takes the argument's `name`, for its error message."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
#: The types whose memory a kernel can read. Of other subclasses, ask `has_own_dispatch`.
PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)


def check_type(name: str, value: object, expected: type) -> None:
    """Raise a TypeError unless `value` is an instance of `expected`."""
    if not isinstance(value, expected):
        raise TypeError(f"{name} must be a {expected.__name__}, got {type(value).__name__}")


def as_integer(name: str, value: Any, minimum: int | None = None, maximum: int | None = None) -> int:
    """Return `value` as an int, if it is a whole number from `minimum` to `maximum`."""
    try:
        number = operator.index(value)
    except (TypeError, RuntimeError):
        raise TypeError(f"{name} must be an integer, got {type(value).__name__}") from None
    if minimum is not None and number < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {number}")
    if maximum is not None and number > maximum:
        raise ValueError(f"{name} must be at most {maximum}, got {number}")
    return number


def as_flag(name: str, value: object) -> bool:
    """Return `value` as a bool, if it is True, False, 1 or 0."""
    if not isinstance(value, int) or value not in (False, True):
        raise TypeError(f"{name} must be True or False, got {type(value).__name__}")
    return bool(value)


def as_device(device: torch.device | str | int) -> torch.device:
    """Return `device` as a `torch.device`, or raise a ValueError."""
    try:
        return torch.device(device)
    except RuntimeError:
        raise ValueError(f"device must be one that PyTorch knows, such as 'cpu' or 'cuda:0', got {device!r}") from None


def check_float_dtype(name: str, dtype: object) -> None:
    """Raise a TypeError unless `dtype` is one that the kernels take."""
    if not isinstance(dtype, torch.dtype) or dtype not in FLOAT_DTYPES:
        raise TypeError(f"{name} must be float32, bfloat16 or float16, got {dtype}")


def check_factory(device: Any = None, dtype: object = None) -> None:
    """Check a layer's `device` and `dtype` arguments, either of which may be None."""
    if device is not None:
        as_device(device)
    if dtype is not None:
        check_float_dtype("dtype", dtype)


def check_float_tensor(name: str, x: torch.Tensor) -> None:
    """Raise unless `x` is a floating-point tensor with at least one dimension, whose memory a kernel can read."""
    if not is_dynamo_compiling() and _is_whole_in_memory(x) and x.dim():
        return
    if not isinstance(x, torch.Tensor) or x.dtype not in FLOAT_DTYPES:
        check_type(name, x, torch.Tensor)
        check_float_dtype(name, x.dtype)
    check_memory(name, x)
    if x.dim() == 0:
        raise ValueError(f"{name} must have at least one dimension")


def has_own_dispatch(tensor: torch.Tensor) -> bool:
    """Return whether `tensor` is of a subclass that decides for itself what ops see, and so may have no memory."""
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def _is_whole_in_memory(tensor: torch.Tensor) -> bool:
    """Return True for the usual tensor, at a third of the cost of finding out what is wrong with any other."""
    if type(tensor) not in PLAIN_TENSORS or tensor.dtype not in FLOAT_DTYPES or tensor.is_nested:
        return False
    try:
        address, size = tensor.data_ptr(), tensor.untyped_storage().nbytes()
    except RuntimeError:  # it has no storage
        return False
    return address > 0 == address % 4 == tensor.storage_offset() and tensor.nbytes == size and tensor.is_contiguous()


def check_memory(name: str, tensor: torch.Tensor) -> None:
    """Raise unless `tensor` is an ordinary one whose memory is there, since kernels get a bare address."""
    if not is_dynamo_compiling() and _is_whole_in_memory(tensor):
        return
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        raise TypeError(f"{name} must be a dense tensor, got a sparse, nested or quantized one")
    if is_dynamo_compiling():
        return
    if type(tensor) not in PLAIN_TENSORS and has_own_dispatch(tensor):
        if hasattr(tensor, "to_local"):
            raise TypeError(f"{name} must be a local tensor, got a DTensor: pass its to_local() or its full_tensor()")
        return
    size, last = tensor.itemsize, tensor.numel() - 1
    if last < 0 or tensor.is_meta or torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        return
    if not tensor.is_contiguous():
        last = sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True))
    address = torch._C._data_address(tensor)  # type: ignore[attr-defined]
    if (tensor.storage_offset() + last + 1) * size > tensor.untyped_storage().nbytes() or not address:
        raise ValueError(f"{name} must have memory for all its elements, but its storage has been freed or shrunk")
    if address % size:
        raise ValueError(f"{name} must start at an address that is a multiple of {size}: pass a clone of it")


def check_same_device(**tensors: Any) -> None:
    """Raise a ValueError unless the tensors, given by their names, are all on one device."""
    if len({tensor.device for tensor in tensors.values()}) > 1:
        found = ", ".join(f"{name} on {tensor.device}" for name, tensor in tensors.items())
        raise ValueError(f"the tensors must be on one device, got {found}")
