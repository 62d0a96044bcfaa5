"""A run's statistics, averaged into a bounded number of columns as they are read."""

from __future__ import annotations

import re
from dataclasses import dataclass

import numpy as np

from megafp4.stats.keys import StatisticKey, parse_key

TENSORS = ("activation", "weight", "gradient")
MAX_COLUMNS = 96
LATE_SHARE = 0.2


@dataclass(frozen=True)
class Statistics:
    """A run's statistics, with one row for each key and one column for each stretch of logged steps.

    Attributes:
        index: Each key's row.
        steps: The last step of each column.
        means: The mean of the finite values, [keys, columns], or NaN where there were none.
        not_finite: A mask, [keys, columns], of where a value that was not finite was logged.
        late: Each key's mean over the last fifth of the columns that logged it, [keys].
    """

    index: dict[StatisticKey, int]
    steps: list[int]
    means: np.ndarray
    not_finite: np.ndarray
    late: np.ndarray


@dataclass
class _Column:
    """The sums over `rows` consecutive logged steps, the last of which is `last`.

    `sums` is [3, keys]: the total of the finite values, their count, and the count of the other values.
    """

    last: int
    rows: int
    sums: np.ndarray

    def absorb(self, later: _Column) -> _Column:
        # Keys are only ever added, so the later column is at least as wide.
        later.sums[:, : self.sums.shape[1]] += self.sums
        return _Column(later.last, self.rows + later.rows, later.sums)


def _mean(sums: np.ndarray) -> np.ndarray:
    total, count, _ = sums
    return np.divide(total, count, out=np.full_like(total, np.nan), where=count > 0)


class Accumulator:
    """Builds a run's `Statistics` from its logged steps, one at a time.

    It merges neighbouring columns whenever there are too many, so its memory does not grow with the steps.
    """

    def __init__(self) -> None:
        self._positions: dict[str, int] = {}
        self._columns: list[_Column] = []
        self._rows_a_column = 1
        self._last_names: list[str] = []
        self._last_positions = np.empty(0, dtype=int)

    def add(self, step: int, names: list[str], values: np.ndarray) -> None:
        """Add the `values`, [len(names)], that `step` logged under the keys `names`."""
        if names != self._last_names:
            self._last_names = names
            self._last_positions = np.array([self._positions.setdefault(name, len(self._positions)) for name in names])
        where, finite = self._last_positions, np.isfinite(values)
        column, columns = _Column(step, 1, np.zeros((3, len(self._positions)))), self._columns
        column.sums[:, where] = np.where(finite, values, 0), finite, ~finite
        if columns and columns[-1].rows < self._rows_a_column:
            column = columns.pop().absorb(column)
        elif len(columns) == MAX_COLUMNS:
            columns[:] = [left.absorb(right) for left, right in zip(columns[::2], columns[1::2], strict=True)]
            self._rows_a_column *= 2
        columns.append(column)

    def finish(self) -> Statistics:
        """Return the statistics of all the steps that were added."""
        sums = np.zeros((3, len(self._positions), len(self._columns)))
        for number, column in enumerate(self._columns):
            sums[:, : column.sums.shape[1], number] = column.sums
        # Each key has its own last fifth, since a layer's logging may end before the run does.
        _, finite_count, other_count = sums
        logged = finite_count + other_count > 0
        from_the_end = logged[:, ::-1].cumsum(1)[:, ::-1]
        is_late = logged & (from_the_end <= np.ceil(LATE_SHARE * logged.sum(1, keepdims=True)))
        late = sums.sum(2, where=is_late)
        index = {key: position for name, position in self._positions.items() if (key := parse_key(name))}
        steps = [column.last for column in self._columns]
        return Statistics(index, steps, means=_mean(sums), not_finite=other_count > 0, late=_mean(late))


def layer_order(name: str) -> tuple[list[str], list[int]]:
    """Return a sort key for the layer `name`, which puts layers of one kind together and orders them by depth."""
    # The digit of `linear_fc1` is part of its kind.
    parts = re.split(r"(?<![A-Za-z\d])(\d{1,9})", name)
    return parts[::2], [int(part) for part in parts[1::2]]
