"""PyTorch's norms under sequence parallelism, which Megatron's wrapper for them refuses."""

from typing import Any

import torch
from megatron.core.transformer import TransformerConfig


class TorchNorm:
    """Builds the norm that `config.normalization` names. A class, because Megatron calls only classes in a spec."""

    def __new__(cls, config: TransformerConfig, hidden_size: int, eps: float = 1e-5, **_: Any) -> Any:
        if config.layernorm_zero_centered_gamma:
            raise ValueError("PyTorch's norms do not support layernorm_zero_centered_gamma")
        norm_class = {"RMSNorm": torch.nn.RMSNorm, "LayerNorm": torch.nn.LayerNorm}[config.normalization]
        device = None if config.use_cpu_initialization else torch.cuda.current_device()
        norm = norm_class(hidden_size, eps=eps, device=device, dtype=config.params_dtype)
        for parameter in norm.parameters():
            # Each rank sees a part of the sequence. This mark has Megatron sum the gradient over those ranks.
            parameter.sequence_parallel = config.sequence_parallel
        return norm
