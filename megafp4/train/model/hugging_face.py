"""The trainer's model as a Hugging Face one: its config, and where each of Megatron's tensors goes."""

from collections.abc import Sequence
from typing import Any

import torch

from megafp4.train.config.schema import ModelConfig

_ARCHITECTURES = {"llama": "LlamaForCausalLM", "qwen3": "Qwen3ForCausalLM", "qwen3_moe": "Qwen3MoeForCausalLM"}
# Megatron fixes these three parts of Llama 3's scaling.
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
_SIZES = {
    "num_layers": "num_hidden_layers",
    "hidden_size": "hidden_size",
    "num_attention_heads": "num_attention_heads",
    "num_query_groups": "num_key_value_heads",
    "head_dim": "head_dim",
    "vocab_size": "vocab_size",
    "norm_eps": "rms_norm_eps",
    "tie_embeddings": "tie_word_embeddings",
    "init_std": "initializer_range",
    "context_length": "max_position_embeddings",
}
_EXPERT_SIZES = {
    "ffn_hidden_size": "moe_intermediate_size",
    "num_experts": "num_experts",
    "top_k": "num_experts_per_tok",
    "normalize_top_k": "norm_topk_prob",
}
# What the trainer's model always has.
_FIXED = {"hidden_act": "silu", "attention_bias": False, "mlp_bias": False, "use_sliding_window": False}
_FIXED_FOR_EXPERTS = {"decoder_sparse_step": 1, "mlp_only_layers": []}

_WHOLE_TENSORS = {
    "embedding.word_embeddings.weight": "model.embed_tokens",
    "decoder.final_layernorm.weight": "model.norm",
    "output_layer.weight": "lm_head",
    "self_attention.linear_qkv.layer_norm_weight": "input_layernorm",
    "self_attention.q_layernorm.weight": "self_attn.q_norm",
    "self_attention.k_layernorm.weight": "self_attn.k_norm",
    "self_attention.linear_proj.weight": "self_attn.o_proj",
    "mlp.linear_fc1.layer_norm_weight": "post_attention_layernorm",
    "pre_mlp_layernorm.weight": "post_attention_layernorm",
    "mlp.router.weight": "mlp.gate",
    "mlp.linear_fc2.weight": "mlp.down_proj",
}


def hf_config(model: ModelConfig, dtype: str, sequence_length: int) -> dict[str, Any]:
    """Return the contents of a Hugging Face config.json, under the names that transformers 4 and 5 both read.

    Args:
        model: The trainer's model. One that is no Llama, Qwen3 or Qwen3-MoE raises `ValueError`.
        dtype: The name of the weights' type, such as "bfloat16".
        sequence_length: The context length to declare, if `model` has none.
    """
    if model.shared_expert_hidden_size or (model.num_experts and not model.qk_norm):
        raise ValueError(
            f"{model.name} cannot be written as Qwen3-MoE, which has model.qk_norm=true and no shared expert"
        )
    kind = "qwen3_moe" if model.num_experts else "qwen3" if model.qk_norm else "llama"
    config = {"architectures": [_ARCHITECTURES[kind]], "model_type": kind, "dtype": dtype, "torch_dtype": dtype}
    sizes = _SIZES | {"ffn_hidden_size": "intermediate_size"}
    rest: dict[str, Any] = {theirs: getattr(model, ours) for ours, theirs in sizes.items()}
    rest |= {"max_position_embeddings": model.context_length or sequence_length, "rope_theta": float(model.rope_base)}
    if model.rope_scaling_factor is not None:
        rest["rope_scaling"] = _LLAMA3_ROPE | {"factor": model.rope_scaling_factor}
    if model.num_experts:
        rest |= {theirs: getattr(model, ours) for ours, theirs in _EXPERT_SIZES.items()}
        rest |= _FIXED_FOR_EXPERTS | {"norm_topk_prob": model.normalizes_top_k}
    return config | rest | _FIXED


def model_settings(source: str) -> dict[str, Any]:
    """Return the `ModelConfig` fields that the Hugging Face model `source`, a name or a folder, determines.

    A model that the trainer cannot build exactly raises `ValueError`.
    """
    import transformers

    from megafp4.hf.reader import locate, read_json

    content = read_json(locate(source, weights=False) / "config.json")
    kind = content.pop("model_type", None)
    if kind not in _ARCHITECTURES:
        raise ValueError(f"{source} is a {kind} model, and the trainer builds {', '.join(_ARCHITECTURES)}")
    config: Any = transformers.AutoConfig.for_model(kind, **content)
    experts = kind == "qwen3_moe"
    for key, value in (_FIXED | _FIXED_FOR_EXPERTS if experts else _FIXED).items():
        if getattr(config, key, value) != value:
            raise ValueError(f"{source} has {key}={getattr(config, key)}, and the trainer's model has {value}")
    rope = dict(config.rope_parameters)
    base, factor = rope.pop("rope_theta"), rope.pop("factor", None)
    rope.pop("type", None)
    if rope not in ({"rope_type": "default"}, _LLAMA3_ROPE) or base != int(base):
        raise ValueError(f"{source} has rotary embeddings of {config.rope_parameters}, which the trainer cannot build")
    config.head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    sizes = _SIZES | (_EXPERT_SIZES if experts else {"ffn_hidden_size": "intermediate_size"})
    return {
        "name": source.rstrip("/").rpartition("/")[2],
        "qk_norm": kind != "llama",
        "rope_base": int(base),
        "rope_scaling_factor": factor,
        "num_experts": 0,
        "top_k": 0,
        "normalize_top_k": None,
        "shared_expert_hidden_size": 0,
        **{ours: getattr(config, theirs) for ours, theirs in sizes.items()},
    }


def hf_parts(model: ModelConfig, key: str, index: Sequence[int]) -> dict[str, slice | torch.Tensor]:
    """Find where one of Megatron's tensors goes in a Hugging Face model, which does not fuse QKV or gate and up.

    Args:
        model: The model's sizes.
        key: The tensor's key in a Megatron checkpoint, which stacks all layers and experts under one key.
        index: Its place in that stack: (layer,), (layer, expert), or () outside the transformer layers.

    Returns:
        For the name of each Hugging Face module, the rows of the tensor that are its weight: a slice, or indices of
            shape [rows].
    """
    prefix, key = f"model.layers.{index[0]}." if index else "", key.removeprefix("decoder.layers.")
    if key in _WHOLE_TENSORS:
        return {prefix + _WHOLE_TENSORS[key]: slice(None)}
    if key == "self_attention.linear_qkv.weight":
        # Megatron keeps each group's queries, key and value together.
        queries = model.num_attention_heads // model.num_query_groups * model.head_dim
        sizes = [queries, model.head_dim, model.head_dim]
        rows = torch.arange(model.num_query_groups * sum(sizes)).view(model.num_query_groups, -1).split(sizes, dim=1)
        return {f"{prefix}self_attn.{name}_proj": part.flatten() for name, part in zip("qkv", rows, strict=True)}
    mlp, width = f"{prefix}mlp.experts.{index[1]}" if len(index) > 1 else f"{prefix}mlp", model.ffn_hidden_size
    if key.endswith("linear_fc1.weight"):
        return {f"{mlp}.gate_proj": slice(width), f"{mlp}.up_proj": slice(width, 2 * width)}
    if key.endswith("linear_fc2.weight"):
        return {f"{mlp}.down_proj": slice(None)}
    raise ValueError(f"{key} has no counterpart in a Hugging Face model")
