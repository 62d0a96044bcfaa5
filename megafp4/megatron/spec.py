"""Plugs the NVFP4 layers into Megatron-Core's GPT model, and gives each its recipe."""

from typing import Any

import torch
from megatron.core.models.backends import LocalSpecProvider
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec, get_mlp_module_spec_for_backend
from megatron.core.transformer import TransformerConfig, TransformerLayer
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules, get_num_layers_to_build

from megafp4.megatron import compat
from megafp4.megatron.attention import CausalAttention
from megafp4.megatron.experts import GroupedExperts
from megafp4.megatron.linear import ColumnParallelLinear, RecipeLinear, RowParallelLinear
from megafp4.megatron.norm import default_norm
from megafp4.nn import LinearCore
from megafp4.parallel import gather_objects
from megafp4.recipe import Recipe


class NVFP4SpecProvider(LocalSpecProvider):
    """The classes that a transformer layer is built from. Subclass it to keep your own attention or norms."""

    def column_parallel_linear(self) -> type:
        return ColumnParallelLinear

    def row_parallel_linear(self) -> type:
        return RowParallelLinear

    def layer_norm(self, rms_norm: bool = False, for_qk: bool = False, **_: Any) -> type:
        return default_norm()

    def core_attention(self) -> type:
        return CausalAttention

    def grouped_mlp_modules(self, *args: Any, **kwargs: Any) -> Any:
        return compat.experts_for_spec(GroupedExperts)


def gpt_block_spec(config: TransformerConfig, provider: LocalSpecProvider | None = None) -> TransformerBlockSubmodules:
    """The `transformer_layer_spec` for a `GPTModel`: this pipeline stage's layers and the final norm."""
    if config.multi_latent_attention or config.moe_layer_freq != 1 or config.virtual_pipeline_model_parallel_size:
        raise ValueError("gpt_block_spec supports no latent attention, moe_layer_freq or virtual pipeline stages")
    if config.qk_l2_norm or config.experimental_attention_variant:
        raise ValueError("gpt_block_spec supports no qk_l2_norm or experimental_attention_variant")
    if config.context_parallel_size > 1:
        raise ValueError("context parallelism is not supported yet: set context_parallel_size=1")
    if config.moe_shared_expert_overlap:
        raise ValueError("NVFP4 shared experts do their own communication: set moe_shared_expert_overlap=False")
    compat.patch_router_without_transformer_engine()
    provider = provider or NVFP4SpecProvider()
    rms_norm = config.normalization == "RMSNorm"
    norm = provider.layer_norm(rms_norm=rms_norm)

    # The stock spec takes no provider, so its parts are replaced. Its checkpoint key names stay.
    layer = get_gpt_layer_local_spec(normalization=config.normalization)
    layer.submodules.input_layernorm = layer.submodules.pre_mlp_layernorm = norm
    layer.submodules.mlp = get_mlp_module_spec_for_backend(provider, num_experts=config.num_moe_experts)
    attention = layer.submodules.self_attention.submodules
    attention.linear_qkv = provider.column_parallel_linear()
    attention.core_attention = provider.core_attention()
    attention.linear_proj = provider.row_parallel_linear()
    if config.qk_layernorm:
        attention.q_layernorm = attention.k_layernorm = provider.layer_norm(rms_norm=rms_norm, for_qk=True)
    return TransformerBlockSubmodules(layer_specs=[layer] * get_num_layers_to_build(config), layer_norm=norm)


def apply_recipe(model: torch.nn.Module, recipe: Recipe, fuse_main_grad: bool = False) -> dict[str, bool]:
    """Name the model's linears and give each its part of `recipe`. Every rank must call it.

    With `fuse_main_grad`, weight gradients go straight into the buffers of Megatron's `DistributedDataParallel`.
    Returns, for the linears of all pipeline stages, whether each is in NVFP4.
    """
    local: dict[str, bool] = {}
    for layer in model.modules():
        if not isinstance(layer, TransformerLayer):
            continue
        # Module paths count layers from the start of the stage. Names key the noise, so they count from layer 0.
        index = layer.layer_number - 1
        for path, linear in layer.named_modules():
            if isinstance(linear, RecipeLinear):
                name = f"decoder.layers.{index}.{path}"
                layer_recipe = recipe.for_layer(name, index=index, depth=layer.config.num_layers)
                linear.core = LinearCore(name, layer_recipe, plan=linear.plan, fuse_main_grad=fuse_main_grad)
                local[name] = layer_recipe.enabled

    in_nvfp4 = {name: enabled for layers in gather_objects(local) for name, enabled in layers.items()}
    if not in_nvfp4:
        raise ValueError("the model has no NVFP4 layers: build it from megafp4.megatron.gpt_block_spec(config)")
    recipe.check_patterns(list(in_nvfp4))
    return in_nvfp4
