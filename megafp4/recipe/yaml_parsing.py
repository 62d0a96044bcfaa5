"""Parses a user's YAML with PyYAML alone. The trainer reads its files through OmegaConf, which is as strict."""

from __future__ import annotations

from typing import IO, Any

import yaml

_MERGE_KEY_TAG = "tag:yaml.org,2002:merge"


class _UniqueKeyLoader(yaml.SafeLoader):
    """PyYAML keeps the last of two equal keys, which would drop the first one's value without a word."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = []
        for key, _ in node.value:
            if key.value in seen and key.tag != _MERGE_KEY_TAG:
                raise yaml.YAMLError(f"line {key.start_mark.line + 1} repeats the key {key.value}")
            seen.append(key.value)
        return node


def parse_yaml(source: str | IO[bytes]) -> Any:
    """Return the plain data in `source`, which is YAML text or a file opened in binary mode.

    Raises:
        ValueError: If it is not valid YAML, or a mapping in it repeats a key. The message is one line.
    """
    try:
        return yaml.load(source, _UniqueKeyLoader)
    except yaml.YAMLError as error:
        raise ValueError(f"not valid YAML: {' '.join(str(error).split())}") from None
