"""Parses a user's YAML with PyYAML alone, within limits that no file of settings comes near."""

from __future__ import annotations

from typing import IO, Any

import yaml

_MERGE_KEY_TAG = "tag:yaml.org,2002:merge"
_DEEPEST, _MOST_REPEATED = 20, 2_000


class _StrictLoader(yaml.SafeLoader):
    """Refuses a repeated key, whose first value PyYAML would drop, and what would take for ever to walk through."""

    def __init__(self, stream: Any) -> None:
        super().__init__(stream)
        self._depth = self._repeated = 0
        self._extents: dict[yaml.Node, tuple[int, int]] = {}  # how many values each finished node holds, and how deep

    def compose_node(self, parent: Any, index: Any) -> Any:
        is_alias, self._depth = self.check_event(yaml.AliasEvent), self._depth + 1
        if self._depth > _DEEPEST:
            raise yaml.YAMLError(f"it is nested more than {_DEEPEST} deep")
        node: Any = super().compose_node(parent, index)
        self._depth -= 1
        if not is_alias:
            parts = [] if isinstance(node, yaml.ScalarNode) else node.value
            parts = [part for pair in parts for part in pair] if isinstance(node, yaml.MappingNode) else parts
            sizes, depths = zip((0, 0), *(self._extents[part] for part in parts), strict=True)
            self._extents[node] = 1 + sum(sizes), 1 + max(depths)
            return node
        size, depth = self._extents.get(node, (0, _DEEPEST + 1))  # an unfinished one holds itself
        self._repeated += size
        if self._repeated > _MOST_REPEATED or self._depth + depth > _DEEPEST:
            raise yaml.YAMLError(f"its aliases stand for over {_MOST_REPEATED:,} values, or nest over {_DEEPEST} deep")
        return node

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                continue
            if key.value in seen and key.tag != _MERGE_KEY_TAG:
                raise yaml.YAMLError(f"line {key.start_mark.line + 1} repeats the key {key.value}")
            seen.add(key.value)
        return node


def parse_yaml(source: str | IO[bytes]) -> Any:
    """Return the plain data in `source`, which is YAML text or a file opened in binary mode.

    Raises:
        ValueError: If it is not valid YAML, repeats a key, or is monstrous. The message is one line.
    """
    try:
        return yaml.load(source, _StrictLoader)
    except yaml.YAMLError as error:
        raise ValueError(f"not valid YAML: {' '.join(str(error).split())}") from None
