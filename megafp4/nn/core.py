"""A linear layer without its parameters, for modules to build on."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, Literal, Self

import torch
from torch.utils._python_dispatch import _disable_current_modes

from megafp4 import clock
from megafp4.backends import backend_name, get_backend
from megafp4.format import Form, QuantizedOperand, RowGroups
from megafp4.format.checks import check_float_tensor, check_type
from megafp4.format.layout import as_matrix
from megafp4.nn.arguments import (
    QUANTIZED,
    FloatsOrQuantized,
    accept,
    check_call,
    needed_gradients,
    output_dtype,
    splits_as_tensor,
    token_groups,
    unwrap,
    weight_groups,
)
from megafp4.nn.autograd import apply_eagerly, linear_forward, new_handle, register_core
from megafp4.nn.cache import WeightCache
from megafp4.nn.function import Call
from megafp4.nn.operands import InputScale, ResolvedLayer
from megafp4.nn.plan import Plan
from megafp4.ops.groups import Splits
from megafp4.ops.library import is_traced, under_checkpoint_policy
from megafp4.recipe import Recipe, as_recipe
from megafp4.stats.collector import is_collecting, recorder_at

# Ranks build their layers in the same order, so they agree on these names.
_unnamed = itertools.count()


def layer_name(name: str | None, kind: str = "linear") -> str:
    """Return `name`; or for None, the next free one of this `kind`."""
    if name is None:
        return f"{kind}#{next(_unnamed)}"
    check_type("name", name, str)
    return name


class LinearCore:
    """A linear without parameters: `core(x, weight, bias, m_splits)` is the whole layer, with autograd.

    Args:
        name: Labels its statistics and keys its noise. None gives it a number.
        recipe: A `Recipe`, or the name of one.
        plan: How it is sharded.
        fuse_main_grad: Add the weight gradient into `weight.main_grad`, as Megatron expects.
    """

    def __init__(
        self,
        name: str | None,
        recipe: Recipe | str,
        plan: Plan = Plan(),  # noqa: B008
        fuse_main_grad: bool = False,
    ) -> None:
        self.name, self.recipe = layer_name(name), as_recipe(recipe)
        check_type("plan", plan, Plan)
        self.plan, self.fuse_main_grad, self.input_scale = plan, fuse_main_grad, InputScale()
        self.weight_dtype: torch.dtype | None = None  # at the latest call
        self._start(clock.PassCounter(), None)

    def _start(self, passes: clock.PassCounter, latest_step: int | None) -> None:
        self._clock, self._cache = clock.LayerClock(passes, latest_step), WeightCache()
        self._number = register_core(self)
        self._handle = new_handle(self._number)
        self._resolved: tuple[Any, Any] = None, None

    def __getstate__(self) -> dict[str, Any]:
        public = {key: value for key, value in vars(self).items() if not key.startswith("_")}
        return public | {"_passes": self._clock.passes, "_latest_step": self._clock.latest_step}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({key: value for key, value in state.items() if not key.startswith("_")})
        self._start(state["_passes"], state["_latest_step"])

    def current_recipe(self) -> Recipe:
        """Return the recipe after the switches that the latest `mf.step` has reached."""
        return self.recipe.at_step(self._clock.latest_step)

    def drop_cached_weight(self) -> None:
        """Free the quantized copy of the weight. The next call makes a new one."""
        self._cache.clear()

    def __call__(
        self,
        x: FloatsOrQuantized,
        weight: FloatsOrQuantized,
        bias: torch.Tensor | None = None,
        m_splits: Splits | None = None,
        fused_with: Sequence[torch.Tensor] = (),
    ) -> torch.Tensor:
        """Return x · weightᵀ + bias, as [..., out].

        Args:
            x: [..., in], as floats or quantized already.
            weight: [out, in], or for experts [groups, out, in]; as floats or quantized already.
            bias: [out], or [groups, out].
            m_splits: The rows of `x` for each expert. A quantized `x` has its own.
            fused_with: Other weights [*, in] that share this one's tensor scale, as a server's fused layers do.
        """
        quantized = isinstance(x, QUANTIZED) or isinstance(weight, QUANTIZED)
        if (quantized or self.fuse_main_grad) and torch.compiler.is_compiling():
            # A graph takes only tensors, and cannot write to one that it was not given.
            return torch.compiler.disable(self.__call__)(x, weight, bias, m_splits, fused_with)
        if quantized and under_checkpoint_policy():
            with _disable_current_modes():
                return self(x, weight, bias, m_splits, fused_with)
        (x, x_floats), (weight, weight_floats) = unwrap("x", x), unwrap("weight", weight)
        check_call(self, x, weight, weight_floats, bias, m_splits, fused_with)
        matrix = None if x_floats is None else as_matrix(x_floats).contiguous()
        dtype, needs = output_dtype(x.device, x_floats, weight_floats), needed_gradients(x_floats, weight_floats)

        if is_traced(matrix, weight_floats, *fused_with) or under_checkpoint_policy():
            if quantized or matrix is None:
                raise TypeError(f"{self.name}: quantized operands go with ordinary tensors only, and cannot be traced")
            splits = splits_as_tensor(m_splits, weight.shape[0], matrix.shape[0])
            rows = self.plan.output_rows(matrix.shape[0])
            out = linear_forward(self.handle(), matrix, weight_floats, list(fused_with), splits, rows, dtype, needs)[0]
            ends = None if splits is None or bias is None else splits.to(x.device).cumsum(0)[:-1]
        else:
            call, operand = self.begin_call(matrix if x is x_floats else x, weight, fused_with, m_splits, dtype, needs)
            out = apply_eagerly(matrix, weight_floats, call, operand, fused_with)
            ends = None if operand.groups.offsets is None or bias is None else operand.groups.offsets[0, 1:-1]

        if bias is not None and ends is not None:
            group_of_rows = torch.searchsorted(ends, torch.arange(out.shape[0], device=out.device), right=True)
            # Selected in float32, since the gradient adds one row at a time and would stall in 16 bits.
            bias = bias.float().index_select(0, group_of_rows)
        if bias is not None:
            out = out + (bias if bias.dtype == dtype else bias.to(dtype))
        shape = x.shape
        if len(shape) == 1:
            return out.view(-1)
        return out if len(shape) == 2 else out.view(self.plan.output_rows(shape[0]), *shape[1:-1], out.shape[1])

    @torch._disable_dynamo
    def operand(
        self, role: Literal["input", "weight"], tensor: torch.Tensor, m_splits: Splits | None = None
    ) -> QuantizedOperand:
        """Return `tensor` quantized as a call would quantize its "input" or its "weight", to pass to calls.

        An input for experts needs its `m_splits`. The result's `with_source(None)` is frozen, and holds no floats.
        """
        if under_checkpoint_policy():
            with _disable_current_modes():
                return self.operand(role, tensor, m_splits)
        check_float_tensor("tensor", tensor)
        if role not in ("input", "weight"):
            raise ValueError(f"role must be 'input' or 'weight', got {role!r}")
        if role == "weight" and (tensor.dim() not in (2, 3) or m_splits is not None):
            raise ValueError("a weight must be [out, in] or [groups, out, in], and takes no m_splits")
        if is_traced(tensor):
            raise TypeError("only an ordinary tensor can be made an operand, and that cannot be traced")
        layer, _, draws = self._begin(tensor.device, in_order=True)
        schedule = layer.schedule(True, torch.is_grad_enabled(), True, False, Form.PACKED, tensor.dtype)
        with torch.no_grad():
            if role == "weight":
                operand = QuantizedOperand(tensor.shape, weight_groups(layer, tensor), tensor)
                layer.finish(None, layer.weight.start(operand, schedule.weight, draws.weight))
                return operand
            operand = QuantizedOperand(tensor.shape, token_groups(layer, as_matrix(tensor), m_splits), tensor)
            started = layer.input.start(operand, schedule.input, draws.tokens, self.input_scale.given_amax)
            layer.finish(started, None)
        self.input_scale.observe(started, torch.is_grad_enabled())
        return operand

    def handle(self) -> torch.Tensor:
        """Return the argument by which an op finds this core."""
        if torch.compiler.is_compiling():
            return self._handle
        if torch._C._are_functorch_transforms_active():
            raise RuntimeError(f"{self.name}: an NVFP4 layer does not run under the transforms of torch.func")
        # A fake tensor mode takes only tensors that were made under it.
        return new_handle(self._number)

    def begin_call(
        self,
        x: Any,
        weight: torch.Tensor | QuantizedOperand,
        fused_with: Sequence[torch.Tensor],
        m_splits: Splits | RowGroups | None,
        dtype: torch.dtype,
        needs: list[bool],
        in_order: bool = True,
    ) -> tuple[Call, QuantizedOperand]:
        """Return the call and the input that `forward_pass` takes, for checked arguments.

        `x` is a contiguous matrix or a caller's operand, and `needs` is what `needed_gradients` gave.
        """
        needs_dx, needs_dw, grad_enabled = needs
        device, plan = x.device, self.plan
        layer, moment, draws = self._begin(device, in_order)
        if isinstance(x, torch.Tensor):
            operand = QuantizedOperand(x.shape, token_groups(layer, x, m_splits, weight.shape[0]), x)
        else:
            operand = accept(layer, "input", x, needs_dw)
        best, cached = Form.PACKED, None
        parameter: torch.Tensor | None
        if isinstance(weight, torch.Tensor):
            self.weight_dtype, parameter = weight.dtype, weight
            layouts = QuantizedOperand(weight.shape, weight_groups(layer, weight))
            if isinstance(x, torch.Tensor):
                tokens = RowGroups.dense(len(x) * plan.ranks) if layer.input.gathered else operand.groups
                best = layer.backend.best_form(tokens, weight, dtype)
            # A replayed CUDA graph must quantize the weight again.
            if moment.position is not None and any(layer.weight.specs) and not clock.is_capturing(device):
                trains = grad_enabled or clock.in_function_forward()
                cached = self._cache.get(layouts, (weight, *fused_with), layer, moment.position, trains)
        else:
            parameter, layouts = weight.source, accept(layer, "weight", weight, needs_dx).with_source(None)
        if cached is None:
            self._cache.clear()

        recorder = recorder_at(self.name, moment.position)
        schedule = layer.schedule(needs_dx, needs_dw, cached is not None, recorder is not None, best, dtype)
        if plan.sequence_parallel:
            layer.input.check_tokens(operand.groups.rows, True, needs_dw)
            layer.gradient.check_tokens(operand.groups.rows // plan.ranks, needs_dx, needs_dw)
        # Held only if needed, since a checkpoint could not drop a temporary weight that the call holds.
        parameter = parameter if self.fuse_main_grad or recorder is not None else None
        kept_weight, caches_weight = cached or layouts, cached is not None
        call = Call(
            layer,
            schedule,
            self._clock,
            moment,
            draws,
            recorder,
            self.input_scale,
            grad_enabled,
            self.fuse_main_grad,
            kept_weight,
            caches_weight,
            parameter,
        )
        return call, operand

    def may_record_statistics(self) -> bool:
        """Return whether a collector may want the tensors of a call that starts now."""
        return is_collecting(self._clock.possible_positions())

    def _begin(self, device: torch.device, in_order: bool) -> tuple[ResolvedLayer, clock.Moment, clock.Draws]:
        moment = self._clock.begin_call(backend_name(device), in_order)
        # An evaluation outside `mf.step` sees the recipe as the latest step left it.
        key = self.name, self.recipe.at_step(self._clock.latest_step), self.plan, get_backend(device, moment.backend)
        if self._resolved[0] != key:
            self._resolved = key, ResolvedLayer(*key)
        layer, recipe = self._resolved[1], self.recipe
        random = layer.input.random or layer.weight.random
        if not moment.is_known and (random or recipe.high_precision_from or recipe.high_precision_forward_from):
            raise clock.unknown_recompute(self.name)
        draws = self._clock.forward_draws(moment, device, layer.noise_changes_output) if random else clock.NO_DRAWS
        return layer, moment, draws


def cores_in(model: torch.nn.Module) -> list[LinearCore]:
    """Return the cores that `model` and its submodules hold."""
    return [value for module in model.modules() for value in vars(module).values() if isinstance(value, LinearCore)]


def drop_cached_weights(model: torch.nn.Module) -> None:
    """Free the quantized copies of the weights of `model`. Call it after a change to them that a layer cannot see."""
    check_type("model", model, torch.nn.Module)
    for core in cores_in(model):
        core.drop_cached_weight()


class CoreOwner:
    """For a module that holds `LinearCore`s. A switch between training and evaluation drops their cached weights."""

    def train(self, mode: bool = True) -> Self:
        """Set the mode, as `torch.nn.Module.train` does, and return the module."""
        if mode != self.training:  # type: ignore[attr-defined]
            drop_cached_weights(self)  # type: ignore[arg-type]
        return super().train(mode)  # type: ignore[misc]


class HasCore(CoreOwner):
    """For a module that computes through one `LinearCore`."""

    core: LinearCore

    @property
    def recipe(self) -> Recipe:
        """The layer's recipe. It can be set, to a `Recipe` or to the name of one."""
        return self.core.recipe

    @recipe.setter
    def recipe(self, recipe: Recipe | str) -> None:
        self.core.recipe = as_recipe(recipe)
