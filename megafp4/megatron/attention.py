"""Attention on PyTorch's fused kernels. Megatron's own, without TransformerEngine, is quadratic in memory."""

import contextlib
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.enums import AttnMaskType

from megafp4.clock import is_capturing
from megafp4.megatron.attention_kernels import (
    attention,
    attention_by_document,
    can_pack,
    document_attention,
    packed_attention,
    refuse_capture,
)
from megafp4.megatron.context_parallel import heads_to_tokens, tokens_to_heads
from megafp4.megatron.documents import DocumentLengths, DocumentParams, lengths_in_mask, packed_lengths
from megafp4.parallel import Group, size_of

# DeepSeek's query and value sizes. On sm_100, cuDNN's kernel takes no other head above 128.
_LATENT_SIZES = 192, 128


class CausalAttention(torch.nn.Module):
    """Megatron's core attention on `scaled_dot_product_attention`: causal, within documents, and context-parallel.

    Args:
        config: The model's configuration.
        attn_mask_type: It must be causal.
        softmax_scale: The factor on the attention scores. None means one over the square root of a query's size.
        pg_collection: Megatron's collection of process groups. None means its global ones.

    Attributes:
        recomputes: Whether to save only the inputs, in a way that the compiler can follow. It takes no dropout.
    """

    recomputes = False

    def __init__(
        self,
        config: TransformerConfig,
        attn_mask_type: AttnMaskType,
        softmax_scale: float | None = None,
        pg_collection: Any = None,
        **_: Any,
    ) -> None:
        super().__init__()
        if attn_mask_type != AttnMaskType.causal or config.window_size or config.softmax_type != "vanilla":
            raise ValueError("CausalAttention supports a causal mask only, with no window and the plain softmax")
        tp, cp = config.tensor_model_parallel_size, config.context_parallel_size
        if config.num_attention_heads % (tp * cp):
            raise ValueError(
                f"context parallelism splits the heads, so num_attention_heads={config.num_attention_heads} must be a "
                f"multiple of tensor_model_parallel_size × context_parallel_size = {tp} × {cp}"
            )
        self.config = config
        self.softmax_scale = softmax_scale
        self._has_cudnn = torch.cuda.is_available() and torch.cuda.get_device_capability()[0] in (9, 10)
        self.cp_group: Group = None
        if cp > 1:
            self.cp_group = pg_collection.cp if pg_collection else parallel_state.get_context_parallel_group()
            if size_of(self.cp_group) != cp:
                raise ValueError(
                    f"context_parallel_size={cp}, but its process group has {size_of(self.cp_group)} ranks"
                )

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
        """Return the attention's output, [sequence, batch, heads * value size].

        Under context parallelism, "sequence" is this rank's tokens. In Megatron's THD format, there is no batch axis.

        Args:
            query: The queries, [sequence, batch, heads, head size].
            key: The keys, [sequence, batch, query groups, head size].
            value: The values, [sequence, batch, query groups, value size].
            attention_mask: True where attention is forbidden, [batch or 1, 1, sequence, whole sequence], or None.
                Later positions are forbidden in either case.
            attn_mask_type: Ignored, since the mask is always causal.
            attention_bias: It must be None.
            packed_seq_params: The documents, from `document_params` or in Megatron's THD format, or None.
        """
        if attention_bias is not None or len(query) != len(key):
            raise ValueError("CausalAttention supports no attention bias or key-value cache")
        is_thd = query.dim() == 3
        if is_thd:
            query, key, value = query[:, None], key[:, None], value[:, None]
        ranks = size_of(self.cp_group)
        length = len(query) * ranks
        documents = self._documents(attention_mask, packed_seq_params, query.shape[1], length, query.device)
        spans = documents[0] if is_thd and documents else (length,)

        if ranks > 1:
            query, key, value = tokens_to_heads((query, key, value), spans, self.cp_group)
        context = self._attend(query, key, value, documents, attention_mask)
        if ranks > 1:
            context = heads_to_tokens(context, spans, self.cp_group)
        return context[:, 0].flatten(1) if is_thd else context.flatten(2)

    def _documents(self, mask: torch.Tensor | None, params: Any, batch: int, length: int, device: torch.device) -> Any:
        """Return each sequence's documents, or None if only the caller's `mask` can say what is forbidden.

        They are `DocumentLengths`. Under the compiler, `document_params` give their positions instead.
        """
        whole = ((length,),) * batch
        in_mask: DocumentLengths | None = whole
        if mask is not None:
            # Reading a mask takes the host, which a graph does not have.
            in_graph = torch.compiler.is_compiling() or is_capturing(device)
            if in_graph and (params is not None or self.cp_group is not None):
                raise ValueError("a compiled or captured pass cannot find the documents in attention_mask: pass None")
            in_mask = None if in_graph else lengths_in_mask(mask, self.cp_group, self)
        if params is None:
            if in_mask is None and self.cp_group is not None:
                raise ValueError("under context parallelism, attention_mask may only be causal or separate documents")
            return in_mask * batch if in_mask and len(in_mask) == 1 else in_mask

        if not torch.compiler.is_compiling():
            refuse_capture(device)
        elif isinstance(params, DocumentParams) and params.positions is not None:
            has_dropout = self.config.attention_dropout and self.training
            if params.positions.shape == (batch, length) and not has_dropout:
                return params.positions
        documents = params.lengths if isinstance(params, DocumentParams) else (packed_lengths(params, length),)
        if len(documents) != batch or sum(documents[0]) != length:
            raise ValueError(
                f"packed_seq_params describes {len(documents)} sequences of {sum(documents[0])} tokens, but attention "
                f"got {batch} of {length} over all context-parallel ranks"
            )
        if in_mask is None or (in_mask != documents and any(len(row) > 1 for row in in_mask)):
            raise ValueError("attention_mask and packed_seq_params disagree: pass attention_mask=None")
        return documents

    def _attend(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        documents: DocumentLengths | torch.Tensor | None,
        mask: torch.Tensor | None,
    ) -> torch.Tensor:
        """Return [sequence, batch, heads, value size] for whole sequences. `mask` counts only without `documents`."""
        value_size = value.shape[3]
        options = {
            "dropout_p": self.config.attention_dropout if self.training else 0.0,
            "scale": self.softmax_scale,
        }
        is_whole = isinstance(documents, tuple) and all(len(lengths) == 1 for lengths in documents)
        suits_cudnn = self._has_cudnn and is_whole and can_pack(query) and (query.shape[3], value_size) == _LATENT_SIZES
        if value_size != query.shape[3] and not suits_cudnn:
            # Flash attention takes one size for all three. Zeros change neither the scores nor the other features.
            options["scale"] = self.softmax_scale or query.shape[3] ** -0.5
            size = max(value_size, query.shape[3])
            query, key, value = (
                F.pad(t, (0, size - t.shape[3])) if t.shape[3] < size else t for t in (query, key, value)
            )
        if query.is_cuda and query.dtype == torch.float32 and (repeats := query.shape[2] // key.shape[2]) > 1:
            # A GPU's only fused kernel for float32 does not take grouped queries.
            key, value = key.repeat_interleave(repeats, dim=2), value.repeat_interleave(repeats, dim=2)

        with contextlib.ExitStack() as stack:
            # Each rank's heads need their own dropout. Sequence parallelism has switched generators already.
            if options["dropout_p"] and not self.config.sequence_parallel:
                stack.enter_context(tensor_parallel.get_cuda_rng_tracker().fork())
            if documents is None:
                assert mask is not None
                allowed = (~mask).expand(*mask.shape[:-2], len(query), len(key)).tril()
                return attention(query, key, value, attn_mask=allowed, **options)[..., :value_size]
            if isinstance(documents, torch.Tensor) and can_pack(query) and not self.recomputes:
                return packed_attention(query, key, value, documents, options["scale"])[0][..., :value_size]
            if isinstance(documents, torch.Tensor):
                return document_attention(query, key, value, documents, options["scale"])[..., :value_size]
            if self.recomputes and is_whole:
                return document_attention(query, key, value, None, options["scale"])[..., :value_size]
            return attention_by_document(query, key, value, documents, **options)[..., :value_size]
