"""Builds this rank's part of Megatron-Core's GPT model."""

from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module

from megafp4.megatron import gpt_block_spec, initialize_weights
from megafp4.train.config.layout import Layout
from megafp4.train.config.schema import Config, ModelConfig


def transformer_config(
    model: ModelConfig, layout: Layout, device: torch.device, dtype: torch.dtype, recompute: str = "none"
) -> TransformerConfig:
    """Return Megatron's `TransformerConfig` for a model with RMSNorm, SwiGLU, and no biases or dropout.

    Args:
        model: The model's sizes.
        layout: How it is spread over ranks.
        device: Where it will run.
        dtype: The type of its weights and activations.
        recompute: What the backward pass computes again to save memory: "none", "selective" or "full".
    """
    experts: dict[str, Any] = {}
    if model.num_experts:
        experts = {
            "num_moe_experts": model.num_experts,
            "moe_ffn_hidden_size": model.ffn_hidden_size,
            "moe_shared_expert_intermediate_size": model.shared_expert_hidden_size or None,
            "moe_router_topk": model.top_k,
            "moe_router_pre_softmax": not model.normalizes_top_k,
            "moe_router_dtype": "fp32",
            # Balanced within each sequence, the loss does not depend on how a batch is cut into microbatches.
            "moe_router_load_balancing_type": "seq_aux_loss",
            "moe_aux_loss_coeff": model.load_balancing_weight,
            "moe_token_dispatcher_type": "alltoall",
        }
    return TransformerConfig(
        num_layers=model.num_layers,
        hidden_size=model.hidden_size,
        ffn_hidden_size=model.ffn_hidden_size,
        num_attention_heads=model.num_attention_heads,
        num_query_groups=model.num_query_groups,
        kv_channels=model.head_dim,
        qk_layernorm=model.qk_norm,
        normalization="RMSNorm",
        layernorm_epsilon=model.norm_eps,
        activation_func=F.silu,
        gated_linear_unit=True,
        add_bias_linear=False,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        init_method_std=model.init_std,
        use_cpu_initialization=device.type == "cpu",
        params_dtype=dtype,
        pipeline_dtype=dtype,
        bf16=dtype == torch.bfloat16,
        tensor_model_parallel_size=layout.tp,
        pipeline_model_parallel_size=layout.pp,
        expert_model_parallel_size=layout.ep,
        expert_tensor_parallel_size=layout.expert_tp,
        sequence_parallel=layout.sequence_parallel,
        finalize_model_grads_func=finalize_model_grads,
        **experts,
        **_recompute_settings(recompute, model),
    )


def _recompute_settings(recompute: str, model: ModelConfig) -> dict[str, Any]:
    modules = ["core_attn", "moe" if model.num_experts else "mlp"]
    settings: dict[str, dict[str, Any]] = {
        "none": {},
        "selective": {"recompute_granularity": "selective", "recompute_modules": modules},
        "full": {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1},
    }
    return settings[recompute]


def build_gpt(config: Config, megatron_config: TransformerConfig, spec: Any = None) -> GPTModel:
    """Return this rank's part of the GPT model, with initial weights that are the same in every layout.

    Args:
        config: The run's settings, for the vocabulary, the rotary embeddings and the seed.
        megatron_config: The result of `transformer_config`.
        spec: A Megatron layer spec to build from, in place of megafp4's layers.
    """
    gpt = GPTModel(
        megatron_config,
        spec or gpt_block_spec(megatron_config),
        vocab_size=config.model.vocab_size,
        max_sequence_length=config.data.sequence_length,
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
        position_embedding_type="rope",
        rotary_base=config.model.rope_base,
        rope_scaling=config.model.rope_scaling_factor is not None,
        rope_scaling_factor=config.model.rope_scaling_factor or 1.0,
        share_embeddings_and_output_weights=config.model.tie_embeddings,
    )
    initialize_weights(gpt, config.train.seed)
    return gpt


def wrap_for_training(gpt: GPTModel, device: torch.device, distributed_optimizer: bool) -> DistributedDataParallel:
    """Move `gpt` to `device`, and return it in Megatron's data-parallel wrapper, with float32 gradient buffers.

    With `distributed_optimizer`, each data-parallel rank gets only its share of the summed gradient.
    """
    module = gpt.to(device)
    if gpt.config.bf16:
        module = Float16Module(gpt.config, module)
    settings = DistributedDataParallelConfig(grad_reduce_in_fp32=True, use_distributed_optimizer=distributed_optimizer)
    return DistributedDataParallel(gpt.config, settings, module)
