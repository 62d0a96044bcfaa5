"""How a layer quantizes its input, weight and gradient: resolved once for each recipe, plan and backend."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from megafp4.backends import Backend
from megafp4.backends.encoding import NO_AMAXES, Encoder, Encoding, Target, measure, share_amax
from megafp4.backends.kernels import compare, decode_matrix
from megafp4.backends.products import Products, multiplies_as_values
from megafp4.clock import hash64
from megafp4.format import BLOCK, UNSHARDED, Draw, Form, Layout, Layouts, QuantizedOperand, QuantSpec, RowGroups
from megafp4.format.layout import as_matrix
from megafp4.nn.plan import Plan, Role
from megafp4.parallel import all_gather_rows, gather_packed, reduce_amaxes
from megafp4.recipe import Recipe
from megafp4.recipe.recipe import GEMMS
from megafp4.stats.collector import Recorder

_PARTNERS = {operand: other for pair in GEMMS.values() for operand, other in (pair, pair[::-1])}


@dataclass
class InputScale:
    """A layer's calibration: the largest input amax that it has recorded, and the one that it is frozen at.

    It records every call while `recording`. While `tracking`, it records the finite inputs of calls with gradients.
    `is_of_one_rank` says that it has tracked a call since the ranks last agreed on `largest`.
    """

    recording: bool = False
    tracking: bool = False
    largest: torch.Tensor | None = None
    frozen: float | None = None
    is_of_one_rank: bool = False

    @property
    def given_amax(self) -> float | None:
        """The amax that stands for the input's own, if any."""
        return None if self.recording else self.frozen

    def observe(self, encoding: Encoding | None, grad_enabled: bool) -> None:
        """Raise `largest` to the amax of a call's input, if that call is one to record."""
        amax = encoding.amax(False) if encoding and (self.recording or (self.tracking and grad_enabled)) else None
        if amax is None or amax.numel() == 0:
            return
        seen = amax.amax() if self.recording else amax.amax().nan_to_num_(0, 0)
        self.is_of_one_rank = not self.recording
        if self.largest is None or self.largest.is_meta:
            self.largest = seen
        else:
            # In place, so that a replayed CUDA graph goes on recording.
            self.largest = self.largest.to(seen.device).clamp_(min=seen)


class Quantizer:
    """Quantizes, gathers and records the tensor of one `role` in the layer called `name`."""

    def __init__(self, name: str, role: Role, recipe: Recipe, plan: Plan, backend: Backend) -> None:
        self.name, self.role, self.plan, self.backend = name, role, plan, backend
        self.specs: Layouts[QuantSpec] = Layouts(getattr(recipe, role), getattr(recipe, f"{role}_t"))
        rowwise, transposed = self.specs
        # Equal 16×16 specs promise the same values in both layouts, and so the same noise.
        twins = transposed is not None and transposed.tiled and transposed == rowwise
        self.keys = hash64(name, role), hash64(name, role if twins else f"{role}_t")
        self.layouts_share_amax = share_amax(rowwise, transposed)
        self.random = any(spec.random for spec in self.specs if spec)
        self.drafts, self.travels = recipe.drafts(role), recipe.travels(role)
        self.gathered, self.follows_forward = plan.gathers(role), role != "gradient" and recipe.follows_forward(role)
        axis = plan.sharded_axis(role)
        self.is_replica, self.is_whole = axis is None and not plan.is_first_rank, axis is None and not plan.first_expert
        # The layouts whose amax is the largest over all ranks. A gathered operand has one tensor scale for all ranks'
        # tokens, so there it is not optional. A row's own amax is shared only where the row is cut.
        shares = axis is not None and (recipe.invariant or self.gathered)
        layouts = enumerate(self.specs) if shares else ()
        self.shared = [index for index, spec in layouts if spec and (spec.one_scale or axis != index)]
        self._encoders: dict[Any, Encoder | None] = {(None, None): None}

    def encoder(self, rowwise: Target | None, transposed: Target | None) -> Encoder | None:
        """Return the encoder for these layouts, or None if there is none to make."""
        if (rowwise, transposed) not in self._encoders:
            self._encoders[rowwise, transposed] = Encoder(self.backend, Layouts(rowwise, transposed))
        return self._encoders[rowwise, transposed]

    def start(
        self, operand: QuantizedOperand, encoder: Encoder | None, draw: Draw, frozen_amax: float | None = None
    ) -> Encoding | None:
        """Begin to make those layouts of `encoder` that `operand` lacks, if any. `finish` completes the work."""
        rowwise, transposed = (None, None) if encoder is None else encoder.targets
        if (rowwise and operand.rowwise) or (transposed and operand.transposed):
            rowwise, transposed = None if operand.rowwise else rowwise, None if operand.transposed else transposed
            encoder = self.encoder(rowwise, transposed)
        if encoder is None:
            return None
        groups, given = operand.groups, NO_AMAXES
        x = operand.producer or (
            decode_matrix(self.backend, operand) if operand.source is None else as_matrix(operand.source)
        )
        if frozen_amax is not None and rowwise and rowwise.spec.one_scale:
            given = Layouts(torch.full((groups.size, 1), frozen_amax, dtype=torch.float32, device=operand.device))
        elif operand.amax is not None and operand.source is not None and self.layouts_share_amax and not rowwise:
            given = Layouts(transposed=operand.amax)
        whole = self.is_whole
        place = UNSHARDED if whole else self.plan.placement(self.role, groups.rows // groups.size, operand.shape[-1])
        return encoder.start(operand, x, draw, place, given)

    def share_scale(self, encoding: Encoding | None, others: Sequence[torch.Tensor]) -> None:
        """Raise the row-wise amax to that of the `others`: matrices that share its tensor scale."""
        amax, spec = None if encoding is None else encoding.amax(False), self.specs.rowwise
        if amax is not None and spec is not None and spec.one_scale:
            for other in others:
                amax.clamp_(min=measure(self.backend, other, RowGroups.dense(len(other)), spec, transposed=False))

    def check_tokens(self, tokens: int, rowwise: bool, transposed: bool) -> None:
        """Refuse to gather `tokens` from each rank if that would cut the blocks of one of these layouts."""
        cut = (transposed and self.specs.transposed) or (rowwise and self.specs.rowwise and self.specs.rowwise.tiled)
        if tokens % BLOCK and self.gathered and cut:
            raise ValueError(
                f"{self.name}: sequence parallelism with {tokens} tokens on each rank would cut a block of {BLOCK}: "
                f"use a multiple of {BLOCK * self.plan.ranks} tokens in all"
            )

    def gather(self, operand: QuantizedOperand, transposed: bool) -> Callable[[], QuantizedOperand]:
        """Under sequence parallelism, start to gather all ranks' tokens for a GEMM. Return what waits for them."""
        if not self.gathered:
            return lambda: operand
        (layout, transposed), rows = operand.best_layout(transposed), operand.groups.rows * self.plan.ranks
        whole = functools.partial(QuantizedOperand, (rows, operand.shape[-1]), RowGroups.dense(rows))
        if layout is None:
            floats = all_gather_rows(operand.matrix(), self.plan.group)
            return lambda: whole(source=floats.wait())
        packed = gather_packed(layout.packed, self.plan.group, transposed, layout.spec.tensor_scale == "row")
        if transposed:
            return lambda: whole(transposed=Layout(layout.spec, packed.wait()))
        return lambda: whole(rowwise=Layout(layout.spec, packed.wait()))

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


class Schedule(NamedTuple):
    """Which layouts a call makes in which pass, and how it multiplies them. The late ones are made only if missing."""

    needs_dx: bool
    needs_dw: bool
    input: Encoder | None
    weight: Encoder | None
    gradient: Encoder | None
    late_input: Encoder | None
    late_weight: Encoder | None
    backward_is_random: bool
    products: Products


class ResolvedLayer:
    """The quantizers of the layer called `name`, under the `recipe` of one phase of training."""

    def __init__(self, name: str, recipe: Recipe, plan: Plan, backend: Backend) -> None:
        self.name, self.recipe, self.plan, self.backend = name, recipe, plan, backend
        self.input = Quantizer(name, "input", recipe, plan, backend)
        self.weight = Quantizer(name, "weight", recipe, plan, backend)
        self.gradient = Quantizer(name, "gradient", recipe, plan, backend)
        self.noise_changes_output = not recipe.random_operands.isdisjoint(GEMMS["forward"])
        self._schedules: dict[tuple[Any, ...], Schedule] = {}

    def finish(self, x: Encoding | None, weight: Encoding | None, gradient: Encoding | None = None) -> None:
        """Reduce the shared amaxes over the ranks with at most one collective, and give the operands their layouts."""
        if self.plan.split is not None:
            started = (self.input, x), (self.weight, weight), (self.gradient, gradient)
            amaxes = [each.amax(layout) for quantizer, each in started if each for layout in quantizer.shared]
            reduce_amaxes([amax for amax in amaxes if amax is not None], self.plan.group)
        for encoding in (x, weight, gradient):
            if encoding is not None:
                encoding.finish()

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
        gradients = target(gradient, False, needs_dx, False), target(gradient, True, needs_dw, False)
        late = target(x, True, needs_dw, False), target(weight, True, needs_dx, caches_weight)
        return Schedule(
            needs_dx,
            needs_dw,
            x.encoder(target(x, False, True, x.follows_forward), early_input),
            weight.encoder(target(weight, False, True, caches_weight or weight.follows_forward), early_weight),
            gradient.encoder(*gradients),
            x.encoder(None, late[0]),
            weight.encoder(None, late[1]),
            backward_is_random=any(each.spec.random for each in (*gradients, *late) if each),
            products=Products(self.backend, dtype, as_values=best is Form.DECODED),
        )

    def _form(self, name: str, best: Form, needs_codes: bool) -> Form:
        """Return the form for the recipe's operand `name`, given the `best` one for two quantized operands."""
        specs = getattr(self.recipe, name), getattr(self.recipe, _PARTNERS[name])
        if best is Form.DECODED and all(specs) and multiplies_as_values(*specs):
            return Form.DECODED_AND_PACKED if needs_codes else Form.DECODED
        # The contraction over tokens needs their padding. So do decoding, and the statistics of a lone `weight_t`.
        decoded_later = name in GEMMS["forward"] and self.recipe.follows_forward(name)
        padded = name in GEMMS["weight gradient"] or decoded_later or (name == "weight_t" and not self.recipe.weight)
        return Form.COMPACT if best is Form.COMPACT and all(specs) and not padded else Form.PACKED
