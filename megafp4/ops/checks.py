"""Argument checks that the public functions share."""

import operator
from typing import Any

import torch

from megafp4.format import FLOAT_DTYPES
from megafp4.format.tensor import as_device, check_memory


def check_type(name: str, value: object, expected: type) -> None:
    if not isinstance(value, expected):
        raise TypeError(f"{name} must be a {expected.__name__}, got {type(value).__name__}")


def check_float_dtype(name: str, dtype: object) -> None:
    if not isinstance(dtype, torch.dtype) or dtype not in FLOAT_DTYPES:
        raise TypeError(f"{name} must be float32, bfloat16 or float16, got {dtype}")


def check_float_tensor(name: str, x: torch.Tensor) -> None:
    check_type(name, x, torch.Tensor)
    check_float_dtype(name, x.dtype)
    check_memory(name, x)
    if x.dim() == 0:
        raise ValueError(f"{name} must have at least one dimension")


def check_factory(device: Any = None, dtype: object = None) -> None:
    """A layer's `device` and `dtype` arguments."""
    if device is not None:
        as_device(device)
    if dtype is not None:
        check_float_dtype("dtype", dtype)


def check_same_device(**tensors: torch.Tensor) -> None:
    if len({tensor.device for tensor in tensors.values()}) > 1:
        found = ", ".join(f"{name} on {tensor.device}" for name, tensor in tensors.items())
        raise ValueError(f"the tensors must be on one device, got {found}")


def as_integer(name: str, value: Any, minimum: int | None = None, maximum: int | None = None) -> int:
    try:
        number = operator.index(value)
    except (TypeError, RuntimeError):
        raise TypeError(f"{name} must be an integer, got {type(value).__name__}") from None
    if minimum is not None and number < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {number}")
    if maximum is not None and number > maximum:
        raise ValueError(f"{name} must be at most {maximum}, got {number}")
    return number


def as_matrix(x: torch.Tensor) -> torch.Tensor:
    """With the leading dimensions flattened into rows."""
    return x if x.dim() == 2 else x.reshape(x.shape[:-1].numel(), x.shape[-1])
