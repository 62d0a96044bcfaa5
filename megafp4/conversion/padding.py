"""Taking the padding out of a calibration batch, so that no layer sees it and no statistic can count it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch

_MASK, _DECODER_MASK = "attention_mask", "decoder_attention_mask"


def _kept_tokens(batch: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """Return which tokens count, [rows, tokens], by the name of each mask that `batch` has."""
    masks = {name: batch.get(name) for name in (_MASK, _DECODER_MASK)}
    masks = {name: torch.as_tensor(mask) for name, mask in masks.items() if mask is not None}
    return {name: mask.cpu() != 0 for name, mask in masks.items() if mask is not None and mask.dim() == 2}


def _part(key: str, value: Any, rows: list[int], kept: Mapping[str, torch.Tensor]) -> Any:
    """Return these `rows` of the argument `key`, which are equally long without their padding."""
    if isinstance(value, list) and key.endswith(("_ids", "_mask", "labels")):
        value = torch.as_tensor(value)
    if not isinstance(value, torch.Tensor) or value.dim() == 0:
        return value
    is_decoders = key.startswith("decoder_") or (key == "labels" and _DECODER_MASK in kept)
    mask, count = kept.get(_DECODER_MASK if is_decoders else _MASK), len(next(iter(kept.values())))
    is_by_token = key.endswith(("_ids", "_mask", "_embeds", "labels"))
    if mask is not None and is_by_token and value.shape[:2] in (mask.shape, (1, mask.shape[1])):
        return value.expand(count, *value.shape[1:])[rows][mask[rows]].unflatten(0, (len(rows), -1))
    if len(rows) == count:
        return value
    if len(value) != count:
        raise ValueError(
            f"{key} has no row for each sequence, so the batch's padding cannot be taken out: "
            "give each sequence a batch of its own"
        )
    return value[rows]


def without_padding(batch: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """Return `batch` without the tokens that its attention masks hide, as one batch for each length of sequence."""
    kept = _kept_tokens(batch)
    if all(mask.all() for mask in kept.values()):
        return [batch]
    rows_by_length = defaultdict(list)
    for row, lengths in enumerate(zip(*(mask.sum(1).tolist() for mask in kept.values()), strict=True)):
        if all(lengths):
            rows_by_length[lengths].append(row)
    return [{key: _part(key, value, rows, kept) for key, value in batch.items()} for rows in rows_by_length.values()]
