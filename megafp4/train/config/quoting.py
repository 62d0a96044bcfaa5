"""Writing users' text so that Hydra reads it back as the same text."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any


def as_literal(value: Any) -> Any:
    """Return `value` so that Hydra takes each text in it as it is, and no `${…}` in one for a reference."""
    if isinstance(value, Mapping):
        return {key: as_literal(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [as_literal(each) for each in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def path_override(key: str, path: Path) -> str:
    """Return the override that sets one of `PATH_KEYS` to exactly `path`."""
    is_special = str(path) == "null" or str(path).startswith(("'", '"', "~"))
    return f"{key}={'./' * is_special}{as_literal(str(path))}"


def quoted(path: str) -> str:
    """Return `path` in Hydra's quotes. A bare value cannot have accents, brackets or commas."""
    return "'" + re.sub(r"(\\*)('|$)", lambda found: 2 * found[1] + (found[2] and "\\'"), path) + "'"
