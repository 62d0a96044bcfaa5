"""A linear layer without its parameters, for modules to build on."""

from __future__ import annotations

import itertools
from typing import Any

import torch

from megafp4 import clock
from megafp4.backends import backend_name
from megafp4.format import RowGroups
from megafp4.nn.function import Call, LinearFunction, QuantizedWeight
from megafp4.nn.history import History
from megafp4.nn.noise import PassCounter, capturing
from megafp4.nn.operands import InputScale, Quantizer
from megafp4.nn.plan import Plan
from megafp4.nn.products import Products
from megafp4.ops.checks import as_matrix, check_float_tensor, check_same_device, check_type
from megafp4.ops.groups import Splits, equal_groups, gemm_alignment, read_splits, row_groups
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
    `weight.main_grad`, as Megatron expects.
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
        self.plan = plan
        self.fuse_main_grad = fuse_main_grad
        self.input_scale = InputScale()
        self._latest_step: int | None = None
        self._passes = PassCounter()
        self._history = History()
        self._step_weight: tuple[tuple[Any, ...], QuantizedWeight] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_step_weight": None, "_history": History()}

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

    def _check(self, x: torch.Tensor, weight: torch.Tensor, grouped: bool) -> None:
        check_float_tensor("x", x)
        check_float_tensor("weight", weight)
        check_same_device(x=x, weight=weight)
        plan = self.plan
        if weight.dim() != 2 + grouped:
            raise ValueError(f"{self.name}: weight must be [out, in], or [groups, out, in] with m_splits")
        if x.shape[-1] != weight.shape[-1]:
            raise ValueError(f"{self.name}: x must have {weight.shape[-1]} features, got shape {list(x.shape)}")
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

    def __call__(
        self, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None, m_splits: Splits | None = None
    ) -> torch.Tensor:
        self._check(x, weight, m_splits is not None)
        device, plan, backend = x.device, self.plan, backend_name(x.device)
        matrix = as_matrix(x).contiguous()
        out_features, in_features = weight.shape[-2:]
        if m_splits is None:
            local_tokens, weights = RowGroups.dense(len(matrix)), RowGroups.dense(out_features)
        else:
            splits, align = read_splits(m_splits, len(weight)), gemm_alignment(device, backend)
            local_tokens = row_groups(splits, len(matrix), align, device, backend)
            weights = equal_groups(len(weight), out_features, align, device)
        tokens = RowGroups.dense(len(matrix) * plan.ranks) if plan.gathers("input") else local_tokens
        autocast = device.type != "meta" and torch.is_autocast_enabled(device.type)
        dtype = torch.get_autocast_dtype(device.type) if autocast else x.dtype

        forward_pass = self._history.begin()
        position = forward_pass.position
        # An evaluation outside `mf.step` sees the recipe as the latest step left it.
        self._latest_step = self._latest_step if position is None else position.step
        quantizer = Quantizer(self.name, self.recipe.at_step(self._latest_step), plan, backend)
        call = Call(
            quantizer,
            Products(tokens, weights, out_features, in_features, dtype, backend),
            local_tokens,
            forward_pass,
            self._passes,
            self.input_scale,
            self._weight_of_step(position, weight, quantizer),
            recorder_at(self.name, position),
            torch.is_grad_enabled(),
            self.fuse_main_grad,
        )
        out = LinearFunction.apply(matrix, weight, call)
        if bias is not None:
            # Selected in float32, since the gradient adds one row at a time and would stall in 16 bits.
            rows = bias if m_splits is None else bias.float().index_select(0, tokens.group_of_rows(padded=False))
            out = out + rows.to(dtype)
        leading = list(x.shape[:-1])
        if plan.gathers("input"):
            leading[0] *= plan.ranks
        elif plan.gathers("gradient"):
            leading[0] //= plan.ranks
        return out if x.dim() == 2 else out.view(*leading, out_features)
