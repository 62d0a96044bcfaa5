"""The eager way from autograd to the passes. It avoids PyTorch's dispatcher, which costs more than a kernel."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megafp4.clock import Position, context
from megafp4.format import Draw
from megafp4.format.checks import check_memory
from megafp4.machine.pytorch import uncompiled
from megafp4.nn import noise
from megafp4.nn.passes import Call, Passes
from megafp4.ops.library import is_traced


class LateArguments(NamedTuple):
    """What a call's backward pass reads only once it runs.

    Attributes:
        position: Where training stood at the forward pass.
        passes: The layer's count of backward passes.
        device: The call's, if that count is on another.
        noise: In a CUDA graph, the call's `noise_tensor`.
        fuse_main_grad: Whether the weight's gradient goes into the `main_grad` that it has by then.
    """

    position: Position | None
    passes: Tensor
    device: torch.device | None
    noise: Tensor | None
    fuse_main_grad: bool

    def give_to(self, call: Call) -> bool:
        """Set them in `call`, and return whether it adds to a `main_grad`."""
        layer = call.layer
        if self.noise is not None:
            call.gradient_draw = Draw(0, noise.gradient_draw_in(self.noise, self.passes))
        elif layer.is_random:
            call.gradient_draw = noise.gradient_draw(layer.identity, self.position, self.passes)
            if self.device is not None:
                call.gradient_draw = noise.on_device(call.gradient_draw, self.device)
        if layer.forward_is_random and self.position is None:
            context.start_new_context()  # for the new count
        if self.fuse_main_grad and call.needs_dw:
            call.main_grad = call.parameter.main_grad
        return call.main_grad is not None


class Node(NamedTuple):
    """What one node of autograd keeps beside its tensors."""

    passes: Passes
    calls: Sequence[Call]
    late: Sequence[LateArguments]
    route: Any


class EagerFunction(torch.autograd.Function):
    """Runs the passes of a `Node` on `x`, or on the caller's `operand` of it. Absent floats are None."""

    @staticmethod
    def forward(ctx: Any, node: Node, operand: Any, x: Tensor | None, row_weights: Any, *weights: Any) -> Tensor:
        """Return the output, and save the input's 4 bits."""
        out, saved = node.passes.forward(node.calls, operand or x, row_weights, weights, node.route)
        ctx.save_for_backward(row_weights, *weights, *saved)
        ctx.kept = node, None if x is None else x.dtype
        return out

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        """Return the gradients of the input, of the row weights and of the weights."""
        if torch.is_grad_enabled():  # under create_graph
            return without_second_derivative(EagerFunction.backward, ctx, dy)
        if is_traced(dy):
            if torch.compiler.is_dynamo_compiling():  # compiled autograd, after an eager forward pass
                return _backward_outside_graph(ctx, dy)
            dy = dy.clone()  # resolves a lazy negation, and waits for a collective's result
            if is_traced(dy):
                raise TypeError(f"the gradient must be an ordinary tensor, as the input was, got {type(dy).__name__}")
        check_memory("the gradient", dy)
        (row_weights, *tensors), ((passes, calls, late, route), dtype) = ctx.saved_tensors, ctx.kept
        # A loss that is added to a running total keeps this node, which must not keep a quantized weight.
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            ctx.kept = None
        count, has_main_grad = len(calls), False
        for index in range(count):
            has_main_grad |= late[index].give_to(calls[index])
        gradients = passes.backward(calls, tensors[count:], row_weights, tensors[:count], route, dy, dtype)
        if has_main_grad:
            gradients = *gradients[:2], *map(_for_megatron, calls, gradients[2:], tensors)
        return None, None, *gradients


def _for_megatron(call: Call, gradient: Tensor | None, weight: Tensor) -> Tensor | None:
    """Megatron's DDP hook needs some gradient in order to fire, and reads it only where `zero_out_wgrad` is set."""
    if call.main_grad is None or not hasattr(call.parameter, "grad_added_to_main_grad"):
        return gradient
    return torch.zeros_like(weight) if getattr(call.parameter, "zero_out_wgrad", False) else torch.empty_like(weight)


_backward_outside_graph = uncompiled(EagerFunction.backward)
#: `EagerFunction.apply` without the Python around it, which only serves `torch.func`.
apply_eagerly = super(torch.autograd.Function, EagerFunction).apply


class _Undifferentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gradient: Tensor, *_: Any) -> Tensor:
        return gradient.view_as(gradient)

    @staticmethod
    def backward(ctx: Any, *_: Any) -> None:
        raise RuntimeError("an NVFP4 layer has no second derivative")


def without_second_derivative(backward: Any, ctx: Any, dy: Tensor, *rest: Any) -> tuple[Tensor | None, ...]:
    """Return what `backward` does, as tensors that raise when differentiated, even for only one of their sources."""
    with torch.no_grad():
        gradients = backward(ctx, dy, *rest)
    # `once_differentiable` leaves them unconnected, and so silently out of such a derivative.
    return tuple(each if each is None else _Undifferentiable.apply(each, dy) for each in gradients)
