"""A mixture-of-experts layer for any PyTorch model."""

from megafp4.moe.experts import SwiGLUExperts
from megafp4.moe.layer import MoELayer
from megafp4.moe.router import TopKRouter

__all__ = ["MoELayer", "SwiGLUExperts", "TopKRouter"]
