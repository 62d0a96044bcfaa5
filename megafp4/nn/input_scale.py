"""A layer's activation scale: the amaxes that it has seen, and the one that it is frozen at."""

from __future__ import annotations

import functools
import weakref
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from megafp4.clock import at_fixed_address
from megafp4.machine.pytorch import disable_modes, uncompiled

_frozen_scales: weakref.WeakSet[InputScale] = weakref.WeakSet()


@functools.cache
def _follow_optimizers() -> None:
    # Between steps a scale stands still, so that a recompute, a sampler and an export all quantize as the forward pass.
    @uncompiled
    def raise_frozen_scales(*_: Any) -> None:
        if scales := list(_frozen_scales):
            frozen: list[Any] = [scale.frozen_amax for scale in scales]
            torch._foreach_maximum_(frozen, [scale.seen[2:, None] for scale in scales])
        for scale in scales:
            scale._has_met_a_step = True

    register_optimizer_step_post_hook(raise_frozen_scales)


class InputScale:
    """A layer's calibration: the largest input amax that it has recorded, and the one that it is frozen at.

    It records every call while `recording`. While `tracking`, it records the finite inputs of calls with gradients, and
    each step of an optimizer raises the frozen amax to those.

    Attributes:
        seen: On the layer's device, the largest amax in all, the largest since the ranks last agreed, and the largest
            that training has met since the scale was set; or -1.
        frozen_amax: `frozen` as a tensor on that device.
    """

    def __init__(self) -> None:
        self.recording = self.tracking = self._has_met_a_step = False
        with torch.inference_mode(False), disable_modes():  # real even in a model of fake tensors
            self.seen = at_fixed_address(torch.full((3,), -1.0, dtype=torch.float32, device="cpu"))
        self.frozen_amax: torch.Tensor | None = None

    def __getstate__(self) -> dict[str, Any]:
        with disable_modes():
            return {name: getattr(self, name) for name in ("recording", "tracking", "largest", "frozen", "is_trained")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        InputScale.__init__(self)
        with disable_modes():
            for name, value in state.items():
                setattr(self, name, value)

    def move_to(self, device: torch.device) -> None:
        """Keep the tensors on `device`."""
        with torch.inference_mode(False):
            self.seen = at_fixed_address(self.seen.to(device))
            self.frozen_amax = None if self.frozen_amax is None else self.frozen_amax.to(device)

    @property
    def largest(self) -> torch.Tensor | None:
        """The recorded amax, if there is one. Reading it waits for the device."""
        largest = self.seen[0].to("cpu", copy=True)
        return None if largest < 0 else largest

    @largest.setter
    def largest(self, amax: torch.Tensor | float | None) -> None:
        self.seen[0], self.seen[1] = -1.0 if amax is None else float(amax), -1.0

    @property
    def is_of_one_rank(self) -> bool:
        """Whether it has tracked a call since the ranks last agreed on `largest`."""
        return bool(self.seen[1] >= 0)

    @property
    def frozen(self) -> float | None:
        """The amax that stands for the input's own, if any. Reading it waits for the device."""
        return None if self.frozen_amax is None else self.frozen_amax.item()

    @frozen.setter
    def frozen(self, amax: float | None) -> None:
        with torch.inference_mode(False):
            self.frozen_amax = None if amax is None else self.seen.new_full((1, 1), amax)
        self.is_trained = False
        if amax is None:
            _frozen_scales.discard(self)
        else:
            self.tracking = True
            _frozen_scales.add(self)
            _follow_optimizers()

    @property
    def is_trained(self) -> bool:
        """Whether the model has been trained since this scale was frozen."""
        return self._has_met_a_step and bool(self.seen[2] >= 0)

    @is_trained.setter
    def is_trained(self, is_trained: bool) -> None:
        self._has_met_a_step, self.seen[2] = is_trained, 0.0 if is_trained else -1.0

    @property
    def calibration(self) -> torch.Tensor:
        """What a `state_dict` holds: `frozen`, or 0 for none, and `is_trained`."""
        return self.seen.new_tensor([self.frozen or 0.0, self.is_trained])

    @calibration.setter
    def calibration(self, stored: torch.Tensor) -> None:
        amax, is_trained = stored.tolist()
        self.frozen, self.is_trained = amax or None, bool(is_trained)

    def observe(self, amax: torch.Tensor) -> None:
        """Raise the record to the largest of a call's input amaxes."""
        if amax.numel() and self.recording:
            self.seen[:2].clamp_(min=amax.amax().to(self.seen.device))
        elif amax.numel():
            self.seen.clamp_(min=amax.amax().nan_to_num_(0, 0).to(self.seen.device))
