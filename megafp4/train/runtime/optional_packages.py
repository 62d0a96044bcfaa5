"""Decides whether a run uses NVIDIA's apex and TransformerEngine, and says where its Adam and its norms come from."""

import importlib.util
import sys
from typing import Any

import torch

from megafp4.machine.apex import find_apex

_MAKERS = {"torch": "PyTorch", "apex": "NVIDIA apex", "transformer_engine": "TransformerEngine"}


def hide_unusable_apex() -> str | None:
    """Make `import apex` fail unless it is NVIDIA's and can run, and return why NVIDIA's was hidden, if it was.

    Call it before importing Megatron, which takes any package of that name for a working apex.
    """
    apex = find_apex()
    if apex is not None and apex.fused_adam and torch.cuda.is_available():
        return None
    sys.modules["apex"] = None  # type: ignore[assignment]
    if apex is None:
        return None
    return "it needs a GPU" if apex.fused_adam else "it was built without its CUDA extensions"


def hide_unusable_transformer_engine() -> str | None:
    """Make `import transformer_engine` fail if there is no GPU, and return that reason if it is installed.

    Call it before importing Megatron, which would use TransformerEngine's Adam and gradient norm on the CPU too.
    """
    if torch.cuda.is_available() or importlib.util.find_spec("transformer_engine") is None:
        return None
    sys.modules["transformer_engine"] = None  # type: ignore[assignment]
    return "it needs a GPU"


def describe_adam(optimizer: Any) -> str:
    """Return the class and the maker of the Adam inside Megatron's `optimizer`, as in "AdamW from PyTorch"."""
    adam = _describe(optimizer.chained_optimizers[0].optimizer)
    return f"{adam}, distributed" if optimizer.config.use_distributed_optimizer else adam


def describe_norms(gpt: Any) -> str:
    """Return the class and the maker of the norms in `gpt`, as in "RMSNorm from PyTorch"."""
    return _describe(gpt.decoder.layers[0].input_layernorm)


def _describe(instance: object) -> str:
    package = type(instance).__module__.partition(".")[0]
    return f"{type(instance).__name__} from {_MAKERS.get(package, package)}"
