"""What a checkpoint says of itself, in megafp4.json."""

import dataclasses
import json
import re
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megafp4.train.config.schema import added_settings

FORMAT_VERSION = 3
_READABLE_VERSIONS = (1, 2, 3)
MANIFEST = "megafp4.json"


class DamagedCheckpoint(ValueError):
    """The error for a checkpoint at `path` whose files are missing or changed, as `reason` describes."""

    def __init__(self, path: Path, reason: object) -> None:
        super().__init__(f"{path} is damaged: {reason}")
        self.path, self.reason = path, str(reason)

    def __reduce__(self) -> Any:
        return DamagedCheckpoint, (self.path, self.reason)


@dataclass
class TrainingState:
    """Where a run stands.

    Attributes:
        seed: The run's seed, which chooses its data order and its rounding noise.
        step: The last finished step, counted from 1.
        sequences: How many sequences have been trained on, which is the position in the data.
        updates: The steps that were not skipped, which is Adam's step count.
        data_fingerprint: A checksum of the corpora, which shows when the data has changed.
        files_checksum: A checksum of the corpora's files, which shows smaller changes too; or 0 if it is unknown.
    """

    seed: int
    step: int = 0
    sequences: int = 0
    updates: int = 0
    data_fingerprint: int = 0
    files_checksum: int = 0


@dataclass
class Manifest:
    """The contents of a checkpoint's megafp4.json: all that resuming and exporting need beside the tensors.

    Attributes:
        progress: Where the run stood.
        dtype: The name of the weights' type.
        settings: The run's settings, by section. Older checkpoints have only `model`, `recipe`, `data` and `parallel`.
        tokenizer: A Hugging Face name or folder, "bytes", or None if it is unknown.
        input_amaxes: The largest absolute input that each NVFP4 linear has recorded, by layer name.
        files: The size and the CRC-32 of each other file in the checkpoint, by name.
    """

    progress: TrainingState
    dtype: str
    settings: dict[str, Any]
    tokenizer: str | None
    input_amaxes: dict[str, float]
    files: dict[str, list[int]]

    def write(self, folder: Path) -> None:
        """Write megafp4.json into the checkpoint `folder`, with the format's version and a checksum of its own."""
        content = dataclasses.asdict(self)
        content = {"format_version": FORMAT_VERSION, **content.pop("progress"), **content}
        (folder / MANIFEST).write_text(json.dumps(content | {"checksum": _checksum(content)}, indent=1) + "\n")


def read_manifest(folder: Path) -> Manifest:
    """Return the manifest of the checkpoint `folder`.

    A missing or changed one raises `DamagedCheckpoint`, and one of another format version raises `ValueError`.
    """
    try:
        content = json.loads((folder / MANIFEST).read_bytes())
        version = content["format_version"]
        # Before the version, which damage can change too.
        if ("checksum" in content or version in _READABLE_VERSIONS) and content.pop("checksum") != _checksum(content):
            raise ValueError("its checksum is wrong")
        if version == 1:
            # It measured the input of the experts' second linear after the router's weight, where no server does.
            amaxes = dict(content["input_amaxes"]).items()
            content["input_amaxes"] = {name: amax for name, amax in amaxes if not name.endswith(".experts.linear_fc2")}
        if version in _READABLE_VERSIONS:
            # Versions 1 and 2 lack these settings, and were trained as their defaults say.
            for key, default in added_settings().items():
                section, name = key.split(".")
                content["settings"].get(section, {}).setdefault(name, default)
            content.setdefault("files_checksum", 0)
            progress = TrainingState(
                **{field.name: int(content[field.name]) for field in dataclasses.fields(TrainingState)}
            )
            return Manifest(progress, *(content[field.name] for field in dataclasses.fields(Manifest)[1:]))
    except FileNotFoundError:
        raise DamagedCheckpoint(folder, f"{MANIFEST} is missing") from None
    except (ValueError, KeyError, TypeError) as error:
        raise DamagedCheckpoint(folder, f"{MANIFEST}: {'no ' * isinstance(error, KeyError)}{error}") from None
    raise ValueError(f"{folder} has format version {version}, and this megafp4 reads 1 to {FORMAT_VERSION}")


def list_checkpoints(directory: Path) -> list[Path]:
    """Return the finished checkpoints in `directory`, oldest first."""
    found = (path for path in directory.glob("step_*") if re.fullmatch(r"step_\d+", path.name))
    return sorted(found, key=step_of)


def step_of(checkpoint: Path) -> int:
    """Return the step at which `checkpoint` was saved, from its folder's name."""
    return int(checkpoint.name.removeprefix("step_"))


def _checksum(content: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())
