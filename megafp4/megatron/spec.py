"""Building Megatron-Core's GPT model from NVFP4 layers, and giving each layer its recipe."""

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
    """Chooses the classes from which `gpt_block_spec` builds a transformer layer.

    To keep your own attention or norms, subclass it and override `core_attention` or `layer_norm`.
    """

    def column_parallel_linear(self) -> type:
        """Return the class of the NVFP4 linear whose output features are sharded."""
        return ColumnParallelLinear

    def row_parallel_linear(self) -> type:
        """Return the class of the NVFP4 linear whose input features are sharded."""
        return RowParallelLinear

    def layer_norm(self, rms_norm: bool = False, for_qk: bool = False, **_: Any) -> type:
        """Choose the norm. The class given here reads its kind from the config, so only overrides need the arguments.

        Args:
            rms_norm: Whether the model uses RMSNorm instead of LayerNorm.
            for_qk: Whether this is the norm on each head's query and key.

        Returns:
            A class that builds apex's fused norm where that is built and there is a GPU, and PyTorch's otherwise.
        """
        return default_norm()

    def core_attention(self) -> type:
        """Return the class of the attention itself, which runs on PyTorch's `scaled_dot_product_attention`."""
        return CausalAttention

    def grouped_mlp_modules(self, *args: Any, **kwargs: Any) -> Any:
        """Return the class of the NVFP4 experts in the form that Megatron expects, whatever options it passes."""
        return compat.experts_for_spec(GroupedExperts)


def gpt_block_spec(config: TransformerConfig, provider: LocalSpecProvider | None = None) -> TransformerBlockSubmodules:
    """Describe a stack of transformer layers whose linears and experts can run in NVFP4.

    Build a `GPTModel` from the result, and then call `apply_recipe` on it.

    Args:
        config: The model's configuration: dense, or MoE with or without shared experts.
        provider: Chooses the class of each part. The default is an `NVFP4SpecProvider`.

    Returns:
        The `transformer_layer_spec` for a `GPTModel`, with this pipeline stage's layers and the final norm.

    Raises:
        ValueError: If `config` asks for something unsupported, such as latent attention or context parallelism.
    """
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
    """Name the linears of a Megatron model, and give each its part of a recipe. Every rank must call it.

    Args:
        model: This rank's part of a model that was built from `gpt_block_spec`. It is changed in place.
        recipe: How to quantize, and which layers to leave in high precision.
        fuse_main_grad: Whether weight gradients go straight into the buffers of Megatron's `DistributedDataParallel`.

    Returns:
        Whether each linear of every pipeline stage is in NVFP4, by names such as "decoder.layers.5.mlp.linear_fc1".

    Raises:
        ValueError: If the model has none of megafp4's linears, or if a pattern of the recipe matches no layer.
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
