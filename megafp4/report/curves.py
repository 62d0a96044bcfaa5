"""Line charts of values by step."""

from __future__ import annotations

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from megafp4.report.markup import Markup, tag

MAX_POINTS = 400
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6a3d9a", "#555555")
# Each in matplotlib's words and in CSS's.
_DASHES = ("solid", "dashed", "dotted")
_STYLE = {"font.size": 8, "svg.fonttype": "none", "svg.hashsalt": "", "axes.grid": True, "grid.color": "#e3e6ea"}


@dataclass(frozen=True)
class Curve:
    """One line of a chart.

    Attributes:
        run: The run's position in the report, which picks the line's colour and dashes.
        name: The run's name.
        values: The values by step.
    """

    run: int
    name: str
    values: dict[int, float]


def _pen(run: int) -> tuple[str, str]:
    round_, colour = divmod(run, len(_COLOURS))
    return _COLOURS[colour], _DASHES[round_ % len(_DASHES)]


def swatch(run: int) -> Markup:
    """Return a short sample of the line of the run at position `run`, to put beside its name."""
    colour, dashes = _pen(run)
    return tag("span", class_="swatch", style=f"border-top: 3px {dashes} {colour}")


def _draw(axes: Axes, curve: Curve, band: bool) -> np.ndarray:
    """Draw `curve` as at most `MAX_POINTS` means of consecutive steps. Return the values that the axis must show."""
    parts = np.array_split(np.array(list(curve.values.items())), min(len(curve.values), MAX_POINTS))
    steps = np.array([part[:, 0].mean() for part in parts])
    finite = [part[np.isfinite(part[:, 1]), 1] for part in parts]
    mean, least, greatest = np.array([(v.mean(), v.min(), v.max()) if len(v) else [np.nan] * 3 for v in finite]).T
    colour, dashes = _pen(curve.run)
    # A point between two gaps would not show as a line.
    marked = np.isnan(np.r_[np.nan, mean[:-1]]) & np.isnan(np.r_[mean[1:], np.nan]) | (len(parts) <= 40)
    axes.plot(steps, mean, "o", color=colour, linestyle=dashes, lw=1, ms=3, markevery=marked, label=curve.name)
    if band and len(curve.values) > MAX_POINTS:
        axes.fill_between(steps, least, greatest, color=colour, alpha=0.22)
    if len(broken := steps[[len(values) < len(part) for values, part in zip(finite, parts, strict=True)]]):
        axes.scatter(broken, np.full(len(broken), 0.98), 16, colour, marker="x", transform=axes.get_xaxis_transform())
    # The band is cut off at the top, so that a spike does not flatten the curves.
    return np.append(mean, least if band else 0)


def figure_of(curves: Sequence[Curve], gap: bool) -> Figure:
    """Return the figure of `chart`."""
    figure = Figure(figsize=(5.8, 3.2))
    axes = figure.add_axes((0.12, 0.13, 0.85, 0.81), xlabel="step")
    shown = np.concatenate([_draw(axes, curve, band=not gap) for curve in curves])
    if len(shown := shown[np.isfinite(shown)]):
        low, high = shown.min(), shown.max()
        margin = max(0.04 * (high - low), 1e-4 * abs(high), 1e-9)
        if low > 0 and high > 30 * low:  # one run that blew up must not flatten the others
            axes.set(yscale="log", ylim=(low / 1.3, high * 1.3))
        else:
            axes.set_ylim(low - margin, high + margin)
    if gap:
        axes.axhline(0, color="#7c858f", lw=0.8)
    axes.set_xlim(left=min(0, *(min(curve.values) for curve in curves)))
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    return figure


def chart(title: str, curves: Sequence[Curve], gap: bool = False) -> Markup:
    """Return a figure that draws `curves` against the step, under the caption `title`.

    Set `gap` for differences between runs. The axis then includes zero, and a long run gets no band of its extremes,
    which would hide a difference far smaller than the noise.
    """
    curves = [curve for curve in curves if curve.values]
    if not curves:
        return tag("figure", tag("figcaption", title), tag("p", "None was logged."))
    with matplotlib.rc_context(_STYLE), io.BytesIO() as svg:  # type: ignore[arg-type]
        figure_of(curves, gap).savefig(svg, format="svg", metadata={"Date": None})
        address = "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()
    return tag("figure", tag("figcaption", title), tag("img", src=address, alt=", ".join(each.name for each in curves)))
