"""Megatron's dense MLP and shared expert, with their two linears and the SwiGLU between them as one pass."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.mlp import MLP
from megatron.core.transformer.moe.shared_experts import SharedExpertMLP

from megafp4.format.layout import as_matrix
from megafp4.megatron import compat
from megafp4.megatron.linear import ColumnParallelLinear, RowParallelLinear
from megafp4.moe.experts import projection_of
from megafp4.moe.swiglu import swiglu_linears
from megafp4.nn.core import Projection
from megafp4.nn.norm import norm_of

_CLAMPS = ("activation_func_clamp_value", "activation_func_tanh_clamp_scale", "activation_func_tanh_clamp_scale_linear")


def is_swiglu(config: TransformerConfig) -> bool:
    """Return whether the activation is silu(gate) * up, and nothing more."""
    changed = config.glu_linear_offset or any(getattr(config, clamp, None) is not None for clamp in _CLAMPS)
    return config.gated_linear_unit and config.activation_func is F.silu and not changed


def projection(linear: torch.nn.Module, expected: type) -> Any:
    """As `projection_of`. The hook of `overlap_param_gather` only waits for the weight, so it is run from here."""
    waits = compat.parameter_gather_hooks(linear)
    for hook in waits:
        hook(linear)
    return projection_of(linear, expected, len(waits))


def as_layer_output(tokens: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """Return an MLP's result in `shape`. Megatron would rid a view of its base, which breaks a compiled graph."""
    return tokens.view(shape).clone() if torch.compiler.is_compiling() else tokens.view(shape)


class JoinedMLP(MLP):
    """Megatron's `MLP`. With a bias, another activation, a hook or no quantization, it takes Megatron's own steps."""

    def forward(self, hidden_states: torch.Tensor, per_token_scale: Any = None, **options: Any) -> tuple[Any, Any]:
        """Return the output, and the bias if the caller is to add one. Both tensors are [sequence, batch, hidden]."""
        both = projection(self.linear_fc1, ColumnParallelLinear), projection(self.linear_fc2, RowParallelLinear)
        joins = all(isinstance(each, Projection) for each in both) and any(each.core.is_quantized for each in both)
        if not joins or not is_swiglu(self.config) or per_token_scale is not None:
            return super().forward(hidden_states, per_token_scale, **options)
        out = swiglu_linears(both, as_matrix(hidden_states), norm=norm_of(hidden_states))
        return as_layer_output(out, (*hidden_states.shape[:-1], out.shape[1])), None


class JoinedSharedExpert(SharedExpertMLP, JoinedMLP):
    """Megatron's shared expert, whose forward pass then reaches `JoinedMLP`'s."""


def join_mlps(layer: torch.nn.Module) -> None:
    """Give the MLPs in `layer` these classes. A spec cannot, since Megatron's layers test for its exact ones."""
    for module in layer.modules():
        module.__class__ = {MLP: JoinedMLP, SharedExpertMLP: JoinedSharedExpert}.get(type(module), type(module))
