"""A CUDA graph for the emulator: it records launches and operators with their addresses, and replays only those."""

from __future__ import annotations

import contextlib
import functools
import gc
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._subclasses.fake_tensor import is_fake
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from megafp4 import clock
from megafp4.format.checks import PLAIN_TENSORS

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_READS = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)


class EmulatedGraph:
    """What `torch.cuda.CUDAGraph` is to a GPU. A replay runs none of the Python code that was captured.

        with mf.use_backend("cuda_emulated"), graph.capture():
            out = layer(x)
        x.copy_(new)
        graph.replay()  # writes `out`

    As on a GPU, a capture leaves every earlier tensor as it was, and may not read a value on the host.
    """

    def __init__(self) -> None:
        self._work: list[tuple[Callable[[], Any], list[torch.Tensor]]] = []
        self._is_inside_work = False

    @contextlib.contextmanager
    def capture(self, operators: bool = True) -> Iterator[None]:
        """Record the block's launches, and unless the device reports them itself, PyTorch's `operators`."""
        # The work does run, for its shapes. A kernel does not say what it writes, so all memory is put back.
        before = [(each, each.clone()) for each in _all_memory(is_on_cpu=operators)]
        clock.emulated_captures.append(self)
        try:
            with _Operators(self) if operators else contextlib.nullcontext():
                yield
        finally:
            clock.emulated_captures.remove(self)
            for kept, contents in before:
                kept.copy_(contents)

    def record(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Run `function` as one piece of the graph's work. A replay copies its new results into the first ones."""
        if self._is_inside_work:
            return function(*args, **kwargs)
        self._is_inside_work = True
        try:
            with _disable_current_modes():
                result = function(*args, **kwargs)
                # Aliases, since the caller may give the tensors other memory or shapes afterwards.
                args, kwargs = _aliases((args, kwargs))
                results = [each.detach() for each in tree_leaves(result) if isinstance(each, torch.Tensor)]
        finally:
            self._is_inside_work = False
        self._work.append((functools.partial(function, *args, **kwargs), results))
        return result

    def reset(self) -> None:
        """Forget the recorded work, and free its memory."""
        self._work.clear()

    def replay(self) -> None:
        """Do the recorded work again, on what its buffers hold now."""
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for work, results in self._work:
                news = [each for each in tree_leaves(work()) if isinstance(each, torch.Tensor)]
                for result, new in zip(results, news, strict=True):
                    if not torch._C._is_alias_of(result, new):  # type: ignore[attr-defined]
                        result.data.copy_(new)


def _aliases(arguments: Any) -> Any:
    return tree_map_only(torch.Tensor, lambda tensor: tensor.data, arguments)


def _all_memory(is_on_cpu: bool) -> list[torch.Tensor]:
    """Return the bytes of every tensor that lives on the CPU, or else on any other device."""
    storages = {}
    for each in gc.get_objects():
        is_real = type(each) in PLAIN_TENSORS and not (each.is_meta or is_fake(each)) and torch._C._has_storage(each)
        if is_real and each.is_cpu == is_on_cpu and (storage := each.untyped_storage()).nbytes():
            storages[storage.data_ptr()] = each.new_empty(0, dtype=torch.uint8).set_(storage)
    return list(storages.values())


def as_graph_work(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return `function` so that a graph that is being captured records each call as one launch."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if clock.emulated_captures:
            return clock.emulated_captures[-1].record(function, *args, **kwargs)
        return function(*args, **kwargs)

    return call


class _Operators(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, graph: EmulatedGraph) -> None:
        super().__init__()
        self._graph = graph

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # What these launch is recorded, since their Python must not run again.
        if isinstance(func, torch._ops.HigherOrderOperator):
            with self:
                return func.dispatch(torch._C.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)
        if func.namespace == "megafp4":
            with self:
                return func.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args, **kwargs)
        if func.is_view and func.has_kernel_for_dispatch_key(_COMPOSITE):  # such as `to`, which may copy
            with self:
                return func._op_dk(_COMPOSITE, *args, **kwargs)
        if any(tag in _READS for tag in func.tags) and _waits(func, args, kwargs):
            raise RuntimeError(f"{func} would wait for the device, which is not permitted when a stream is capturing")
        if func.is_view or func.namespace == "profiler" or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        if "empty" in func.__name__:  # only its memory is needed, which kernels know by its address
            return self._graph.record(lambda kept: kept, func(*args, **kwargs))
        return self._graph.record(func, *args, **kwargs)


def _waits(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    if func is torch.ops.aten.index.Tensor:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return kwargs.get("output_size") is None
