"""Making a linear's GEMM operands from its input, weight and gradient."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from megafp4.format import BLOCK, Packed, QuantSpec, RowGroups
from megafp4.nn.noise import Draw, operand_key
from megafp4.nn.plan import Plan, Role
from megafp4.ops import passes
from megafp4.ops.passes import Layouts
from megafp4.parallel import Pending, all_gather_rows, gather_packed, reduce_amaxes
from megafp4.recipe import Recipe
from megafp4.stats.collector import Recorder

_STATISTICS_NAMES = {"input": "activation", "weight": "weight", "gradient": "gradient"}


@dataclass
class Source:
    """One of a layer's tensors as a matrix, and the layouts that are wanted of it."""

    role: Role
    matrix: torch.Tensor
    groups: RowGroups
    specs: Layouts[QuantSpec]
    amaxes: Layouts[torch.Tensor] = (None, None)
    frozen_amax: float | None = None  # stands for the row-wise layout's


@dataclass
class InputScale:
    """A layer's calibration: the largest input amax that it has recorded, and the one that it is frozen at."""

    recording: bool = False
    largest: torch.Tensor | None = None
    frozen: float | None = None

    def given_amax(self, spec: QuantSpec | None) -> float | None:
        return self.frozen if spec is not None and spec.tensor_scale == "tensor" and not self.recording else None

    def observe(self, amax: torch.Tensor | None) -> None:
        if self.recording and amax is not None:
            self.largest = amax.amax() if self.largest is None else torch.maximum(self.largest, amax.amax())


@dataclass(frozen=True)
class Quantizer:
    """What stays the same from a call's forward pass to its backward pass."""

    name: str
    recipe: Recipe
    plan: Plan
    backend: str

    def _shares_amax(self, role: Role, spec: QuantSpec, transposed: bool) -> bool:
        axis = self.plan.sharded_axis(role)
        # A gathered operand has one tensor scale for all ranks' tokens, so its reduction is never optional.
        if axis is None or not (self.recipe.invariant or self.plan.gathers(role)):
            return False
        # A row's amax is shared only where the row itself is cut.
        return spec.tensor_scale == "tensor" or axis != transposed

    def measure(self, sources: Sequence[Source]) -> None:
        """Fill in the sources' amaxes, with at most one collective."""
        shared = []
        for source in sources:
            specs = source.specs if source.frozen_amax is None else (None, source.specs[1])
            source.amaxes = passes.measure(source.matrix, source.groups, specs, self.backend)
            for transposed, (spec, amax) in enumerate(zip(specs, source.amaxes, strict=True)):
                if spec is not None and amax is not None and self._shares_amax(source.role, spec, bool(transposed)):
                    shared.append(amax)
            if source.frozen_amax is not None:
                frozen = source.matrix.new_full((source.groups.size, 1), source.frozen_amax, dtype=torch.float32)
                source.amaxes = (frozen, source.amaxes[1])
        reduce_amaxes(shared, self.plan.group)

    def check_tokens(self, role: Role, tokens: int, specs: Layouts[QuantSpec]) -> None:
        rowwise, transposed = specs
        if tokens % BLOCK and self.plan.gathers(role) and (transposed or (rowwise and rowwise.tiled)):
            raise ValueError(
                f"{self.name}: sequence parallelism with {tokens} tokens on each rank would cut a block of {BLOCK}: "
                f"use a multiple of {BLOCK * self.plan.ranks} tokens in all"
            )

    def encode(self, source: Source, draw: Draw) -> Layouts[Packed]:
        role, matrix, groups = source.role, source.matrix, source.groups
        whole = getattr(self.recipe, role)
        # Equal 16×16 specs promise the same values in both layouts, and so the same noise.
        twin = whole is not None and whole.tiled and whole == getattr(self.recipe, f"{role}_t")
        keys = operand_key(self.name, role, draw), operand_key(self.name, role if twin else f"{role}_t", draw)
        placement = self.plan.placement(role, groups.rows // groups.size, matrix.shape[1])
        return passes.encode(matrix, groups, source.specs, source.amaxes, keys, draw.device, placement, self.backend)

    def decoded(self, role: Role, rowwise: Packed, groups: RowGroups, cols: int) -> Source:
        """A forward operand's values, to make the backward pass's operand from."""
        matrix = passes.decode(rowwise, groups, cols, False, self.backend)
        return Source(role, matrix, groups, (None, getattr(self.recipe, f"{role}_t")))

    def record(self, recorder: Recorder | None, source: Source, operands: Layouts[Packed]) -> None:
        """Add the row-wise operand's statistics, or the transposed one's where only that was made."""
        tensor = _STATISTICS_NAMES[source.role]
        if recorder is None or not recorder.wants(tensor):
            return
        transposed = operands[0] is None
        operand, spec = operands[transposed], source.specs[transposed]
        if getattr(self.recipe, source.role) is None and getattr(self.recipe, f"{source.role}_t") is None:
            recorder.note_unquantized(tensor)
        replica = not self.plan.leads and self.plan.sharded_axis(source.role) is None
        if operand is not None and spec is not None and not replica:
            sums = passes.compare(source.matrix, source.groups, spec, operand, transposed, self.backend)
            recorder.add(tensor, sums, None if source.groups.offsets is None else self.plan.first_expert)

    def gather(self, role: Role, operand: Packed | torch.Tensor, transposed: bool) -> Pending[Packed | torch.Tensor]:
        """All ranks' tokens of an operand. One in high precision is never transposed."""
        if not self.plan.gathers(role):
            return Pending(lambda: operand)
        if isinstance(operand, torch.Tensor):
            return Pending(all_gather_rows(operand, self.plan.group).wait)
        per_row = getattr(self.recipe, f"{role}_t" if transposed else role).tensor_scale == "row"
        return Pending(gather_packed(operand, self.plan.group, transposed, per_row).wait)
