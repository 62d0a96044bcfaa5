"""Starting from a Hugging Face model's weights. Each rank reads one matrix at a time, and keeps its shard."""

from typing import Any

import torch

from megafp4.megatron.initialize import fill_weights
from megafp4.train.config.schema import ModelConfig
from megafp4.train.model.hugging_face import hf_parts


def load_pretrained(gpt: Any, model: ModelConfig, source: str) -> None:
    """Fill this rank's part of `gpt`, whose sizes are `model`, from the Hugging Face name or folder `source`."""
    from megafp4.hf import Checkpoint

    checkpoint = Checkpoint(source)

    def whole(key: str, index: tuple[int, ...], shape: tuple[int, ...]) -> torch.Tensor:
        tensor = torch.empty(shape)
        for layer, rows in hf_parts(model, key, index).items():
            part = checkpoint.decoded(f"{layer}.weight")
            if part.shape != tensor[rows].shape:
                raise checkpoint.wrong_shape(layer, part.shape, tensor[rows].shape)
            tensor[rows] = part.float()
        return tensor

    fill_weights(gpt, whole)
