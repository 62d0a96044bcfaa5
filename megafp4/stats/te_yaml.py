"""Reads the `LogNvfp4TensorStats` feature from a TransformerEngine debug configuration."""

from __future__ import annotations

import math
import os
import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from megafp4.stats.measure import STATISTICS
from megafp4.stats.selection import TENSORS, Request, Section

_FEATURE = "LogNvfp4TensorStats"
_OPTIONS = ("stats", "freq", "start_step", "end_step", "start_end_list")


def _mapping(where: str, value: Any, keys: Sequence[str] | None = None) -> dict[Any, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"{where} must be a mapping, got {value!r}")
    for key in value:
        if keys is not None and key not in keys:
            raise ValueError(f"unknown key {where}.{key}; the keys are {', '.join(keys)}")
    return value


def _list(where: str, value: Any) -> list[Any]:
    if not isinstance(value, list) or not value:
        raise ValueError(f"{where} must be a list of one or more items, got {value!r}")
    return value


def _choice(where: str, kind: str, value: Any, known: Sequence[str]) -> str:
    if value not in known:
        raise ValueError(f"{where}: unknown {kind} {value!r}; the {kind}s are {', '.join(known)}")
    return value


def _integer(where: str, value: Any, minimum: int) -> int:
    if type(value) is not int or value < minimum:
        raise ValueError(f"{where} must be an integer of at least {minimum}, got {value!r}")
    return value


def _enabled(where: str, options: Any) -> bool:
    enabled = _mapping(where, options).get("enabled")
    if not isinstance(enabled, bool):
        raise ValueError(f"{where}.enabled must be True or False, got {enabled!r}")
    return enabled


def _window(where: str, start: Any, end: Any) -> tuple[float, float]:
    first = 0 if start in (None, -1) else _integer(f"{where}: the start step", start, 0)
    return first, math.inf if end in (None, -1) else _integer(f"{where}: the end step", end, first)


def _windows(where: str, options: dict[str, Any]) -> tuple[tuple[float, float], ...]:
    start, end, pairs = (options.get(key) for key in ("start_step", "end_step", "start_end_list"))
    if pairs is None or pairs == []:
        return (_window(where, start, end),)
    where = f"{where}.start_end_list"
    if start is not None or end is not None:
        raise ValueError(f"{where} cannot be combined with start_step or end_step")
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in _list(where, pairs)):
        raise ValueError(f"{where} must hold [start, end] pairs, got {pairs!r}")
    return tuple(_window(where, *pair) for pair in pairs)


def _request(where: str, tensor: Any, options: dict[str, Any]) -> Request:
    names, freq = _list(f"{where}.stats", options.get("stats")), options.get("freq")
    return Request(
        _choice(where, "tensor", tensor, TENSORS),
        tuple(_choice(f"{where}.stats", "statistic", name, STATISTICS) for name in names),
        1 if freq is None else _integer(f"{where}.freq", freq, 1),
        _windows(where, options),
    )


def _requests(where: str, feature: dict[str, Any]) -> tuple[Request, ...]:
    _mapping(where, feature, ("enabled", "tensors", "tensors_struct", *_OPTIONS))
    if ("tensors" in feature) == ("tensors_struct" in feature):
        raise ValueError(f"{where} needs either tensors or tensors_struct")
    if "tensors" in feature:
        return tuple(_request(where, tensor, feature) for tensor in _list(f"{where}.tensors", feature["tensors"]))
    requests = []
    for index, entry in enumerate(_list(f"{where}.tensors_struct", feature["tensors_struct"])):
        place = f"{where}.tensors_struct[{index}]"
        _mapping(place, entry, ("tensor", *_OPTIONS))
        requests.append(_request(place, entry.get("tensor"), feature | entry))
    return tuple(requests)


def _layers(where: str, layers: Any) -> tuple[tuple[str, ...], str | None]:
    _mapping(where, layers, ("layer_types", "layer_name_regex_pattern"))
    types, pattern = layers.get("layer_types"), layers.get("layer_name_regex_pattern")
    if types is None and pattern is None:
        raise ValueError(f"{where} needs layer_types or layer_name_regex_pattern")
    if types is not None and not all(isinstance(kind, str) for kind in _list(f"{where}.layer_types", types)):
        raise ValueError(f"{where}.layer_types must hold strings, got {types!r}")
    if pattern is not None:
        try:
            re.compile(pattern)
        except (re.error, TypeError) as error:
            raise ValueError(f"{where}.layer_name_regex_pattern is no regular expression: {error}") from None
    return tuple(types or ()), pattern


def _section(name: str, options: Any) -> Section | None:
    if not _enabled(name, options):
        return None
    where = f"{name}.transformer_engine"
    if _FEATURE in options:
        raise ValueError(f"{name}.{_FEATURE} belongs under {where}")
    features = _mapping(where, options.get("transformer_engine", {}))
    outside = {key: value for key, value in options.items() if key not in ("enabled", "layers", "transformer_engine")}
    for feature, settings in (outside | features).items():
        if feature != _FEATURE and not (isinstance(settings, dict) and settings.get("enabled") is False):
            warnings.warn(f"statistics section {name}: {feature} is ignored; megafp4 reads {_FEATURE}", stacklevel=2)
    if _FEATURE not in features or not _enabled(f"{where}.{_FEATURE}", features[_FEATURE]):
        return None
    requests = _requests(f"{where}.{_FEATURE}", features[_FEATURE])
    return Section(name, requests, *_layers(f"{name}.layers", options.get("layers")))


def _parse(path: Path) -> Any:
    # Imported here to keep `import megafp4` quick, and usable where only PyTorch is installed.
    from megafp4.recipe.yaml_parsing import parse_yaml

    try:
        with path.open("rb") as file:
            return parse_yaml(file)
    except OSError as error:
        raise ValueError(f"cannot read it: {error.strerror}") from None


def read_sections(path: str | os.PathLike[str]) -> tuple[Section, ...]:
    """Return the enabled sections that ask for NVFP4 statistics in the YAML file `path`.

    Anything wrong with the file raises a ValueError.
    """
    try:
        document = _mapping("the file", _parse(Path(path).expanduser()))
        found = [_section(str(name), options) for name, options in document.items()]
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    sections = tuple(section for section in found if section is not None)
    if not sections:
        warnings.warn(f"{path} enables no {_FEATURE}, so no statistics are taken", stacklevel=2)
    return sections
