"""How a layer quantizes its input, weight and gradient: resolved once for each recipe, plan and backend."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from megafp4.backends import Backend
from megafp4.backends.encoding import Encoding, Target, measure, share_amax
from megafp4.clock import hash64
from megafp4.format import BLOCK, UNSHARDED, Draw, Form, Layout, Layouts, QuantizedOperand, QuantSpec, RowGroups
from megafp4.nn.plan import Plan, Role
from megafp4.ops.kernels import compare, decode_matrix
from megafp4.ops.products import Products
from megafp4.parallel import Pending, all_gather_rows, gather_packed, reduce_amaxes
from megafp4.recipe import Recipe
from megafp4.recipe.recipe import GEMMS
from megafp4.stats.collector import Recorder

_NO_AMAXES: Layouts[torch.Tensor] = Layouts()
_PARTNERS = {operand: other for pair in GEMMS.values() for operand, other in (pair, pair[::-1])}


@dataclass
class InputScale:
    """A layer's calibration: the largest input amax that it has recorded, and the one that it is frozen at.

    It records every call while `recording`. While `tracking`, it records the finite inputs of calls with gradients.
    """

    recording: bool = False
    tracking: bool = False
    largest: torch.Tensor | None = None
    frozen: float | None = None

    @property
    def given_amax(self) -> float | None:
        """The amax that stands for the input's own, if any."""
        return None if self.recording else self.frozen

    def observe(self, amax: torch.Tensor | None, grad_enabled: bool) -> None:
        """Raise `largest` to a call's `amax`, if that call is one to record."""
        if not (self.recording or (self.tracking and grad_enabled)) or amax is None or amax.numel() == 0:
            return
        seen = amax.amax() if self.recording else amax.amax().nan_to_num_(0, 0)
        # In place, so that a replayed CUDA graph goes on recording.
        first = self.largest is None or self.largest.is_meta
        self.largest = seen if first else self.largest.to(seen.device).clamp_(min=seen)  # type: ignore[union-attr]


class Quantizer:
    """Quantizes, gathers and records the tensor of one `role` in the layer called `name`."""

    def __init__(self, name: str, role: Role, recipe: Recipe, plan: Plan, backend: Backend) -> None:
        self.name, self.role, self.plan, self.backend = name, role, plan, backend
        self.specs: Layouts[QuantSpec] = Layouts(getattr(recipe, role), getattr(recipe, f"{role}_t"))
        rowwise, transposed = self.specs
        # Equal 16×16 specs promise the same values in both layouts, and so the same noise.
        twins = transposed is not None and transposed.tiled and transposed == rowwise
        self.keys = hash64(name, role), hash64(name, role if twins else f"{role}_t")
        self.layouts_share_amax = rowwise is not None and transposed is not None and share_amax(rowwise, transposed)
        self.random = any(spec.random for spec in self.specs if spec)
        self.gathered, self.follows_forward = plan.gathers(role), role != "gradient" and recipe.follows_forward(role)
        axis = plan.sharded_axis(role)
        self.is_replica, self.is_whole = axis is None and not plan.is_first_rank, axis is None and not plan.first_expert
        # The layouts whose amax is the largest over all ranks. A gathered operand has one tensor scale for all ranks'
        # tokens, so there it is not optional. A row's own amax is shared only where the row is cut.
        shares = axis is not None and (recipe.invariant or self.gathered)
        layouts = enumerate(self.specs) if shares else ()
        self.shared = [index for index, spec in layouts if spec and (spec.one_scale or axis != index)]

    def start(
        self, operand: QuantizedOperand, targets: Layouts[Target], draw: Draw, frozen_amax: float | None = None
    ) -> Started | None:
        """Begin to make those of `targets` that `operand` lacks, if any. `finish` completes the work."""
        rowwise, transposed = None if operand.rowwise else targets[0], None if operand.transposed else targets[1]
        if rowwise is None and transposed is None:
            return None
        groups, given = operand.groups, _NO_AMAXES
        x = decode_matrix(self.backend, operand) if operand.source is None else operand.matrix()
        if rowwise and frozen_amax is not None and rowwise.spec.one_scale:
            given = Layouts(x.new_full((groups.size, 1), frozen_amax, dtype=torch.float32))
        elif operand.amax is not None and operand.source is not None and self.layouts_share_amax:
            given = Layouts(transposed=operand.amax)
        place = UNSHARDED if self.is_whole else self.plan.placement(self.role, groups.rows // groups.size, x.shape[1])
        return Started(self, operand, Encoding(self.backend, x, groups, (rowwise, transposed), draw, place, given))

    def share_scale(self, started: Started | None, others: Sequence[torch.Tensor]) -> None:
        """Raise the row-wise amax to that of the `others`: matrices that share its tensor scale."""
        amax, spec = None if started is None else started.encoding.amaxes[0], self.specs.rowwise
        if amax is not None and spec is not None and spec.one_scale:
            for other in others:
                amax.clamp_(min=measure(self.backend, other, RowGroups.dense(len(other)), spec, transposed=False))

    def check_tokens(self, tokens: int, targets: Layouts[Target]) -> None:
        """Refuse to gather `tokens` from each rank if that would cut the blocks of one of `targets`."""
        rowwise, transposed = targets
        if tokens % BLOCK and self.gathered and (transposed or (rowwise and rowwise.spec.tiled)):
            raise ValueError(
                f"{self.name}: sequence parallelism with {tokens} tokens on each rank would cut a block of {BLOCK}: "
                f"use a multiple of {BLOCK * self.plan.ranks} tokens in all"
            )

    def gather(self, operand: QuantizedOperand, transposed: bool) -> Pending[QuantizedOperand]:
        """Start to gather all ranks' tokens of what a GEMM takes for this layout, under sequence parallelism."""
        if not self.gathered:
            return Pending(lambda: operand)
        (layout, transposed), rows = operand.best_layout(transposed), operand.groups.rows * self.plan.ranks
        whole = functools.partial(QuantizedOperand, (rows, operand.shape[-1]), RowGroups.dense(rows))
        if layout is None:
            floats = all_gather_rows(operand.matrix(), self.plan.group)
            return Pending(lambda: whole(source=floats.wait()))
        packed = gather_packed(layout.packed, self.plan.group, transposed, layout.spec.tensor_scale == "row")
        if transposed:
            return Pending(lambda: whole(transposed=Layout(layout.spec, packed.wait())))
        return Pending(lambda: whole(rowwise=Layout(layout.spec, packed.wait())))

    def record(self, recorder: Recorder | None, operand: QuantizedOperand) -> None:
        """Add the statistics of the row-wise layout, or of the transposed one where there is only that."""
        tensor, layout = "activation" if self.role == "input" else self.role, operand.rowwise or operand.transposed
        if recorder is None or not recorder.wants(tensor):
            return
        if not any(self.specs):
            recorder.note_unquantized(tensor)
        if layout is not None and operand.source is not None and not self.is_replica:
            sums = compare(self.backend, operand.matrix(), operand.groups, layout, operand.rowwise is None)
            recorder.add(tensor, sums, None if operand.groups.offsets is None else self.plan.first_expert)


class Started(NamedTuple):
    """An operand whose amaxes have been measured, and whose missing layouts `finish` will make."""

    quantizer: Quantizer
    operand: QuantizedOperand
    encoding: Encoding


def finish(*started: Started | None) -> None:
    """Reduce the shared amaxes over the ranks with at most one collective, and give each operand its new layouts."""
    work = [each for each in started if each is not None]
    if work and (plan := work[0].quantizer.plan).split is not None:
        amaxes = [each.encoding.amaxes[index] for each in work for index in each.quantizer.shared]
        reduce_amaxes([amax for amax in amaxes if amax is not None], plan.group)
    for _, operand, encoding in work:
        rowwise, transposed = encoding.finish()
        if rowwise is not None:
            plain = rowwise.spec.one_scale and not rowwise.spec.hadamard
            operand.rowwise, operand.amax = rowwise, encoding.amaxes[0] if plain else None
        operand.transposed = transposed or operand.transposed


class Schedule(NamedTuple):
    """Which layouts a call makes in which pass, and how it multiplies them. The late ones are made only if missing."""

    needs_dx: bool
    needs_dw: bool
    input: Layouts[Target]
    weight: Layouts[Target]
    gradient: Layouts[Target]
    late_input: Layouts[Target]
    late_weight: Layouts[Target]
    backward_is_random: bool
    products: Products


class Layer:
    """The quantizers of the layer called `name`, under the `recipe` of one phase of training."""

    def __init__(self, name: str, recipe: Recipe, plan: Plan, backend: Backend) -> None:
        self.name, self.recipe, self.plan, self.backend = name, recipe, plan, backend
        self.input = Quantizer(name, "input", recipe, plan, backend)
        self.weight = Quantizer(name, "weight", recipe, plan, backend)
        self.gradient = Quantizer(name, "gradient", recipe, plan, backend)
        self.noise_changes_output = not recipe.random_operands.isdisjoint(GEMMS["forward"])
        self._schedules: dict[tuple[Any, ...], Schedule] = {}

    def schedule(self, *facts: Any) -> Schedule:
        """Return the schedule for a call with these facts, which are the arguments of `_new_schedule`."""
        return self._schedules.get(facts) or self._schedules.setdefault(facts, self._new_schedule(*facts))

    def _new_schedule(
        self, needs_dx: bool, needs_dw: bool, caches_weight: bool, records: bool, best: Form, dtype: torch.dtype
    ) -> Schedule:
        def target(quantizer: Quantizer, transposed: bool, wanted: bool, kept: bool, later: bool = False) -> Any:
            spec, name = quantizer.specs[transposed], quantizer.role + "_t" * transposed
            as_it_is = quantizer.gathered or (later and best is Form.DECODED)
            form = Form.PACKED if as_it_is else self._form(name, best, kept or records)
            return Target(spec, form, quantizer.keys[transposed]) if spec is not None and wanted else None

        x, weight, gradient = self.input, self.weight, self.gradient
        # What follows the forward pass is made from its decoded values, and so in the backward pass. So is a transposed
        # weight that no cache would hold, which saves its memory until then.
        early_input = target(x, True, needs_dw and not x.follows_forward, True, later=True)
        early_weight = target(weight, True, needs_dx and caches_weight and not weight.follows_forward, True, later=True)
        gradients = Layouts(target(gradient, False, needs_dx, False), target(gradient, True, needs_dw, False))
        late = target(x, True, needs_dw, False), target(weight, True, needs_dx, caches_weight)
        return Schedule(
            needs_dx,
            needs_dw,
            Layouts(target(x, False, True, x.follows_forward), early_input),
            Layouts(target(weight, False, True, caches_weight or weight.follows_forward), early_weight),
            gradients,
            Layouts(transposed=late[0]),
            Layouts(transposed=late[1]),
            backward_is_random=any(each.spec.random for each in (*gradients, *late) if each),
            products=Products(self.backend, dtype, as_values=best is Form.DECODED),
        )

    def _form(self, name: str, best: Form, needs_codes: bool) -> Form:
        """Return the form for the recipe's operand `name`, given the `best` one for two quantized operands."""
        specs = getattr(self.recipe, name), getattr(self.recipe, _PARTNERS[name])
        if best is Form.DECODED and all(spec and spec.tensor_scale != "row" for spec in specs):
            return Form.DECODED_AND_PACKED if needs_codes else Form.DECODED
        # The contraction over tokens needs their padding. So do decoding, and the statistics of a lone `weight_t`.
        decoded_later = name in GEMMS["forward"] and self.recipe.follows_forward(name)
        padded = name in GEMMS["weight gradient"] or decoded_later or (name == "weight_t" and not self.recipe.weight)
        return Form.COMPACT if best is Form.COMPACT and all(specs) and not padded else Form.PACKED
