"""Rearranges a row of statistics so that a person can read it in wandb, which makes a section of each key's prefix."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from megafp4.stats.keys import parse_key

#: It sorts before the other sections.
SUMMARY = "0_summary"
_WORST = {"underflows%": np.max, "mse": np.max, "snr_db": np.min}
_BINS = 16


def dashboard_row(row: Mapping[str, Any]) -> dict[str, Any]:
    """Return `row` with its `stats/` keys replaced by summaries, a section for each statistic, and histograms.

    Each statistic of a layer's experts becomes one `wandb.Histogram`. docs/statistics.md lists the new keys.
    """
    import wandb

    result: dict[str, Any] = {}
    of_layers: defaultdict[tuple[str, str], list[float]] = defaultdict(list)
    of_experts: defaultdict[tuple[str, str | None, str], list[float]] = defaultdict(list)
    for name, logged in row.items():
        if (key := parse_key(name)) is None:
            result[name] = logged
            continue
        # metrics.jsonl has null for what is not finite. In a signal-to-noise ratio, that is mostly an exact tensor.
        value = logged if logged is not None else math.inf if key.statistic == "snr_db" else math.nan
        if key.expert is not None:
            of_experts[key.statistic, key.tensor, key.layer].append(value)
        else:
            result[_path(key.statistic, key.tensor, key.layer)] = value
            of_layers[key.statistic, key.tensor or ""].append(value)

    for (statistic, tensor), values in of_layers.items():
        if statistic in _WORST:
            result[f"{SUMMARY}/worst_{tensor}_{statistic}"] = float(_WORST[statistic](values))
    imbalances, loads_seen = [], set()
    for (statistic, expert_tensor, layer), values in of_experts.items():
        if statistic == "tokens":
            # The two linears of the same experts have the same tokens.
            if (load := (layer.rpartition(".")[0], *values)) in loads_seen:
                continue
            loads_seen.add(load)
            imbalances += [max(values) * len(values) / sum(values)] if sum(values) else []
        if finite := [value for value in values if math.isfinite(value)]:
            result[_path(f"experts_{statistic}", expert_tensor, layer)] = wandb.Histogram(finite, num_bins=_BINS)
    if imbalances:
        result[f"{SUMMARY}/expert_imbalance"] = max(imbalances)
    return result


def _path(*parts: str | None) -> str:
    return "/".join(filter(None, parts))
