"""Opens whatever a user names as a model: a run, a checkpoint, an export, or a plain Hugging Face model."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from megafp4 import export, hf
from megafp4.hf.plain import load_in_high_precision
from megafp4.hf.tokenizer import load_tokenizer
from megafp4.machine.gpus import usable_gpus
from megafp4.train.checkpoint.manifest import MANIFEST, Manifest, read_manifest

HELP = "a run folder or a checkpoint, an export, or a Hugging Face model's folder or name"


class OpenModel(NamedTuple):
    """A model that is ready to run.

    Attributes:
        model: The transformers model, on the first GPU in bfloat16 or else on the CPU in float32.
        tokenizer: Its transformers tokenizer.
        precision: "W4A4", "W4A16" or "high precision".
        manifest: The checkpoint's manifest, if it came from a run.
    """

    model: Any
    tokenizer: Any
    precision: str
    manifest: Manifest | None = None


@contextlib.contextmanager
def open_model(source: str, tokenizer: str | None = None) -> Iterator[OpenModel]:
    """Give the model `source`, with the `tokenizer` of that name or else its own.

    A run is exported to a temporary folder first, so that it computes what a server would.
    """
    path = Path(source).expanduser()
    if not (path / MANIFEST).exists() and not (path / "checkpoints").is_dir() and not (path / "metrics.jsonl").exists():
        yield _load(source, tokenizer)
        return
    checkpoint = export.find_checkpoint(path)
    manifest = read_manifest(checkpoint)
    recipe = export.forward_recipe(manifest, None)
    flags = ["--format=float"] if recipe.weight is None else ["--weights-only"] * (recipe.input is None)
    flags += [f"--tokenizer={tokenizer}"] if tokenizer else []
    with tempfile.TemporaryDirectory() as folder:
        export.export_checkpoint(export.parse_options([str(checkpoint), f"{folder}/export", *flags]))
        yield _load(f"{folder}/export", None)._replace(manifest=manifest)


def _load(source: str, tokenizer: str | None) -> OpenModel:
    device, dtype = ("cuda", torch.bfloat16) if usable_gpus() else ("cpu", torch.float32)
    if hf.Checkpoint(source).format is None:
        model, precision = load_in_high_precision(source, dtype), "high precision"
    else:
        model = hf.load(source, dtype)
        layers = [module for module in model.modules() if isinstance(module, hf.PackedLinear)]
        precision = "W4A4" if any(layer.input_amax is not None for layer in layers) else "W4A16"
    return OpenModel(model.to(device), load_tokenizer(tokenizer or source), precision)
