"""Refuses the options of a Megatron config that megafp4's layers would not honour."""

import torch.distributed as dist
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.dot_product_attention import DotProductAttention


def refuse_unsupported(config: TransformerConfig, core_attention: type) -> None:
    """Raise `ValueError` if `config` asks for what a model with our linears and this `core_attention` would not do."""
    if config.qk_l2_norm or config.experimental_attention_variant:
        raise ValueError("gpt_block_spec supports no qk_l2_norm or experimental_attention_variant")
    if config.context_parallel_size > 1 and core_attention is DotProductAttention:
        raise ValueError("Megatron's DotProductAttention has no context parallelism: set context_parallel_size=1")
    if config.moe_shared_expert_overlap:
        raise ValueError("NVFP4 shared experts do their own communication: set moe_shared_expert_overlap=False")
    on_gloo = dist.is_initialized() and dist.get_backend() == "gloo"
    if (
        on_gloo
        and config.virtual_pipeline_model_parallel_size
        and (config.batch_p2p_comm or not config.overlap_p2p_comm)
    ):
        raise ValueError(
            "on gloo, virtual pipeline stages would get each other's tensors: set overlap_p2p_comm=True and "
            "batch_p2p_comm=False"
        )
