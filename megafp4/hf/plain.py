"""Loading a Hugging Face model that is not quantized."""

import os
from typing import Any

import torch
import transformers

from megafp4.hf.reader import Checkpoint


def load_in_high_precision(source: str | os.PathLike[str], dtype: torch.dtype | None = None) -> Any:
    """Return the language model in the folder or under the name `source`, in `dtype` or as it is stored.

    One that is quantized, or that lacks a weight, raises `ValueError`. A folder's own code is never run.
    """
    checkpoint = Checkpoint(source)
    if checkpoint.format is not None:
        raise ValueError(f"{source} is in NVFP4 already, and this needs the model in high precision")
    checkpoint.verify()
    loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(
        checkpoint.folder, dtype=dtype or "auto", trust_remote_code=False, output_loading_info=True
    )
    model, report = loaded
    if report["missing_keys"]:  # transformers would fill them with random values
        raise ValueError(f"{source} has no tensor {min(report['missing_keys'])}")
    return model.eval()
