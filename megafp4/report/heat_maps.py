"""Heat maps drawn side by side, with one row for each layer."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from megafp4.report.colours import LEVELS, NOT_FINITE, Scale
from megafp4.report.markup import Markup, number, tag

_WIDTH, _LABELS, _PANEL, _GAP, _TOP = 1180, 310, 270, 22, 54
_LONGEST_LABEL = 50


@dataclass(frozen=True)
class Panel:
    """One heat map.

    Attributes:
        title: Its heading.
        values: The cells, [layers, columns], with NaN where nothing was logged.
        scale: The colour scale.
        axis: What the columns are, such as "step" or "expert".
        columns: Each column's label.
        not_finite: A mask, [layers, columns], of the cells in which a value was not finite.
    """

    title: str
    values: np.ndarray
    scale: Scale
    axis: str
    columns: Sequence[int]
    not_finite: np.ndarray | None = None


def _image(scale: Scale, levels: np.ndarray, y: float, height: float) -> Markup:
    return tag("image", href=scale.image(levels), y=y, width=_PANEL, height=height, preserveAspectRatio="none")


def _draw(panel: Panel, height: float) -> list[Markup]:
    scale, levels = panel.scale, panel.scale.levels(panel.values)
    if panel.not_finite is not None:
        levels[panel.not_finite] = NOT_FINITE
    parts = [
        tag("text", panel.title, y=12, class_="heading"),
        _image(scale, np.arange(LEVELS if scale.start != scale.end else 1)[None], 20, 8),
        tag("text", number(scale.start), y=42),
        tag("text", "logarithmic" if scale.logarithmic else "", x=_PANEL / 2, y=42, text_anchor="middle"),
        tag("text", number(scale.end) + "+" * scale.diverging, x=_PANEL, y=42, text_anchor="end"),
        _image(scale, levels, _TOP, height),
        tag("text", panel.axis, x=_PANEL / 2, y=_TOP + height + 30, text_anchor="middle"),
    ]
    count = len(panel.columns)
    for column in range(count) if count <= 4 else (round(part * (count - 1) / 3) for part in range(4)):
        x, label = _PANEL * (column + 0.5) / count, f"{panel.columns[column]:,}"
        parts.append(tag("path", d=f"M{x:.1f} {_TOP + height:.1f}v4", class_="zero"))
        # The outer labels stay inside their panel, clear of its neighbour's.
        x = min(max(x, 3.3 * len(label)), _PANEL - 3.3 * len(label))
        parts.append(tag("text", label, x=x, y=_TOP + height + 16, text_anchor="middle"))
    return parts


def _tooltip(layer: str, row: int, panels: Sequence[Panel]) -> str:
    lines = [layer]
    for panel in panels:
        values = panel.values[row]
        if len(finite := values[np.isfinite(values)]):
            lines.append(f"{panel.title}: {number(finite.min())} to {number(finite.max())}")
    return "\n".join(lines)


def heat_maps(caption: Sequence[str], layers: Sequence[str], panels: Sequence[Panel]) -> Markup:
    """Return a figure with `panels` side by side. `layers` names their rows, and the parts of `caption` go above."""
    row_height = min(max(800 // len(layers), 2), 14)
    height, label_every = row_height * len(layers), math.ceil(12 / row_height)
    parts = [
        tag("g", *_draw(panel, height), transform=f"translate({_LABELS + position * (_PANEL + _GAP)})")
        for position, panel in enumerate(panels)
    ]
    for row, layer in enumerate(layers):
        y = _TOP + row * row_height
        if row % label_every == 0:
            label = layer if len(layer) <= _LONGEST_LABEL else "…" + layer[1 - _LONGEST_LABEL :]
            parts.append(tag("text", label, x=_LABELS - 8, y=y + row_height / 2 + 4, text_anchor="end"))
        parts.append(tag("rect", tag("title", _tooltip(layer, row, panels)), y=y, width=_WIDTH, height=row_height))
    figure = tag("svg", *parts, viewBox=f"0 0 {_WIDTH} {_TOP + height + 36}", role="img")
    return tag("figure", tag("figcaption", *caption), figure, class_="map")
