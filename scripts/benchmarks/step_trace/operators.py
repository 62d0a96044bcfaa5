"""PyTorch's operators, hollow: each notes its launch, and returns memory that nothing has touched."""

import math
import time
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from megafp4.train.plan import b200
from step_trace.timeline import Launch, timeline

# Integers up to this many are really computed, since the routing and its counts decide later shapes.
SMALL = 2**20
COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
PRODUCTS = {"mm", "addmm", "addmm_", "bmm"}
OVERWRITING = {"copy_", "zero_", "fill_", "_foreach_copy_", "_foreach_zero_"}
GATHERS = {"index_select", "embedding", "gather", "index"}
FREE = {"_unsafe_view", "lift_fresh", "resize_", "set_", "wait_tensor", "_wrap_tensor_autograd"}


def tensors_in(values: Any) -> list[Tensor]:
    return [each for each in tree_leaves(values) if isinstance(each, Tensor)]


def size(values: Any) -> int:
    """Return the bytes of these tensors. A broadcast one is read once."""
    return sum(min(each.nbytes, each.untyped_storage().nbytes()) for each in tensors_in(values))


def _hollow(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Return empty results of the right shapes, or the argument that `operator` would have written."""
    returns = operator._schema.returns
    if operator._schema.is_mutable and all(each.alias_info for each in returns):
        return kwargs.get("out", kwargs.get("grad_input", args[0])) if returns else None

    def on(device: str) -> Any:
        return lambda each: torch.empty_strided(each.shape, each.stride(), dtype=each.dtype, device=device)

    args, kwargs = tree_map_only(
        Tensor, on("meta"), (args, kwargs | ({"device": "meta"} if "device" in kwargs else {}))
    )
    return tree_map_only(Tensor, on("cpu"), operator(*args, **kwargs))


def _launch(operator: Any, args: Any, kwargs: dict[str, Any], result: Any) -> Launch:
    name = operator.overloadpacket.__name__
    if name in PRODUCTS:
        left, right = args[-2:]
        return Launch("bfloat16 GEMM", size((left, right, result)), 2 * left.numel() * right.shape[-1])
    if "attention" in name:
        query, _, value = args["backward" in name :][:3]
        flops = math.prod(query.shape[:3]) * query.shape[2] * (query.shape[3] + value.shape[3])  # the causal half
        return Launch(
            "attention", size((args, result)), flops * (2.5 if "backward" in name else 1), b200.ATTENTION_FLOPS
        )
    if name == "_fused_adamw_":
        return Launch("Adam", 7 * size(args[0]))
    if name in GATHERS or name.endswith("_like") or name.startswith("new_"):
        return Launch(name, size(result) * (1 + (name in GATHERS)))
    written = args[0] if result is None else result
    return Launch(name, size((args[name in OVERWRITING :], kwargs | {"out": None})) + size(written))


def _collective(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    name, (group,) = operator.overloadpacket.__name__, [each for each in args if _is_group(each)][:1]
    ranks = (
        dist.distributed_c10d._resolve_process_group(group)
        if isinstance(group, str)
        else dist.ProcessGroup.unbox(group)
    ).size()
    if operator.namespace == "_c10d_functional":
        result = _hollow(operator, args, kwargs)
    else:
        # The fake backend would copy. Only the handle of its result is used.
        small = tree_map_only(Tensor, lambda each: each if _is_small(each) else each.new_empty(0), args)
        result = operator(*([] if "alltoall" in name and isinstance(each, list) else each for each in small), **kwargs)
    if ranks > 1 and name != "barrier":
        whole = max(size(each) for each in (*args, result)) * (2 if "allreduce" in name.replace("_", "") else 1)
        timeline.add(Launch("collectives", sent_bytes=whole * (ranks - 1) / ranks))
    return result


def _is_group(value: Any) -> bool:
    if isinstance(value, str):
        return value not in ("sum", "avg", "max")
    return isinstance(value, torch.ScriptObject) and "ProcessGroup" in str(value._type())


def _is_small(tensor: Tensor) -> bool:
    return tensor.numel() <= SMALL and not tensor.is_floating_point()


class HollowOperators(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self._overhead, tensor, calls = 0.0, torch.empty(1), 2000
        started = time.thread_time()
        for _ in range(calls):
            tensor.view(1)
        plain = time.thread_time() - started
        with self:
            timeline.restart()
            for _ in range(calls):
                tensor.view(1)
        self._overhead = (timeline.host_seconds - plain) / calls

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if isinstance(operator, torch._ops.HigherOrderOperator):
            with self:
                return operator.dispatch(torch._C.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)
        if operator.namespace == "megafp4":
            with self:
                return operator.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args, **kwargs)
        if operator.has_kernel_for_dispatch_key(COMPOSITE):  # inside our ops, `to` or `matmul` arrives whole
            with self:
                return operator._op_dk(COMPOSITE, *args, **kwargs)
        with timeline.paused(self._overhead):
            return self._run(operator, args, kwargs)

    def _run(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = operator.overloadpacket.__name__
        is_free = operator.is_view or torch.Tag.inplace_view in operator.tags or "empty" in name or name in FREE
        if is_free or operator.namespace == "profiler" or torch.Tag.data_dependent_output in operator.tags:
            return operator(*args, **kwargs)
        if "c10d" in operator.namespace:
            return _collective(operator, args, kwargs)
        if all(map(_is_small, tensors_in(args))) and (tensors_in(args) or name == "arange"):
            is_large = name.startswith("new_") and math.prod(args[1]) > SMALL
            result = _hollow(operator, args, kwargs) if is_large else operator(*args, **kwargs)
        else:
            result = _hollow(operator, args, kwargs)
            for each in tensors_in(result):
                if each.numel() <= (SMALL if _is_small(each) else 16):
                    each.zero_()
        if name == "topk":  # evenly loaded experts
            result[1].copy_(torch.arange(result[1].numel()).view_as(result[1]) % args[0].shape[-1])
        timeline.add(_launch(operator, args, kwargs, result))
        return result
