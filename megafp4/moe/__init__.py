"""A mixture-of-experts layer for any PyTorch model."""

from megafp4.moe.experts import SwiGLUExperts
from megafp4.moe.layer import MoELayer
from megafp4.moe.router import TopKRouter, update_expert_biases

__all__ = ["MoELayer", "SwiGLUExperts", "TopKRouter", "update_expert_biases"]
