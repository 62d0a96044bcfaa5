"""The names that a transformers model's layers have in its files, where experts are stored one by one."""

import re

# Activation checkpointing and torch.compile wrap modules under these names.
_WRAPPERS = re.compile(r"\b(_checkpoint_wrapped_module|_orig_mod)\.|\.(_checkpoint_wrapped_module|_orig_mod)$")
_EXPERT_PARTS = ("gate_proj", "up_proj", "down_proj")
_MIXTRAL_PARTS = ("w1", "w3", "w2")


def unwrapped(name: str) -> str:
    """Return the module path `name` without the parts that activation checkpointing and `torch.compile` insert."""
    return _WRAPPERS.sub("", name)


def stored_name(model_type: str, name: str) -> str:
    """Return what the files of a `model_type` model call the module or tensor whose path in memory is `name`."""
    name = unwrapped(name)
    return name.replace(".mlp.", ".block_sparse_moe.") if model_type == "mixtral" else name


def expert_layers(model_type: str, experts: str, index: int, weight: str) -> list[str]:
    """Return the stored names of the linears that one expert's part of a fused weight is made of.

    `experts` is the path of the experts' module, and `index` is the expert's number. `weight` is "gate_up_proj", which
    gives two names, or "down_proj", which gives one.
    """
    parts = _MIXTRAL_PARTS if model_type == "mixtral" else _EXPERT_PARTS
    chosen = parts[:2] if weight == "gate_up_proj" else parts[2:]
    return [stored_name(model_type, f"{experts}.{index}.{part}") for part in chosen]
