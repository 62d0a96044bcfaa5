"""Mapping values to colours, and a grid of colours to an inline image."""

from __future__ import annotations

import base64
import io
from collections.abc import Iterable
from dataclasses import dataclass

import matplotlib
import numpy as np
from PIL import Image

LEVELS = 64
_LEAST_DECIBELS = 6
NOT_LOGGED, NOT_FINITE = LEVELS, LEVELS + 1
_SPECIAL = ((208, 212, 217), (0, 200, 220))


@dataclass(frozen=True)
class Scale:
    """A colour scale for a heat map.

    Attributes:
        start: The value that gets the first colour. So does any value beyond it.
        end: The value that gets the last colour. So does any value beyond it.
        logarithmic: Whether the colours are spaced by the values' logarithms.
        diverging: Whether the colours run from blue through white to red, instead of from light to dark.
    """

    start: float
    end: float
    logarithmic: bool = False
    diverging: bool = False

    @classmethod
    def covering(cls, grids: Iterable[np.ndarray], reverse: bool = False) -> Scale:
        """Return a scale that spans the finite values of all `grids`, and is logarithmic if they are spread widely.

        With `reverse`, the scale is linear and the lowest value is the darkest, as for decibels. A scale spans at least
        6 dB or a factor of 2, so that values which hardly differ have much the same colour.
        """
        values = np.concatenate([grid[np.isfinite(grid)] for grid in grids])
        if not len(values):
            return cls(0, 0)
        low, high, positive = float(values.min()), float(values.max()), values[values > 0]
        logarithmic = not reverse and low >= 0 and high > 0 and high > 100 * float(np.quantile(positive, 0.1))
        low = float(positive.min()) if logarithmic else low
        if reverse:
            return cls(high, min(low, high - _LEAST_DECIBELS))
        return cls(low, max(high, 2 * low), logarithmic)

    def levels(self, values: np.ndarray) -> np.ndarray:
        """Return the palette index of each of `values`, as uint8 of the same shape. NaN gets `NOT_LOGGED`."""
        ends = np.array([self.start, self.end])
        clipped = np.nan_to_num(values, nan=self.start).clip(ends.min(), ends.max())
        if self.logarithmic:
            clipped, ends = np.log(clipped), np.log(ends)
        share = (clipped - ends[0]) / ((ends[1] - ends[0]) or 1)
        return np.where(np.isnan(values), NOT_LOGGED, np.rint(share * (LEVELS - 1))).astype(np.uint8)

    def image(self, levels: np.ndarray) -> str:
        """Return a `data:` URL of a PNG with one pixel for each palette index in `levels`, [rows, columns].

        An SVG rectangle for each cell would take megabytes.
        """
        ramp = matplotlib.colormaps["RdBu_r" if self.diverging else "YlOrRd"](np.linspace(0, 1, LEVELS), bytes=True)
        image = Image.fromarray(levels.astype(np.uint8))
        image.putpalette(np.vstack([ramp[:, :3], _SPECIAL]).astype(np.uint8).tobytes())
        image.save(png := io.BytesIO(), "PNG", optimize=True)
        return "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()
