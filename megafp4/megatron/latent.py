"""Megatron's multi-head latent attention, as in DeepSeek-V3, with its down projections in NVFP4 too."""

from typing import Any

import torch
from megatron.core.tensor_parallel.mappings import all_to_all_sp2hp
from megatron.core.transformer import MLATransformerConfig
from megatron.core.transformer.multi_latent_attention import MLASelfAttention

from megafp4.megatron import compat
from megafp4.megatron.context_parallel import own_places
from megafp4.megatron.documents import DocumentParams
from megafp4.megatron.linear import RowParallelLinear
from megafp4.parallel import sum_gradient


class DownProjection(RowParallelLinear):
    """A linear from the hidden state to a latent one, sharded along its input features.

    Sharding its few output features would cut blocks of 16 (DeepSeek-V3's 576 over 8 ranks), and a copy on each rank
    would quantize differently in each layout.

    Args:
        latent_size: The number of output features that go on to a norm and an up projection.
        rotary_size: The number of output features after those, which all heads share as a part of their keys.
        config: The model's configuration.
        tp_group: The tensor-parallel ranks.
    """

    def __init__(self, latent_size: int, rotary_size: int, config: MLATransformerConfig, tp_group: Any) -> None:
        super().__init__(
            config.hidden_size,
            latent_size + rotary_size,
            config=config,
            init_method=config.init_method,
            bias=False,
            input_is_parallel=config.sequence_parallel,
            skip_bias_add=False,
            tp_group=tp_group,
        )
        self.sizes = [latent_size, rotary_size]

    def forward(self, input_: torch.Tensor) -> tuple[torch.Tensor, None]:
        """Return all output features for the tokens of `input_`, [sequence, batch, hidden], and None for a bias."""
        ranks = self.tp_group.size()
        if self.sequence_parallel:
            input_ = all_to_all_sp2hp(input_, group=self.tp_group).unflatten(0, (len(input_) * ranks, -1))
        output, _ = super().forward(input_)
        if ranks > 1 and not self.sequence_parallel and self.sizes[1]:
            # Each rank's heads add to the shared key's gradient, which Megatron sums under sequence parallelism only.
            latent, rotary = output.split(self.sizes, -1)
            output = torch.cat([latent, sum_gradient(rotary, self.tp_group)], -1)
        return output, None


class LatentAttention(MLASelfAttention):
    """Megatron's `MLASelfAttention`, with the same arguments and checkpoint keys, and with `DownProjection`s."""

    def __init__(self, config: MLATransformerConfig, *args: Any, **kwargs: Any) -> None:
        with compat.building_latent_attention():
            super().__init__(config, *args, **kwargs)
        compat.mend_latent_forward()
        # Megatron builds only down projections of its own exact classes, so they are replaced afterwards.
        self.linear_kv_down_proj = DownProjection(
            config.kv_lora_rank, config.qk_pos_emb_head_dim, config, self.tp_group
        )
        if config.q_lora_rank is not None:
            self.linear_q_down_proj = DownProjection(config.q_lora_rank, 0, config, self.tp_group)
            # Megatron sums the gradient of any "q_layernorm" over the ranks, but here each has all of it.
            for parameter in self.q_layernorm.parameters() if not config.sequence_parallel else ():
                parameter.average_gradients_across_tp_domain = True
        if config.context_parallel_size > 1:
            # Megatron picks a rank's angles by an index from the host, which a compiled layer copies at every call.
            self.rotary_pos_emb.cp_group = None
            self.rotary_pos_emb.register_forward_hook(self._keep_own_angles, with_kwargs=True)

    def _keep_own_angles(self, _: Any, args: Any, kwargs: dict[str, Any], output: Any) -> Any:
        if kwargs.get("packed_seq"):
            return output
        angles = output[0] if isinstance(output, tuple) else output  # YaRN also gives a scale
        angles = angles[own_places(len(angles), self.pg_collection.cp, angles.device)]
        return (angles, *output[1:]) if isinstance(output, tuple) else angles

    def get_query_key_value_tensors(
        self,
        hidden_states: torch.Tensor,
        key_value_states: Any = None,
        position_ids: Any = None,
        packed_seq_params: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """Return what Megatron's method does, which takes any `packed_seq_params` to mean there is no batch axis."""
        params = None if isinstance(packed_seq_params, DocumentParams) else packed_seq_params
        return super().get_query_key_value_tensors(
            hidden_states, key_value_states, position_ids, params, *args, **kwargs
        )
