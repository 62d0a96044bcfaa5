"""Keeping the secrets in the environment out of what is printed or saved."""

import os


def without_wandb_key(text: str) -> str:
    """Return `text` with the value of WANDB_API_KEY masked, so that it is safe to print."""
    key = os.environ.get("WANDB_API_KEY", "").strip()
    return text.replace(key, "[wandb key]") if key else text
