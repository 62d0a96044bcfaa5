"""Loads checkpoints of TransformerEngine's layer spec and of Megatron's local one, whose names differ."""

import functools
import itertools
import sys
from collections.abc import Callable, Collection
from typing import Any

import torch
from megatron.core.dist_checkpointing import serialization
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory
from megatron.core.transformer import TransformerConfig

# TransformerEngine fuses a norm into the linear after it, and stores its weight as that linear's.
_BEFORE_MLP = {"pre_mlp_layernorm.": "mlp.linear_fc1.layer_norm_"}
_BEFORE_QKV = {"input_layernorm.": "self_attention.linear_qkv.layer_norm_"}
_LATENT = {
    "self_attention.q_layernorm.": "self_attention.linear_q_up_proj.layer_norm_",
    "self_attention.kv_layernorm.": "self_attention.linear_kv_up_proj.layer_norm_",
}
_FUSED_NAMES = _BEFORE_MLP | _BEFORE_QKV | _LATENT
_OTHER_NAMES = _FUSED_NAMES | {fused: own for own, fused in _FUSED_NAMES.items()}


def norm_keys(config: TransformerConfig, is_moe: bool) -> dict[str, str]:
    """Return a layer's `sharded_state_dict_keys_map`, from the prefixes of its norms to those in a checkpoint.

    These are TransformerEngine's names, with one exception. A model of only MoE layers with ordinary attention stores
    the norm before its experts as Megatron's local spec does, so that this spec still loads such checkpoints.
    """
    keeps_local_name = not config.multi_latent_attention and config.moe_layer_freq == 1
    attention = _LATENT if config.multi_latent_attention else _BEFORE_QKV
    return attention | (_BEFORE_MLP if keeps_local_name or not is_moe else {})


@functools.cache
def accept_either_norm_name() -> None:
    """Make Megatron's `dist_checkpointing.load` find a norm under its other name, where the one asked for is missing.

    It holds for the whole process. A model names its entries before anyone knows the checkpoint, so this cannot be left
    to the model.
    """
    original = serialization.load
    replacement = _with_either_norm_name(original)
    for module in list(sys.modules.values()):
        names = getattr(module, "__dict__", {})
        for name in [name for name, value in list(names.items()) if value is original]:
            names[name] = replacement


def _with_either_norm_name(load: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(load)
    def load_with_either_name(sharded_state_dict: Any, checkpoint_dir: Any, *args: Any, **kwargs: Any) -> Any:
        norms = [
            (entry, entry.key)
            for entry in nested_values(sharded_state_dict)
            if isinstance(entry, ShardedTensor | ShardedTensorFactory) and "norm" in entry.key
        ]
        stored = serialization.load_tensors_metadata(checkpoint_dir) if norms else {}
        try:
            for entry, key in norms:
                entry.key = stored_name(key, stored)
            return load(sharded_state_dict, checkpoint_dir, *args, **kwargs)
        finally:
            for entry, key in norms:
                entry.key = key

    return load_with_either_name


def stored_name(key: str, stored: Collection[str]) -> str:
    """Return the name that a checkpoint has for `key`, which may be a norm's weight or an optimizer's state for it."""
    candidates = (key.replace(f".{name}", f".{other}") for name, other in _OTHER_NAMES.items())
    return next((name for name in (key, *candidates) if name in stored), key)


def adopt_transformer_engine_names(layer: torch.nn.Module, state_dict: dict[str, Any], prefix: str) -> None:
    """Rename the entries of one `layer` in a plain, unsharded `state_dict` from TransformerEngine's names to ours."""
    for (own, fused), parameter in itertools.product(_FUSED_NAMES.items(), ("weight", "bias")):
        if f"{prefix}{fused}{parameter}" in state_dict:
            state_dict[f"{prefix}{own}{parameter}"] = state_dict.pop(f"{prefix}{fused}{parameter}")
    for path, module in layer.named_modules():
        # TransformerEngine gives its norms and its attention a state for FP8.
        if type(module).get_extra_state is torch.nn.Module.get_extra_state:
            state_dict.pop(f"{prefix}{path}._extra_state", None)
        weight = getattr(module, "weight", None)
        if isinstance(weight, torch.Tensor) and weight.dim() == 3 and f"{prefix}{path}.weight0" in state_dict:
            experts = [state_dict.pop(f"{prefix}{path}.weight{expert}") for expert in range(len(weight))]
            state_dict[f"{prefix}{path}.weight"] = torch.stack(experts)
