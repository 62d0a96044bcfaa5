"""PyTorch's and apex's norms under sequence parallelism. Megatron's wrappers refuse that, or refuse RMSNorm."""

from typing import Any

import torch
from megatron.core.transformer import TransformerConfig

from megafp4.machine.apex import find_apex


class TorchNorm:
    """Builds PyTorch's norms. It is a class and not a function, because Megatron calls only classes in a spec."""

    def __new__(cls, config: TransformerConfig, hidden_size: int, eps: float = 1e-5, **_: Any) -> Any:
        """Return the norm that `config.normalization` names, over `hidden_size` features and with epsilon `eps`."""
        if config.layernorm_zero_centered_gamma:
            raise ValueError("these norms do not support layernorm_zero_centered_gamma: give the provider your own")
        device = None if config.use_cpu_initialization else torch.cuda.current_device()
        norm = cls.classes()[config.normalization](hidden_size, eps=eps).to(device=device, dtype=config.params_dtype)
        for parameter in norm.parameters():
            # Each rank sees a part of the sequence. This mark has Megatron sum the gradient over those ranks.
            parameter.sequence_parallel = config.sequence_parallel
        return norm

    @staticmethod
    def classes() -> dict[str, type]:
        """Return the class to build for each value of `config.normalization`."""
        return {"RMSNorm": torch.nn.RMSNorm, "LayerNorm": torch.nn.LayerNorm}


class ApexNorm(TorchNorm):
    """Builds the fused norms of NVIDIA's apex, which have the same parameters and checkpoint keys as PyTorch's."""

    @staticmethod
    def classes() -> dict[str, type]:
        """Import apex, and return its fused class for each value of `config.normalization`."""
        from apex.normalization import FusedLayerNorm, FusedRMSNorm

        return {"RMSNorm": FusedRMSNorm, "LayerNorm": FusedLayerNorm}


def default_norm() -> type:
    """Return `ApexNorm` if apex's fused norms are built and there is a GPU, and `TorchNorm` otherwise."""
    apex = find_apex()
    return ApexNorm if apex is not None and apex.fused_norms and torch.cuda.is_available() else TorchNorm
