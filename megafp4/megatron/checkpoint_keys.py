"""The names under which a checkpoint stores a layer's norms."""

from megatron.core.transformer import TransformerConfig

# TransformerEngine fuses a norm into the linear after it, and stores its weight as that linear's.
_BEFORE_MLP = {"pre_mlp_layernorm.": "mlp.linear_fc1.layer_norm_"}
_BEFORE_QKV = {"input_layernorm.": "self_attention.linear_qkv.layer_norm_"}
_LATENT = {
    "self_attention.q_layernorm.": "self_attention.linear_q_up_proj.layer_norm_",
    "self_attention.kv_layernorm.": "self_attention.linear_kv_up_proj.layer_norm_",
}


def norm_keys(config: TransformerConfig, is_moe: bool) -> dict[str, str]:
    """Return a layer's `sharded_state_dict_keys_map`, from the prefixes of its norms to those in a checkpoint.

    These are TransformerEngine's names, with one exception. A model of only MoE layers with ordinary attention stores
    the norm before its experts as Megatron's local spec does, which is what megafp4's readers have always found there.
    """
    keeps_local_name = not config.multi_latent_attention and config.moe_layer_freq == 1
    attention = _LATENT if config.multi_latent_attention else _BEFORE_QKV
    return attention | (_BEFORE_MLP if keeps_local_name or not is_moe else {})
