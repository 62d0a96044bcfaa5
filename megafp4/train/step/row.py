"""A step's row of metrics, whose numbers the host reads only when they are asked for."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch


class LateRow(Mapping[str, Any]):
    """The row that `finish` makes of the step's `numbers`. The first use waits for those, and for no later work."""

    def __init__(self, numbers: torch.Tensor, finish: Callable[[Callable[[], list[float]]], dict[str, Any]]) -> None:
        self._numbers, self._finish = numbers.to("cpu", non_blocking=True), finish
        self._copied = torch.cuda.current_stream().record_event() if numbers.is_cuda else None

    def _read(self) -> list[float]:
        if self._copied is not None:
            self._copied.synchronize()
        return self._numbers.tolist()

    @functools.cached_property
    def _row(self) -> dict[str, Any]:
        return self._finish(self._read)

    def __getitem__(self, key: str) -> Any:
        return self._row[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._row)

    def __len__(self) -> int:
        return len(self._row)
