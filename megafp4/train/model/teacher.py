"""Distillation: the pretrained model in high precision, whose predictions the NVFP4 one learns to match."""

from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.tensor_parallel import reduce_from_tensor_model_parallel_region
from megatron.core.transformer import TransformerConfig

from megafp4.megatron import apply_recipe
from megafp4.recipe import Recipe
from megafp4.train.config.schema import Config
from megafp4.train.model.building import build_chunks, in_precision
from megafp4.train.model.pretrained import load_pretrained
from megafp4.train.runtime.chores import unhurried


class Teacher:
    """A frozen copy of `train.from_pretrained`, in the same layout as the model that learns from it.

    Its pipeline stops at the hidden state, since a whole batch's logits would be far larger.

    Attributes:
        models: This rank's chunks, for Megatron's schedule.
        share: The KL divergence's share of the loss. The rest is the labels' cross-entropy.
    """

    def __init__(self, config: Config, megatron_config: TransformerConfig, device: torch.device) -> None:
        assert config.train.from_pretrained is not None
        chunks: Any = build_chunks(config, megatron_config, draw_weights=False)
        with unhurried():
            load_pretrained(chunks, config.model, config.train.from_pretrained)
        apply_recipe(chunks, Recipe())
        self.models = [in_precision(chunk) for chunk in chunks.to(device).requires_grad_(False).eval()]
        self.share = config.train.distillation
        self._dtype, last = megatron_config.params_dtype, chunks[-1]
        if last.post_process:
            self._output_layer, self._output_weight = last.output_layer, last.output_layer.weight
            if last.share_embeddings_and_output_weights:
                self._output_weight = last.shared_embedding_or_output_weight()
            last.post_process = False

    def token_losses(self, logits: torch.Tensor, labels: torch.Tensor, hidden: torch.Tensor) -> torch.Tensor:
        """Return each token's loss, [sequences, length].

        Args:
            logits: The student's, for this rank's part of the vocabulary, [sequences, length, vocabulary / tp].
            labels: The token that follows each, [sequences, length].
            hidden: What `models` gave for the same tokens.
        """
        with torch.no_grad():
            taught = self._output_layer(hidden.to(self._dtype), weight=self._output_weight)[0].transpose(0, 1)
            target = _log_softmax(taught.float())
            # The labels' cross-entropy is that with a target of one token, so the two targets can be added.
            weights = self.share * target.exp()
            entropy = -reduce_from_tensor_model_parallel_region((weights * target).sum(-1))
            own_labels = labels[..., None] - parallel_state.get_tensor_model_parallel_rank() * logits.shape[-1]
            is_own = (own_labels >= 0) & (own_labels < logits.shape[-1])
            weights.scatter_add_(-1, own_labels * is_own, is_own * (1.0 - self.share))
        # As the weights add up to 1, this is the cross-entropy. Each sum over ranks passes its gradient on unchanged.
        shifted, log_total = _shifted_and_log_total(logits.float())
        return log_total - reduce_from_tensor_model_parallel_region((weights * shifted).sum(-1)) - entropy


def _shifted_and_log_total(logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return `logits` less their largest over all tensor-parallel ranks, and the log of the sum of their `exp`."""
    largest = logits.detach().amax(-1, keepdim=True)
    torch.distributed.all_reduce(
        largest, torch.distributed.ReduceOp.MAX, parallel_state.get_tensor_model_parallel_group()
    )
    shifted = logits - largest
    return shifted, reduce_from_tensor_model_parallel_region(shifted.exp().sum(-1)).log()


def _log_softmax(logits: torch.Tensor) -> torch.Tensor:
    shifted, log_total = _shifted_and_log_total(logits)
    return shifted - log_total[..., None]
