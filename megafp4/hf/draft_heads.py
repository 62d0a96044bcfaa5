"""Multi-token prediction heads, which transformers does not load and servers draft tokens with."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import huggingface_hub
import torch

from megafp4.hf.checksums import CheckedFile
from megafp4.hf.reader import Checkpoint, read_json
from megafp4.hf.writer import INDEX, Writer


def is_draft_head(name: str, config: Mapping[str, Any]) -> bool:
    """Return whether the stored tensor `name` belongs to such a head, in a model with this config.json."""
    # DeepSeek and GLM number theirs on from the decoder's layers.
    block = re.match(r"model\.(?:language_model\.)?layers\.(\d+)\.", name)
    depth = (config.get("text_config") or config).get("num_hidden_layers", math.inf)
    return bool(re.search(r"(^|\.)mtp[._]", name) or (block and int(block[1]) >= depth))


def _source_folder(model: Any) -> Path | None:
    """Return the folder that `model` was loaded from, if it is on this machine."""
    config: Any = Path(model.name_or_path, "config.json").expanduser()
    if not config.is_file() and re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", model.name_or_path):
        revision = getattr(model.config, "_commit_hash", None)
        config = huggingface_hub.try_to_load_from_cache(model.name_or_path, "config.json", revision=revision)
    return Path(config).parent if model.name_or_path and isinstance(config, str | Path) else None


def _stored_heads(folder: Path) -> Iterator[tuple[str, torch.Tensor]]:
    config = read_json(folder / "config.json")
    indexed = (folder / INDEX).exists() and set(read_json(folder / INDEX)["weight_map"].values())
    files = [CheckedFile(path) for path in sorted(folder.glob("*.safetensors")) if not indexed or path.name in indexed]
    heads = [(name, file) for file in files for name in file.names if is_draft_head(name, config)]
    if heads and config.get("quantization_config"):
        checkpoint = Checkpoint(folder)
        yield from ((name, checkpoint.decoded(name)) for name in checkpoint if is_draft_head(name, config))
    else:
        yield from ((name, file.read(name)) for name, file in heads)


def carry_draft_heads(model: Any, config: Mapping[str, Any], writer: Writer) -> None:
    """Give `writer` the heads that lie where `model` came from, in high precision. `config` is the export's."""
    if (folder := _source_folder(model)) is None or not (folder / "config.json").is_file():
        return
    try:
        for name, tensor in _stored_heads(folder):
            if name not in writer.names and is_draft_head(name, config):
                writer.add_tensor(name, tensor)
                writer.ignored += [name.rpartition(".")[0]] * (tensor.dim() > 1)
    except ValueError as error:
        raise ValueError(
            f"cannot carry over the multi-token prediction tensors of the model's source: {error}. To export without "
            "them, set model.name_or_path = '' and pass tokenizer="
        ) from None
