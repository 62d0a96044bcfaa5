"""`train.compile`: each transformer layer as one graph of PyTorch's compiler, which equal layers share."""

import functools
import types
from collections.abc import Callable
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.transformer import TransformerLayer
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.core.utils import get_attr_wrapped_model

from megafp4.megatron import compat
from megafp4.nn.norm import traced_rms_norm
from megafp4.nn.owners import projections_in
from megafp4.train.config.schema import TrainConfig

# A layer has a graph for each kind of MLP, of recipe and of pass. Past its limit of 8, the compiler would give up.
_MOST_GRAPHS = 64


def choose_compile(config: TrainConfig, device: torch.device) -> tuple[bool, str]:
    """Return whether to compile the layers, and what the run says of that."""
    if config.compile != "auto":
        return config.compile, "each layer" if config.compile else "off"
    if device.type == "cpu":
        return False, "off, since on a CPU compiling takes longer than it saves"
    return True, "each layer"


def compile_layers(models: list[Any]) -> None:
    """Compile the layers of `models`, which come from `wrap_for_training`."""
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, _MOST_GRAPHS)
    compat.drop_telemetry()
    for model in models:
        for layer in get_attr_wrapped_model(model, "decoder").layers:
            # As a layer starts, the refresh of its 4-bit weights waits for all its parameters.
            for module in layer.modules():
                if module is not layer and compat.parameter_gather_hooks(module):
                    model.remove_forward_pre_hook_handles[module].remove()
            for projection in projections_in(layer):
                _leave_gradient_unread(projection.weight)
            if layer.config.recompute_granularity == "selective":
                _compile_around_checkpoints(layer)
            else:
                for norm in (layer.input_layernorm, layer.pre_mlp_layernorm):
                    norm.forward = types.MethodType(_norm_for_quantizers, norm)
                layer.forward = _compiled(layer.forward)


def _leave_gradient_unread(weight: Any) -> None:
    """Spare Megatron's hook from adding zeros to `main_grad`, where the compiled pass has put the true gradient."""
    weight.gradient_is_unread = True
    weight.register_post_accumulate_grad_hook(lambda each: setattr(each, "grad_added_to_main_grad", True))


def _norm_for_quantizers(norm: Any, x: torch.Tensor) -> torch.Tensor:
    return traced_rms_norm(x, norm.weight, norm.eps) if torch.compiler.is_compiling() else type(norm).forward(norm, x)


def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, dynamic=False)


def _compile_around_checkpoints(layer: TransformerLayer) -> None:
    """Compile the attention and the MLP apart, since the compiler cannot follow Megatron's checkpoint."""
    attention, mlp = layer.self_attention, layer.mlp
    layer.recompute_mlp = attention.checkpoint_core_attention = False
    attention.core_attention.recomputes = True
    attention.forward = _compiled(attention.forward)
    if isinstance(mlp, MoELayer):
        mlp.moe_layer_recompute = False
    forward = _compiled(mlp.forward)
    mlp.forward = lambda x, **options: tensor_parallel.checkpoint(functools.partial(forward, **options), False, x)
