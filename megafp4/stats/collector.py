"""Collecting the layers' statistics over microbatches and ranks."""

from __future__ import annotations

import contextlib
import os
import warnings
import weakref
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

import torch
import torch.distributed as dist

from megafp4 import clock
from megafp4.clock import context
from megafp4.clock.context import Context
from megafp4.format.checks import as_integer, check_type
from megafp4.parallel import Group, gather_objects
from megafp4.stats.gradients import ExpertWeights, GradientShard, count_zeros
from megafp4.stats.ledger import TOKENS, ZERO_GRADIENTS, Ledger, LedgerKey, combine, values
from megafp4.stats.measure import STATISTICS, merge
from megafp4.stats.selection import TENSORS, Request, Section
from megafp4.stats.te_yaml import read_sections


@dataclass
class _Period:
    """What has been recorded since the last `reduce`."""

    ledger: Ledger = field(default_factory=Ledger)
    counted_weights: set[tuple[str, int | None]] = field(default_factory=set)
    expert_weights: dict[LedgerKey, ExpertWeights] = field(default_factory=dict)
    has_calls: bool = False


@dataclass(frozen=True)
class Recorder:
    """Takes the statistics of one call of one layer. `recorder_at` makes it.

    Attributes:
        collector: The collector that keeps what is recorded.
        layer: The layer's name.
        step: The training step, or None outside `mf.step`.
        wanted: The statistics that are due, for each of "activation", "weight" and "gradient" that has any.
    """

    collector: Collector
    layer: str
    step: int | None
    wanted: dict[str, set[str]]

    @property
    def _period(self) -> _Period:
        return self.collector._period

    def wants(self, tensor: str) -> bool:
        """Return whether the layer should measure `tensor` in this call. A weight is measured only once a step."""
        return tensor in self.wanted and not (
            tensor == "weight" and (self.layer, self.step) in self._period.counted_weights
        )

    def add(self, tensor: str, sums: torch.Tensor, first_expert: int | None) -> None:
        """Record the float64 `sums`, [groups, len(SUMS)], that a backend measured of `tensor`.

        `first_expert` is the number of the layer's first expert on this rank, or None for a layer without experts.
        """
        ledger = self._period.ledger
        ledger.wanted[self.layer, tensor] |= self.wanted[tensor]
        ledger.add(LedgerKey(self.layer, tensor), sums if len(sums) == 1 else merge(sums).unsqueeze(0))
        if first_expert is not None and self.collector.per_expert:
            ledger.add(LedgerKey(self.layer, tensor, first_expert), sums)
        if tensor == "weight":
            self._period.counted_weights.add((self.layer, self.step))

    def add_tokens(self, counts: torch.Tensor, first_expert: int) -> None:
        """Record the `counts` of tokens, [local experts], of the experts numbered from `first_expert` on."""
        self._period.ledger.add(LedgerKey(self.layer, TOKENS, first_expert), counts.double().unsqueeze(1))

    def watch_gradient(self, weight: torch.Tensor, in_main_grad: bool, first_expert: int) -> None:
        """Have `reduce` count the zeros in the gradient of `weight`, [local experts, out, in].

        By then, every microbatch and every replica has added to it. `in_main_grad` says that the gradient is
        `weight.main_grad` instead of `weight.grad`, and `first_expert` is the number of the first expert.
        """
        self._period.expert_weights[LedgerKey(self.layer, ZERO_GRADIENTS, first_expert)] = ExpertWeights(
            weight, in_main_grad
        )

    def note_unquantized(self, tensor: str) -> None:
        """Note that `tensor` is in high precision, so that `reduce` can warn a user who asked for its statistics."""
        if tensor in self.wanted:
            self._period.ledger.unquantized[self.layer].add(tensor)


def is_collecting(now: Context) -> bool:
    """Return whether a collector records anything of a call in this context."""
    collector = now.collector and now.collector()
    return collector is not None and (now.position is None or collector.due(now.position.step))


def recorder_at(layer: str, now: Context) -> Recorder | None:
    """Return a recorder for a call of the layer named `layer`, or None if no collector wants anything of it.

    Outside `mf.step`, every call of a selected layer is recorded.
    """
    collector = now.collector and now.collector()
    if collector is None:
        return None
    step, collector._period.has_calls = None if now.position is None else now.position.step, True
    wanted: dict[str, set[str]] = {}
    for request in collector._requests_of(layer):
        if step is None or request.due(step):
            wanted.setdefault(request.tensor, set()).update(request.statistics)
    return Recorder(collector, layer, step, wanted) if wanted else None


class Collector:
    """Collects statistics of what quantization does to the layers' activations, weights and gradients.

    Layers record inside `with collector:`, and learn the step from `mf.step`. Call `reduce` for the values. Collecting
    never changes a training result.

    Args:
        every: Record on the steps that are multiples of this. 0 records nothing.
        per_expert: Whether to report each expert's own tensor statistics, beside those of its whole layer.
    """

    def __init__(self, every: int = 10, per_expert: bool = False) -> None:
        every = as_integer("every", every, minimum=0)
        check_type("per_expert", per_expert, bool)
        self.per_expert = per_expert
        #: Whether a row of zeros in an activation or a gradient is padding, which does not count.
        self.skips_zero_rows = False
        requests = tuple(Request(tensor, STATISTICS, every) for tensor in TENSORS if every)
        self._sections: tuple[Section, ...] = (Section("all layers", requests, pattern=""),)
        self._chosen_by_user = False
        self._requests: dict[str, list[Request]] = {}
        self._warned: set[tuple[str, str]] = set()
        self._period = _Period()
        self._open_blocks: list[object] = []

    @classmethod
    def from_yaml(cls, path: str | os.PathLike[str], per_expert: bool = False) -> Collector:
        """Make a collector from the `LogNvfp4TensorStats` sections of a TransformerEngine debug configuration.

        Args:
            path: The YAML file, which selects the layers, tensors, statistics and steps.
            per_expert: Whether to report each expert's own tensor statistics, beside those of its whole layer.

        Returns:
            A collector that records what the file selects.

        Raises:
            ValueError: If the file cannot be read or is not valid.
        """
        collector = cls(per_expert=per_expert)
        collector._sections, collector._chosen_by_user = read_sections(path), True
        return collector

    def __enter__(self) -> Collector:
        # Weakly, since the log of contexts outlives the block.
        self._open_blocks.append(context.enter("collector", weakref.ref(self)))
        return self

    def __exit__(self, *exception: object) -> None:
        context.leave(self._open_blocks.pop())

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Return a context in which nothing is recorded, such as for a validation pass."""
        handle = context.enter("collector", None)
        try:
            yield
        finally:
            context.leave(handle)

    def due(self, step: int) -> bool:
        """Return whether anything is recorded on `step`. All ranks agree, whichever layers they hold."""
        return any(request.due(step) for section in self._sections for request in section.requests)

    def check_layers(self, names: Collection[str]) -> None:
        """Check that each section of the configuration selects a layer. One that does not is most likely misspelt.

        Args:
            names: The names of all the model's layers.

        Raises:
            ValueError: If a section selects none of them.
        """
        for section in self._sections:
            if not any(map(section.selects, names)):
                raise ValueError(section.unmatched(names))

    def _requests_of(self, layer: str) -> list[Request]:
        if layer not in self._requests:
            selecting = [section for section in self._sections if section.selects(layer)]
            self._requests[layer] = [request for section in selecting for request in section.requests]
        return self._requests[layer]

    def reduce(self, group: Group = None, gradient_shard: GradientShard | None = None) -> dict[str, float]:
        """Combine what all ranks have recorded since the last call, and start afresh.

        Every rank of `group` must call it, and before the gradients are zeroed, since it reads those of the experts.

        Args:
            group: The process group to combine over. None means all ranks.
            gradient_shard: For an optimizer that leaves each rank only a shard of the summed gradient: a function from
                a weight to this rank's `range` of its flattened elements.

        Returns:
            The values by name, such as "stats/<layer>/weight/snr_db". docs/statistics.md lists the names.
        """
        period, self._period = self._period, _Period()
        lost = []
        for key, watched in period.expert_weights.items():
            if (gradient := watched.gradient()) is None:
                lost.append(key.layer)
                continue
            shard = None if gradient_shard is None else gradient_shard(watched.weight)
            period.ledger.add(key, count_zeros(gradient, shard))

        # Pipeline stages hold different layers, so the names travel with the sums.
        own = period.ledger.to_host(), set(self._requests) if self._chosen_by_user else set()
        by_rank = gather_objects(own, group)
        total = combine(ledger for ledger, _ in by_rank)

        problems = {
            ("gradient", layer): f"{layer} has no {ZERO_GRADIENTS}: call reduce before its gradient is set to None"
            for layer in lost
        }
        step = clock.state.latest_step
        if clock.state.has_captured and not period.has_calls and (step is None or self.due(step)):
            problems["graph", ""] = "layers in a CUDA graph record no statistics: run those steps without the graph"
        if self._chosen_by_user and (not dist.is_initialized() or dist.get_rank(group) == 0):
            problems |= self._selection_problems(total, {layer for _, layers in by_rank for layer in layers})
        for subject, message in problems.items():
            if subject not in self._warned:
                self._warned.add(subject)
                warnings.warn(message, stacklevel=2)
        return values(total)

    def _selection_problems(self, total: Ledger, layers: set[str]) -> dict[tuple[str, str], str]:
        problems = {
            ("precision", layer): f"{layer} is selected for statistics, but is not in NVFP4: "
            f"there are none of its {' or '.join(tensor for tensor in TENSORS if tensor in tensors)}"
            for layer, tensors in sorted(total.unquantized.items())
        }
        for section in self._sections:
            if message := section.unmatched(layers):
                problems["section", section.name] = message
        return problems
