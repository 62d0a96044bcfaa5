"""What a transformers model's layers are called in its files, where experts are stored one by one."""

import re

# Activation checkpointing and torch.compile wrap modules under these names.
_WRAPPERS = re.compile(r"\b(_checkpoint_wrapped_module|_orig_mod)\.|\.(_checkpoint_wrapped_module|_orig_mod)$")
_EXPERT_PARTS = ("gate_proj", "up_proj", "down_proj")
_MIXTRAL_PARTS = ("w1", "w3", "w2")


def unwrapped(name: str) -> str:
    return _WRAPPERS.sub("", name)


def stored_name(model_type: str, name: str) -> str:
    name = unwrapped(name)
    return name.replace(".mlp.", ".block_sparse_moe.") if model_type == "mixtral" else name


def expert_layers(model_type: str, experts: str, index: int, weight: str) -> list[str]:
    """The stored layers that one expert's `weight`, "gate_up_proj" or "down_proj", stacks."""
    parts = _MIXTRAL_PARTS if model_type == "mixtral" else _EXPERT_PARTS
    chosen = parts[:2] if weight == "gate_up_proj" else parts[2:]
    return [stored_name(model_type, f"{experts}.{index}.{part}") for part in chosen]
