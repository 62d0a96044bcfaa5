"""Keeping the sums that one rank has recorded, and combining those of all ranks into named values."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from megafp4.stats.measure import STATISTICS, merge, statistics

TOKENS, ZERO_GRADIENTS = "tokens", "zero_weight_gradients%"


class LedgerKey(NamedTuple):
    """Identifies one table of a `Ledger`.

    Attributes:
        layer: The layer's name.
        subject: "activation", "weight" or "gradient" for a tensor's sums, or else `TOKENS` or `ZERO_GRADIENTS`.
        first_expert: The expert that the table's first row belongs to, or None if its one row is the whole layer's.
    """

    layer: str
    subject: str
    first_expert: int | None = None


def _merge_tables(subject: str, tables: torch.Tensor) -> torch.Tensor:
    return tables.sum(dim=0) if subject in (TOKENS, ZERO_GRADIENTS) else merge(tables)


@dataclass
class Ledger:
    """The sums that have been recorded, which can be added over microbatches and ranks.

    Attributes:
        tables: float64 [rows, columns] for each key. The columns are `SUMS` for a tensor, one count for `TOKENS`, and
            the elements and the zeros for `ZERO_GRADIENTS`.
        wanted: The statistics to report for each (layer, tensor).
        unquantized: For each layer, the tensors that were selected but are not in NVFP4.
    """

    tables: dict[LedgerKey, torch.Tensor] = field(default_factory=dict)
    wanted: dict[tuple[str, str], set[str]] = field(default_factory=lambda: defaultdict(set))
    unquantized: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))

    def add(self, key: LedgerKey, table: torch.Tensor) -> None:
        """Merge `table`, [rows, columns], into the one that is kept under `key`."""
        if key in self.tables:
            if self.tables[key].shape != table.shape:
                raise ValueError(f"two layers with different numbers of experts are both named {key.layer}")
            table = _merge_tables(key.subject, torch.stack([self.tables[key], table]))
        self.tables[key] = table

    def to_host(self) -> HostLedger:
        """Return the ledger as plain Python values. This waits for the device once, for all tables together."""
        tables = list(self.tables.values())
        flat = torch.cat([table.flatten().to(tables[0].device) for table in tables]).tolist() if tables else []
        shapes = {key: (table.shape[0], table.shape[1]) for key, table in self.tables.items()}
        return HostLedger(shapes, flat, dict(self.wanted), dict(self.unquantized))


class HostLedger(NamedTuple):
    """A `Ledger` as plain Python values, to send to other ranks. `flat` holds all tables, in the order of `shapes`."""

    shapes: dict[LedgerKey, tuple[int, int]]
    flat: list[float]
    wanted: dict[tuple[str, str], set[str]]
    unquantized: dict[str, set[str]]


def combine(parts: Iterable[HostLedger]) -> Ledger:
    """Return one ledger, on the CPU, that merges the ranks' ledgers `parts`."""
    total = Ledger()
    for part in parts:
        flat = torch.tensor(part.flat, dtype=torch.float64, device="cpu")
        tables = flat.split([rows * cols for rows, cols in part.shapes.values()])
        for (key, shape), table in zip(part.shapes.items(), tables, strict=True):
            total.add(key, table.view(shape))
        for layer_and_tensor, names in part.wanted.items():
            total.wanted[layer_and_tensor] |= names
        for layer, tensors in part.unquantized.items():
            total.unquantized[layer] |= tensors
    return total


def _row_values(ledger: Ledger, key: LedgerKey, row: list[float]) -> Iterator[tuple[str, float]]:
    count = row[0]  # of the tokens or the elements, which every kind of table holds first
    if key.subject == TOKENS:
        yield TOKENS, round(count)
    elif count and key.subject == ZERO_GRADIENTS:
        _, zeros = row
        yield ZERO_GRADIENTS, 100 * zeros / count
    elif count:
        found, wanted = statistics(row), ledger.wanted[key.layer, key.subject]
        yield from ((f"{key.subject}/{name}", found[name]) for name in STATISTICS if name in wanted)


def values(ledger: Ledger) -> dict[str, float]:
    """Return every statistic of `ledger` by its "stats/..." name. A tensor without elements has no statistics."""
    found: dict[str, float] = {}
    for key in sorted(ledger.tables, key=lambda key: (key.layer, key.first_expert is not None, key.first_expert or 0)):
        for index, row in enumerate(ledger.tables[key].tolist()):
            expert = "" if key.first_expert is None else f"expert{key.first_expert + index}/"
            found |= {f"stats/{key.layer}/{expert}{name}": value for name, value in _row_values(ledger, key, row)}
    return found
