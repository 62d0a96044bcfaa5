"""Writes a run as a Hugging Face model: `megafp4 export RUN_DIR OUT_DIR`."""

from megafp4.export.checkpoint import export_checkpoint, find_checkpoint, forward_recipe
from megafp4.export.command import main, parse_options

__all__ = ["export_checkpoint", "find_checkpoint", "forward_recipe", "main", "parse_options"]
