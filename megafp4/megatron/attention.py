"""Attention on PyTorch's fused kernels. Megatron's own, without TransformerEngine, is quadratic in memory."""

import contextlib
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.enums import AttnMaskType


class CausalAttention(torch.nn.Module):
    """Megatron's core attention on `scaled_dot_product_attention`: causal, and with grouped queries.

    Args:
        config: The model's configuration.
        attn_mask_type: It must be causal.
        softmax_scale: The factor on the attention scores. None means one over the square root of a head's size.
    """

    def __init__(
        self, config: TransformerConfig, attn_mask_type: AttnMaskType, softmax_scale: float | None = None, **_: Any
    ) -> None:
        super().__init__()
        if config.context_parallel_size > 1:
            raise ValueError("context parallelism is not supported: set context_parallel_size=1")
        if attn_mask_type != AttnMaskType.causal or config.window_size or config.softmax_type != "vanilla":
            raise ValueError("CausalAttention supports a causal mask only, with no window and the plain softmax")
        self.config = config
        self.softmax_scale = softmax_scale

    def forward(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attention_mask: torch.Tensor | None,
        attn_mask_type: AttnMaskType | None = None,
        attention_bias: torch.Tensor | None = None,
        packed_seq_params: Any = None,
    ) -> torch.Tensor:
        """Return the attention's output, [sequence, batch, heads * head size].

        Args:
            query: The queries, [sequence, batch, heads, head size].
            key: The keys, [sequence, batch, query groups, head size].
            value: The values, with the shape of `key`.
            attention_mask: True where attention is forbidden, [batch or 1, 1, sequence, sequence], or None. Later
                positions are forbidden in either case.
            attn_mask_type: Ignored, since the mask is always causal.
            attention_bias: It must be None.
            packed_seq_params: It must be None.
        """
        if attention_bias is not None or packed_seq_params is not None or len(query) != len(key):
            raise ValueError("CausalAttention supports no attention bias, packed sequences or key-value cache")
        # Megatron's mask is True where attention is forbidden. It can forbid more than the future.
        allowed = None if attention_mask is None else (~attention_mask).tril()
        dropout = self.config.attention_dropout if self.training else 0.0
        # Each rank's heads need their own dropout. Sequence parallelism has switched generators already.
        needs_own_generator = dropout > 0 and not self.config.sequence_parallel
        with tensor_parallel.get_cuda_rng_tracker().fork() if needs_own_generator else contextlib.nullcontext():
            context = F.scaled_dot_product_attention(
                query.permute(1, 2, 0, 3),
                key.permute(1, 2, 0, 3),
                value.permute(1, 2, 0, 3),
                attn_mask=allowed,
                dropout_p=dropout,
                is_causal=allowed is None,
                scale=self.softmax_scale,
                enable_gqa=query.shape[2] != key.shape[2],
            )
        return context.permute(2, 0, 1, 3).flatten(2)
