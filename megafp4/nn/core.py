"""A linear layer without its parameters, for modules to build on."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from megafp4 import clock
from megafp4.backends import backend_name
from megafp4.format import RowGroups
from megafp4.nn.compiled import linear_forward, new_handle
from megafp4.nn.function import Call, LinearFunction, QuantizedWeight
from megafp4.nn.history import History
from megafp4.nn.noise import PassCounter, capturing
from megafp4.nn.operands import InputScale, Quantizer
from megafp4.nn.plan import Plan
from megafp4.nn.products import Products
from megafp4.ops.checks import as_matrix, check_float_tensor, check_same_device, check_type
from megafp4.ops.groups import Splits, best_form, equal_groups, gemm_alignment, read_splits, row_groups
from megafp4.recipe import Recipe, as_recipe
from megafp4.stats.collector import recorder_at

# Ranks build their layers in the same order, so they agree on these names.
_unnamed = itertools.count()


def layer_name(name: str | None, kind: str = "linear") -> str:
    if name is None:
        return f"{kind}#{next(_unnamed)}"
    check_type("name", name, str)
    return name


class LinearCore:
    """`core(x, weight, bias, m_splits)` is the whole layer, with autograd.

    `name` labels its statistics and keys its noise. With `fuse_main_grad`, the weight gradient is added into
    `weight.main_grad`, as Megatron expects. A call's `fused_with` lists other weights that share this one's tensor
    scale.
    """

    def __init__(
        self,
        name: str | None,
        recipe: Recipe | str,
        plan: Plan = Plan(),  # noqa: B008
        fuse_main_grad: bool = False,
    ) -> None:
        self.name = layer_name(name)
        self.recipe = as_recipe(recipe)
        check_type("plan", plan, Plan)
        self.plan = plan
        self.fuse_main_grad = fuse_main_grad
        self.input_scale = InputScale()
        self.weight_dtype: torch.dtype | None = None  # at the latest call
        self._latest_step: int | None = None
        self._passes = PassCounter()
        self._history = History()
        self._step_weight: tuple[tuple[Any, ...], QuantizedWeight] | None = None
        self._handle = new_handle(self)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_step_weight": None, "_history": History(), "_handle": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _handle=new_handle(self))

    def _weight_of_step(
        self, position: clock.Position | None, weight: torch.Tensor, quantizer: Quantizer
    ) -> QuantizedWeight | None:
        # A replayed graph must quantize the weight again.
        if position is None or capturing(weight.device):
            self._step_weight = None
            return None
        version = 0 if weight.is_inference() else weight._version
        key = (position.seed, position.step, clock.state.restarts, weight.data_ptr(), weight.shape, version, quantizer)
        if self._step_weight is None or self._step_weight[0] != key:
            self._step_weight = (key, QuantizedWeight())
        return self._step_weight[1]

    def _check(
        self,
        x: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        grouped: bool,
        fused_with: Sequence[torch.Tensor],
    ) -> None:
        check_float_tensor("x", x)
        check_float_tensor("weight", weight)
        check_same_device(x=x, weight=weight)
        plan = self.plan
        if weight.dim() != 2 + grouped:
            raise ValueError(f"{self.name}: weight must be [out, in], or [groups, out, in] with m_splits")
        if x.shape[-1] != weight.shape[-1]:
            raise ValueError(f"{self.name}: x must have {weight.shape[-1]} features, got shape {list(x.shape)}")
        if bias is not None:
            check_float_tensor("bias", bias)
            check_same_device(x=x, bias=bias)
            if bias.shape != weight.shape[:-1]:
                raise ValueError(f"{self.name}: bias must have shape {list(weight.shape[:-1])}, got {list(bias.shape)}")
        for other in fused_with:
            check_float_tensor("each of fused_with", other)
            check_same_device(weight=weight, fused_with=other)
            if other.dim() != 2:
                raise ValueError(f"{self.name}: fused_with must hold matrices, got shape {list(other.shape)}")
        if plan.ranks > 1:
            name, dim = ("out_features", -2) if plan.split == "column" else ("in_features", -1)
            plan.shard_size(name, weight.shape[dim] * plan.ranks, self.recipe.enabled)
        if plan.gathers("input") or plan.gathers("gradient"):
            if grouped or x.dim() == 1:
                raise ValueError(f"{self.name}: sequence parallelism needs an ungrouped x of two or more dimensions")
            if plan.split == "row" and len(x) % plan.ranks:
                raise ValueError(f"{self.name}: x's first dimension, {len(x)}, must divide among {plan.ranks} ranks")
        if self.fuse_main_grad and weight.requires_grad and torch.is_grad_enabled():
            main_grad = getattr(weight, "main_grad", None)
            if main_grad is None or (main_grad.shape, main_grad.device) != (weight.shape, weight.device):
                raise ValueError(
                    f"{self.name}: fuse_main_grad needs weight.main_grad, in the weight's shape and device"
                )

    def begin_call(
        self,
        matrix: torch.Tensor,
        weight: torch.Tensor,
        fused_with: Sequence[torch.Tensor],
        m_splits: Splits | None,
        dtype: torch.dtype,
        grad_enabled: bool,
    ) -> Call:
        device, plan, backend = matrix.device, self.plan, backend_name(matrix.device)
        out_features, in_features = weight.shape[-2:]
        if m_splits is None:
            local_tokens, weights = RowGroups.dense(len(matrix)), RowGroups.dense(out_features)
        else:
            splits, align = read_splits(m_splits, len(weight)), gemm_alignment(device, backend)
            local_tokens = row_groups(splits, len(matrix), align, device, backend)
            weights = equal_groups(len(weight), out_features, align, device)
        tokens = RowGroups.dense(len(matrix) * plan.ranks) if plan.gathers("input") else local_tokens

        self.weight_dtype = weight.dtype
        forward_pass = self._history.begin()
        position = forward_pass.position
        # An evaluation outside `mf.step` sees the recipe as the latest step left it.
        self._latest_step = self._latest_step if position is None else position.step
        quantizer = Quantizer(self.name, self.current_recipe(), plan, backend)
        form = best_form(tokens, weight, dtype, backend)
        return Call(
            quantizer,
            Products(tokens, weights, out_features, in_features, dtype, device, backend, quantizer.recipe, form),
            local_tokens,
            forward_pass,
            self._passes,
            self.input_scale,
            self._weight_of_step(position, weight, quantizer),
            recorder_at(self.name, position),
            grad_enabled,
            self.fuse_main_grad,
            fused_with,
        )

    def current_recipe(self) -> Recipe:
        """The recipe after the switches that the latest `mf.step` has reached."""
        return self.recipe.at_step(self._latest_step)

    def _output_length(self, length: int) -> int:
        if self.plan.gathers("input"):
            return length * self.plan.ranks
        return length // self.plan.ranks if self.plan.gathers("gradient") else length

    def __call__(
        self,
        x: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None = None,
        m_splits: Splits | None = None,
        fused_with: Sequence[torch.Tensor] = (),
    ) -> torch.Tensor:
        compiling, grad_enabled = torch.compiler.is_compiling(), torch.is_grad_enabled()
        if compiling and self.fuse_main_grad:
            # A graph cannot write to a tensor that it was not given.
            return torch.compiler.disable(self.__call__)(x, weight, bias, m_splits, fused_with)
        self._check(x, weight, bias, m_splits is not None, fused_with)
        matrix, kind = as_matrix(x).contiguous(), x.device.type
        dtype = torch.get_autocast_dtype(kind) if kind != "meta" and torch.is_autocast_enabled(kind) else x.dtype
        if compiling:
            splits = m_splits if isinstance(m_splits, torch.Tensor | None) else torch.tensor(m_splits, device="cpu")
            needs = [grad_enabled and x.requires_grad, grad_enabled and weight.requires_grad, grad_enabled]
            rows = self._output_length(matrix.shape[0])
            out = linear_forward(self._handle, matrix, weight, list(fused_with), splits, rows, dtype, needs)[0]
            ends = None if splits is None or bias is None else splits.to(x.device).cumsum(0)[:-1]
        else:
            call = self.begin_call(matrix, weight, fused_with, m_splits, dtype, grad_enabled)
            out, offsets = LinearFunction.apply(matrix, weight, call), call.local_tokens.offsets
            ends = None if offsets is None or bias is None else offsets[0, 1:-1]
        if bias is not None and ends is not None:
            group_of_rows = torch.searchsorted(ends, torch.arange(out.shape[0], device=x.device), right=True)
            # Selected in float32, since the gradient adds one row at a time and would stall in 16 bits.
            bias = bias.float().index_select(0, group_of_rows)
        if bias is not None:
            out = out + bias.to(dtype)
        if x.dim() == 1:
            return out.view(-1)
        return out if x.dim() == 2 else out.view(self._output_length(x.shape[0]), *x.shape[1:-1], out.shape[1])


class HasCore:
    """For a module that computes through one `LinearCore`."""

    core: LinearCore

    @property
    def recipe(self) -> Recipe:
        return self.core.recipe

    @recipe.setter
    def recipe(self, recipe: Recipe | str) -> None:
        self.core.recipe = as_recipe(recipe)
