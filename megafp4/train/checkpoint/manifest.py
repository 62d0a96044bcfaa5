"""What a checkpoint says of itself, in megafp4.json."""

import dataclasses
import json
import re
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

FORMAT_VERSION = 1
MANIFEST = "megafp4.json"


class DamagedCheckpoint(ValueError):
    def __init__(self, path: Path, reason: object) -> None:
        super().__init__(f"{path} is damaged: {reason}")
        self.path, self.reason = path, str(reason)

    def __reduce__(self) -> Any:
        return DamagedCheckpoint, (self.path, self.reason)


@dataclass
class Progress:
    """Where a run stands. `seed` and `step` key the rounding noise; `seed` and `sequences` are the data position."""

    seed: int
    step: int = 0
    sequences: int = 0
    updates: int = 0  # the steps that were not skipped
    data_fingerprint: int = 0


@dataclass
class Manifest:
    progress: Progress
    dtype: str
    settings: dict[str, Any]  # the model, recipe, data and parallel sections
    tokenizer: str | None  # a name, "bytes", or None if unknown
    input_amaxes: dict[str, float]
    files: dict[str, list[int]]  # each one's size and CRC-32

    def write(self, folder: Path) -> None:
        content = dataclasses.asdict(self)
        content = {"format_version": FORMAT_VERSION, **content.pop("progress"), **content}
        (folder / MANIFEST).write_text(json.dumps(content | {"checksum": _checksum(content)}, indent=1) + "\n")


def read_manifest(folder: Path) -> Manifest:
    try:
        content = json.loads((folder / MANIFEST).read_bytes())
        version = content["format_version"]
        # Before the version, which damage can change too.
        if ("checksum" in content or version == FORMAT_VERSION) and content.pop("checksum") != _checksum(content):
            raise ValueError("its checksum is wrong")
        if version == FORMAT_VERSION:
            progress = Progress(**{field.name: int(content[field.name]) for field in dataclasses.fields(Progress)})
            return Manifest(progress, *(content[field.name] for field in dataclasses.fields(Manifest)[1:]))
    except FileNotFoundError:
        raise DamagedCheckpoint(folder, f"{MANIFEST} is missing") from None
    except (ValueError, KeyError, TypeError) as error:
        raise DamagedCheckpoint(folder, f"{MANIFEST}: {'no ' * isinstance(error, KeyError)}{error}") from None
    raise ValueError(f"{folder} has format version {version}, and this megafp4 reads {FORMAT_VERSION}")


def list_checkpoints(directory: Path) -> list[Path]:
    """The finished checkpoints in `directory`, oldest first."""
    found = (path for path in directory.glob("step_*") if re.fullmatch(r"step_\d+", path.name))
    return sorted(found, key=step_of)


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step_"))


def _checksum(content: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())
