"""PyTorch's operators for the device: the CPU's kernels, under CUDA's rules on what may be mixed and what waits."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._ops import OpOverload

from simulated_gpu import kernels, memory, syncs
from simulated_gpu.memory import on_device

# On CUDA, these read a value or their result's size from the device.
_READS = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount"}
_READS |= {"_unique2", "unique_dim", "unique_consecutive"}
_INDEXING = {"index", "_index_put_impl_"}

_library = torch.library.Library("aten", "IMPL")


def _copy(target: torch.Tensor, source: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
    if source.numel() and on_device(target) != on_device(source):
        host, reason = (source, "copy to the device") if on_device(target) else (target, "read")
        if not (non_blocking and memory.is_pinned(host)):
            syncs.note(reason)
    memory.run_on_host(torch.Tensor.copy_, target, source)
    return target


def _to_copy(source: torch.Tensor, *, non_blocking: bool = False, **options: Any) -> torch.Tensor:
    target = torch.ops.aten.empty_like(source, **options)
    if non_blocking and not on_device(target):
        target = memory.pin(target)  # as PyTorch does for CUDA
    return _copy(target, source, non_blocking)


def _resize(tensor: torch.Tensor, size: list[int], memory_format: Any = None) -> torch.Tensor:
    if list(tensor.shape) == list(size):
        return tensor
    return memory.take_memory(tensor, memory.host_alias(tensor).clone().resize_(size))


def _apply_cuda_rules(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if name in _READS or (name == "repeat_interleave" and kwargs.get("output_size") is None):
        syncs.note("read")
    if name in _INDEXING:
        indices = [index for index in args[1] if index is not None]
        # Setting what one mask selects to a number is a `masked_fill`, which does not count the mask.
        fills = name != "index" and len(indices) == 1 and args[2].dim() == 0
        for index in indices:
            if not on_device(index):
                syncs.note("copy to the device")
            elif index.dtype == torch.bool and not fills:
                syncs.note("read")
        args = (args[0], *args[2:])
    if any(tensor.dim() for tensor in memory.host_tensors_in((args, kwargs))):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {name} got one on the host")


def _compute(operator: OpOverload, name: str, /, *args: Any, **kwargs: Any) -> Any:
    _apply_cuda_rules(name, args, kwargs)
    # A number in a tensor's place arrives as a number, which only the overload for numbers takes.
    kinds = (parameter.type for parameter in operator._schema.arguments)
    unwrapped = any(
        isinstance(value, int | float) and isinstance(kind, torch.TensorType)
        for value, kind in zip(args, kinds, strict=False)
    )
    return memory.run_on_host(operator.overloadpacket if unwrapped else operator, *args, **kwargs)


def _packed_attention(query: Any, key: Any, value: Any, bounds: Any, scale: Any) -> tuple[Any, ...]:
    """Return the float32 scores [heads, queries, keys] of causal documents, and what their gradient needs."""
    query, key, value = (
        each.float().repeat_interleave(query.shape[1] // each.shape[1], 1).transpose(0, 1)
        for each in (query, key, value)
    )
    document = torch.searchsorted(bounds, torch.arange(query.shape[1]), right=True)
    scale = scale or query.shape[2] ** -0.5
    scores = (query @ key.mT * scale).masked_fill(~(document[:, None] == document).tril(), -torch.inf)
    return scores, query, key, value, scale


def _flash_forward(*args: Any, scale: Any = None, **_: Any) -> tuple[torch.Tensor, ...]:
    query, key, value, bounds, key_bounds, longest, _, dropout, is_causal, _ = args
    assert is_causal and not dropout and bounds.dtype == torch.int32 and torch.equal(bounds, key_bounds)
    assert bounds[-1] == len(query) and longest >= bounds.diff().max() and key.shape == value.shape
    scores, _, _, value, _ = _packed_attention(query, key, value, bounds, scale)
    out = (scores.softmax(2) @ value).transpose(0, 1).to(query.dtype).contiguous()
    return (
        out,
        scores.logsumexp(2),
        torch.zeros(2, dtype=torch.uint64),
        torch.zeros((), dtype=torch.uint64),
        out[:0] + 0,
    )


def _flash_backward(*args: Any, scale: Any = None, **_: Any) -> tuple[torch.Tensor, ...]:
    """As the real one does, it takes the saved output and sums for granted."""
    gradient, *inputs, out, log_sums, bounds = args[:7]
    scores, query, key, value, scale = _packed_attention(*inputs, bounds, scale)
    probabilities, gradient = (scores - log_sums[..., None]).exp(), gradient.float().transpose(0, 1)
    of_scores = probabilities * (gradient @ value.mT - (gradient * out.transpose(0, 1)).sum(2, keepdim=True)) * scale
    results = of_scores @ key, of_scores.mT @ query, probabilities.mT @ gradient
    return tuple(
        result.unflatten(0, (like.shape[1], -1)).sum(1).transpose(0, 1).to(like.dtype).contiguous()
        for result, like in zip(results, inputs, strict=True)
    )


def _stand_in(function: Callable[..., Any]) -> Callable[..., Any]:
    def kernel(*args: Any, **kwargs: Any) -> Any:
        _apply_cuda_rules(function.__name__, args, kwargs)
        kernels.launches[function.__name__] += 1
        return memory.run_on_host(function, *args, **kwargs)

    return kernel


_OWN_KERNELS: dict[str, Callable[..., Any]] = {
    "copy_": _copy,
    "_copy_from": lambda source, target, non_blocking=False: _copy(target, source, non_blocking),
    "_to_copy": _to_copy,
    "resize_": _resize,
    "_flash_attention_forward": _stand_in(_flash_forward),
    "_flash_attention_backward": _stand_in(_flash_backward),
    # So that `Module.to` keeps each parameter, as it does for CUDA. Megatron marks them with attributes.
    "_has_compatible_shallow_copy_type": lambda tensor, other: True,
}


def _kernel(full_name: str) -> Callable[..., Any] | None:
    """None where PyTorch builds the operator from others."""
    name, _, overload = full_name.removeprefix("aten::").partition(".")
    if full_name.removeprefix("aten::") in _OWN_KERNELS:
        return _OWN_KERNELS[name]
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, full_name)
    # Without that choice, attention is made of plain products.
    if not has_kernel("CPU") or has_kernel("CompositeImplicitAutograd") or name == "_fused_sdp_choice":
        return None
    operator = getattr(getattr(torch.ops.aten, name), overload or "default")
    if operator.is_view or name == "set_":
        return functools.partial(operator.redispatch, memory.CPU_KERNELS)
    return functools.partial(_compute, operator, name)


def install() -> None:
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("aten::") and (kernel := _kernel(name)) is not None:
            _library.impl(name, kernel, "PrivateUse1")
