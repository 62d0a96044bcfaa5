"""How autograd reaches the two passes: through a plain function, or as two ops where kernels must stay hidden."""

import itertools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from megafp4.format import QuantizedOperand
from megafp4.nn.function import Call, backward_pass, forward_pass
from megafp4.ops.library import is_traced, operator


class LinearFunction(torch.autograd.Function):
    """The eager path. It gets the floats of the input and of the weight, or None, for autograd to follow."""

    @staticmethod
    def forward(
        ctx: Any, _: Tensor | None, weight: Tensor | None, call: Call, x: QuantizedOperand, fused_with: Sequence[Tensor]
    ) -> Tensor:
        """Return the output, and save the input's 4 bits."""
        out, saved, tensors = forward_pass(call, x, weight, fused_with)
        ctx.save_for_backward(weight, *tensors)
        ctx.kept = call, saved
        return out

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        """Return the gradients of the input and of the weight."""
        if torch.is_grad_enabled():  # under create_graph; the wrapper is too slow to use always
            return once_differentiable(LinearFunction.backward)(ctx, dy)
        traced = is_traced(dy)
        if traced and torch.compiler.is_dynamo_compiling():  # compiled autograd, after an eager forward pass
            return _backward_outside_graph(ctx, dy)
        (weight, *tensors), (call, saved) = ctx.saved_tensors, ctx.kept
        # A loss that is added to a running total keeps this node, which must not keep a quantized weight.
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            ctx.kept = None
        if weight is None or not traced:
            return *backward_pass(call, saved, tensors, weight, dy), None, None, None
        facts = saved.groups.rows, saved.gradient_dtype, (call.schedule.needs_dx, call.schedule.needs_dw)
        return *_through_operator(attach(call, saved, tensors), dy, weight, *facts), None, None, None


_backward_outside_graph = torch._disable_dynamo(LinearFunction.backward)
#: `LinearFunction.apply` without the Python around it, which only serves `torch.func`.
apply_eagerly = super(torch.autograd.Function, LinearFunction).apply

# A replayed CUDA graph would skip the Python inside.
OP_TAGS = (torch.Tag.cudagraph_unsafe, torch.Tag.pt2_compliant_tag)
_cores: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_numbers = itertools.count()


def register_core(core: object) -> int:
    """Return the number by which an op finds `core`."""
    number = next(_numbers)
    _cores[number] = core
    return number


def new_handle(number: int) -> Tensor:
    """Return a core's number as an op takes it: a tensor, so that a model's equal blocks share one compiled graph."""
    with torch.inference_mode(False):
        return torch.tensor(number, device="cpu")


def core_of_handle(handle: Tensor) -> Any:
    """Return the core that `new_handle` gave this handle for."""
    return _cores[int(handle)]


def attach(*kept: Any) -> Tensor:
    """Return a tensor that keeps these Python objects alive for as long as autograd keeps it."""
    state = torch.zeros(1, device="cpu")
    vars(state.untyped_storage())["kept"] = kept
    return state


def attached(state: Tensor) -> tuple[Any, ...]:
    """Return the objects that `attach` was given."""
    kept = vars(state.untyped_storage()).get("kept")
    if kept is None:
        raise RuntimeError("a compiled NVFP4 layer cannot run under saved-tensor hooks that copy CPU tensors")
    return kept


def _fake_forward(_: Any, x: Tensor, weight: Tensor, fused: Any, splits: Any, rows: int, dtype: Any, needs: Any) -> Any:
    return x.new_empty(rows, weight.shape[-2], dtype=dtype), torch.empty(1, device="cpu")


@operator(_fake_forward, OP_TAGS)
def linear_forward(
    handle: Tensor,
    x: Tensor,
    weight: Tensor,
    fused_with: list[Tensor],
    m_splits: Tensor | None,
    rows: int,
    dtype: torch.dtype,
    needs: list[bool],
) -> tuple[Tensor, Tensor]:
    """Return the output, of `rows` rows, and the state for `linear_backward`.

    `needs` says whether `x` and `weight` want gradients, and whether gradients are enabled.
    """
    call, operand = core_of_handle(handle).begin_call(x, weight, fused_with, m_splits, dtype, needs, in_order=False)
    out, saved, tensors = forward_pass(call, operand, weight, fused_with)
    # The compiler may reuse the memory of x, since it does not know that it is kept.
    return out, attach(call, saved, [part.clone() if part is x else part for part in tensors])


def _fake_backward(_: Any, dy: Tensor, weight: Tensor, rows: int, dtype: Any, needs: list[bool]) -> list[Tensor]:
    gradients = dy.new_empty(rows, weight.shape[-1], dtype=dtype), weight.new_empty(weight.shape)
    return list(itertools.compress(gradients, needs))


@operator(_fake_backward, OP_TAGS)
def linear_backward(
    state: Tensor, dy: Tensor, weight: Tensor, rows: int, dtype: torch.dtype | None, needs: list[bool]
) -> list[Tensor]:
    """Return those gradients of the input, [rows, in] in `dtype`, and of the weight that `needs` asks for."""
    call, saved, tensors = attached(state)
    return [gradient for gradient in backward_pass(call, saved, tensors, weight, dy) if gradient is not None]


def _through_operator(state: Tensor, dy: Tensor, weight: Tensor, rows: int, dtype: Any, needs: Any) -> list[Any]:
    gradients = iter(linear_backward(state, dy, weight, rows, dtype, list(needs)))
    return [next(gradients, None) if needed else None for needed in needs]


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    _, x, weight, fused_with, *_, needs = inputs
    ctx.sizes, ctx.fused = (x.shape[0], x.dtype, needs[:2]), len(fused_with)
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(output[1], weight)


def _differentiate(ctx: Any, dy: Tensor, _: Any) -> tuple[Any, ...]:
    state, weight = ctx.saved_tensors
    return None, *_through_operator(state, dy, weight, *ctx.sizes), [None] * ctx.fused, None, None, None, None


def refuse_second_derivative(*_: Any) -> None:
    """Raise, as the gradient of a backward op."""
    raise RuntimeError("an NVFP4 layer has no second derivative")


torch.library.register_autograd("megafp4::linear_forward", _differentiate, setup_context=_keep)
torch.library.register_autograd("megafp4::linear_backward", refuse_second_derivative)
