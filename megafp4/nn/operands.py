"""Making a linear's GEMM operands from its input, weight and gradient."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from megafp4.format import BLOCK, Decoded, Packed, Placement, QuantSpec, RowGroups
from megafp4.nn.noise import NO_DRAW, Draw, operand_key
from megafp4.nn.plan import Plan, Role
from megafp4.nn.products import ForwardOperand, Operand
from megafp4.ops import passes
from megafp4.ops.encoding import share_amax
from megafp4.ops.passes import PACKED, Drafts, Forms, Layouts
from megafp4.parallel import Pending, all_gather_rows, gather_packed, reduce_amaxes
from megafp4.recipe import Recipe
from megafp4.stats.collector import Recorder

_STATISTICS_NAMES = {"input": "activation", "weight": "weight", "gradient": "gradient"}


def in_four_bits(operand: Packed | Decoded | None) -> Packed | None:
    """What can be kept of an operand that the quantizer made."""
    return operand.packed if isinstance(operand, Decoded) else operand


@dataclass
class Source:
    """One of a layer's tensors as a matrix, and the layouts that are wanted of it."""

    role: Role
    matrix: torch.Tensor
    groups: RowGroups
    specs: Layouts[QuantSpec]
    amaxes: Layouts[torch.Tensor] = (None, None)
    draw: Draw = NO_DRAW
    forms: Forms = PACKED
    defers_transposed: bool = False  # that layout is only measured now
    drafts: Drafts | None = None  # made by the pass that measured it
    frozen_amax: float | None = None  # stands for the row-wise layout's
    keeps_amaxes: bool = False  # something reads them after the encoding
    fused_with: Sequence[torch.Tensor] = ()  # matrices that share the row-wise layout's tensor scale

    @property
    def encoded_specs(self) -> Layouts[QuantSpec]:
        return (self.specs[0], None) if self.defers_transposed else self.specs


@dataclass
class InputScale:
    """A layer's calibration: the largest input amax that it has recorded, and the one that it is frozen at.

    It records every call while `recording`. While `tracking`, it records the finite inputs of calls with gradients.
    """

    recording: bool = False
    tracking: bool = False
    largest: torch.Tensor | None = None
    frozen: float | None = None

    def given_amax(self, spec: QuantSpec | None) -> float | None:
        return self.frozen if spec is not None and spec.one_scale and not self.recording else None

    def observes(self, grad_enabled: bool) -> bool:
        return self.recording or (self.tracking and grad_enabled)

    def observe(self, amax: torch.Tensor | None) -> None:
        if amax is None or amax.numel() == 0:
            return
        seen = amax.amax() if self.recording else amax.amax().nan_to_num_(0, 0)
        if self.largest is None or self.largest.is_meta:
            self.largest = seen
        else:
            # In place, so that a replayed CUDA graph goes on recording.
            self.largest = self.largest.to(seen.device).clamp_(min=seen)


@dataclass(frozen=True)
class Quantizer:
    """What stays the same from a call's forward pass to its backward pass."""

    name: str
    recipe: Recipe
    plan: Plan
    backend: str

    def _sharing_layouts(self, role: Role, specs: Layouts[QuantSpec]) -> list[int]:
        """The layouts whose amax is the largest over all ranks."""
        axis = self.plan.sharded_axis(role)
        # A gathered operand has one tensor scale for all ranks' tokens, so its reduction is never optional.
        if axis is None or not (self.recipe.invariant or self.plan.gathers(role)):
            return []
        # A row's amax is shared only where the row itself is cut.
        return [layout for layout, spec in enumerate(specs) if spec and (spec.one_scale or axis != layout)]

    def _amaxes(self, source: Source, specs: Layouts[QuantSpec]) -> Layouts[torch.Tensor]:
        """Under power-of-two tensor scales, the pass that finds them also makes the codes."""
        encoded = source.encoded_specs
        if (
            source.frozen_amax is not None
            or not passes.one_pass(encoded)
            or not (encoded == specs or share_amax(*specs))
        ):
            return passes.measure(source.matrix, source.groups, specs, self.backend)
        source.drafts = passes.draft(
            source.matrix, source.groups, encoded, *self._noise(source), self.backend, source.forms
        )
        rowwise, transposed = source.drafts.amaxes
        return rowwise, transposed if encoded == specs else rowwise

    def measure(self, sources: Sequence[Source]) -> None:
        """Fill in the amaxes that are shared or kept, with at most one collective. `encode` measures the others."""
        shared = []
        for source in sources:
            specs = source.specs if source.frozen_amax is None else (None, source.specs[1])
            sharing = self._sharing_layouts(source.role, specs)
            if sharing or source.keeps_amaxes or source.fused_with:
                source.amaxes = self._amaxes(source, specs)
                passes.raise_to_fused(source.amaxes[0], source.fused_with, specs[0], self.backend)
                shared += [amax for layout in sharing if (amax := source.amaxes[layout]) is not None]
            if source.frozen_amax is not None:
                frozen = source.matrix.new_full((source.groups.size, 1), source.frozen_amax, dtype=torch.float32)
                source.amaxes = (frozen, source.amaxes[1])
        if shared:
            reduce_amaxes(shared, self.plan.group)

    def check_tokens(self, role: Role, tokens: int, specs: Layouts[QuantSpec]) -> None:
        rowwise, transposed = specs
        if tokens % BLOCK and self.plan.gathers(role) and (transposed or (rowwise and rowwise.tiled)):
            raise ValueError(
                f"{self.name}: sequence parallelism with {tokens} tokens on each rank would cut a block of {BLOCK}: "
                f"use a multiple of {BLOCK * self.plan.ranks} tokens in all"
            )

    def _noise(self, source: Source) -> tuple[list[int], torch.Tensor | None, Placement]:
        """The layouts' keys, what the device adds to them, and the place of the matrix in the unsharded one."""
        role, groups, draw = source.role, source.groups, source.draw
        rowwise, transposed = source.specs
        keys = [0, 0]
        if rowwise is not None and rowwise.random:
            keys[0] = operand_key(self.name, role, draw)
        if transposed is not None and transposed.random:
            # Equal 16×16 specs promise the same values in both layouts, and so the same noise.
            twin = transposed.tiled and transposed == getattr(self.recipe, role)
            keys[1] = operand_key(self.name, role if twin else f"{role}_t", draw)
        return keys, draw.device, self.plan.placement(role, groups.rows // groups.size, source.matrix.shape[1])

    def encode(self, source: Source) -> Layouts[Any]:
        """Each layout in its form."""
        if source.drafts is not None:
            return passes.narrow(source.drafts, source.amaxes, self.backend)
        return passes.encode(
            source.matrix,
            source.groups,
            source.encoded_specs,
            source.amaxes,
            *self._noise(source),
            self.backend,
            source.forms,
        )

    def decoded(self, role: Role, rowwise: Packed, groups: RowGroups, cols: int) -> Source:
        """A forward operand's values, to make the backward pass's operand from."""
        matrix = passes.decode(rowwise, groups, cols, self.backend)
        return Source(role, matrix, groups, (None, getattr(self.recipe, f"{role}_t")))

    def record(self, recorder: Recorder | None, source: Source, operands: Layouts[Any]) -> None:
        """Add the row-wise operand's statistics, or the transposed one's where only that was made."""
        tensor = _STATISTICS_NAMES[source.role]
        if recorder is None or not recorder.wants(tensor):
            return
        transposed = operands[0] is None
        operand, spec = in_four_bits(operands[transposed]), source.specs[transposed]
        if getattr(self.recipe, source.role) is None and getattr(self.recipe, f"{source.role}_t") is None:
            recorder.note_unquantized(tensor)
        replica = not self.plan.leads and self.plan.sharded_axis(source.role) is None
        if operand is not None and spec is not None and not replica:
            sums = passes.compare(source.matrix, source.groups, spec, operand, transposed, self.backend)
            recorder.add(tensor, sums, None if source.groups.offsets is None else self.plan.first_expert)

    def gather(self, role: Role, operand: Operand, transposed: bool) -> Pending[Operand]:
        """All ranks' tokens of an operand. One in high precision is never transposed."""
        if not self.plan.gathers(role):
            return Pending(lambda: operand)
        if isinstance(operand, torch.Tensor):
            return Pending(all_gather_rows(operand, self.plan.group).wait)
        if isinstance(operand, ForwardOperand):
            pending: Pending[Any] = self.gather(role, operand.rowwise, transposed=False)
            return Pending(lambda: ForwardOperand(pending.wait()))
        assert isinstance(operand, Packed)
        per_row = getattr(self.recipe, f"{role}_t" if transposed else role).tensor_scale == "row"
        return Pending(gather_packed(operand, self.plan.group, transposed, per_row).wait)
