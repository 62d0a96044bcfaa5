"""Line charts of values by step."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from megafp4.report.markup import Markup, number, tag

MAX_POINTS = 400
_WIDTH, _HEIGHT = 580, 320
_LEFT, _RIGHT, _TOP, _BOTTOM = 58, 556, 14, 280
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6a3d9a", "#555555")
_DASHES = ("none", "6 3", "2 2")

Axis = Callable[[float], float]


@dataclass(frozen=True)
class Curve:
    """One line of a chart.

    Attributes:
        run: The run's position in the report, which picks the line's colour and dashes.
        name: The text shown when the pointer is on the line.
        values: The values by step.
    """

    run: int
    name: str
    values: dict[int, float]


def _stroke(run: int) -> dict[str, str]:
    round_, colour = divmod(run, len(_COLOURS))
    return {"stroke": _COLOURS[colour], "stroke_dasharray": _DASHES[round_ % len(_DASHES)]}


def swatch(run: int) -> Markup:
    """Return a short sample of the line of the run at position `run`, to put beside its name."""
    return tag("svg", tag("path", d="M0 5H22", stroke_width=3, **_stroke(run)), width=28, height=10)


class _Point(NamedTuple):
    """A summary of consecutive steps. `mean`, `least` and `greatest` are of the finite values, or NaN without any."""

    step: float
    mean: float
    least: float
    greatest: float
    any_not_finite: bool


def _thin(values: dict[int, float]) -> list[_Point]:
    """Return `values`, which are by step, summarised in at most `MAX_POINTS` points."""
    points = []
    for part in np.array_split(np.array(list(values.items())), min(len(values), MAX_POINTS)):
        steps, logged = part.T
        finite = logged[np.isfinite(logged)]
        mean, least, greatest = (finite.mean(), finite.min(), finite.max()) if len(finite) else (np.nan,) * 3
        points.append(_Point(steps.mean(), mean, least, greatest, any_not_finite=len(finite) < len(part)))
    return points


def _ticks(low: float, high: float, whole: bool) -> list[float]:
    power = 10.0 ** math.floor(math.log10((high - low) / 6))
    gap = max(next(power * factor for factor in (1, 2, 5, 10, 20) if 6 * power * factor >= high - low), whole)
    return [gap * multiple for multiple in range(math.ceil(low / gap), math.floor(high / gap) + 1)]


def _vertical_axis(values: np.ndarray) -> tuple[Axis, list[float]]:
    finite = values[np.isfinite(values)]
    low, high = (float(finite.min()), float(finite.max())) if len(finite) else (0.0, 1.0)
    # One run that blew up must not flatten the others.
    logarithmic = low > 0 and high > 30 * low
    if logarithmic:
        low, high = math.log10(low), math.log10(high)
    margin = max(0.04 * (high - low), 1e-4 * abs(high), 1e-9)
    low, high = low - margin, high + margin

    def place(value: float) -> float:
        share = ((math.log10(value) if logarithmic else value) - low) / (high - low)
        return _BOTTOM - (_BOTTOM - _TOP) * min(share, 1)

    return place, [10**tick if logarithmic else tick for tick in _ticks(low, high, whole=logarithmic)]


def _draw(curve: Curve, points: list[_Point], x: Axis, y: Axis, band: bool) -> Markup:
    def path(stretch: list[_Point], field: str) -> str:
        return " ".join(f"{x(point.step):.1f},{y(getattr(point, field)):.1f}" for point in stretch)

    stroke, parts = _stroke(curve.run), [tag("title", curve.name)]
    for finite, group in itertools.groupby(points, key=lambda point: math.isfinite(point.mean)):
        stretch = list(group)
        if not finite:
            continue
        if band and len(curve.values) > MAX_POINTS:
            outline = f"{path(stretch, 'least')} {path(stretch[::-1], 'greatest')}"
            parts.append(tag("polygon", points=outline, fill=stroke["stroke"], stroke=stroke["stroke"]))
        parts.append(tag("polyline", points=path(stretch, "mean"), **stroke))
        if len(points) <= 40 or len(stretch) == 1:
            parts += [
                tag("circle", cx=x(point.step), cy=y(point.mean), r=2.5, fill=stroke["stroke"]) for point in stretch
            ]
    if crosses := "".join(f"M{x(point.step) - 3:.1f} 4l6 6m0-6l-6 6" for point in points if point.any_not_finite):
        parts.append(tag("path", d=crosses, stroke=stroke["stroke"], class_="not-finite"))
    return tag("g", *parts, class_="curve")


def chart(title: str, curves: Sequence[Curve], gap: bool = False) -> Markup:
    """Return a figure that draws `curves` against the step, under the caption `title`.

    Set `gap` for differences between runs. The axis then includes zero, and a long run gets no band of its extremes,
    which would hide a difference far smaller than the noise.
    """
    curves = [curve for curve in curves if curve.values]
    if not curves:
        return tag("figure", tag("figcaption", title), tag("p", "None was logged."))
    thinned = [_thin(curve.values) for curve in curves]
    first, last = min(0, *(min(curve.values) for curve in curves)), max(1, *(max(curve.values) for curve in curves))
    means = [point.mean for points in thinned for point in points]
    least = [point.least for points in thinned for point in points]
    # The band is cut off at the top, so that a spike does not flatten the curves.
    y, ticks = _vertical_axis(np.append(means, 0 if gap else least))

    def x(step: float) -> float:
        return _LEFT + (_RIGHT - _LEFT) * (step - first) / (last - first)

    parts = [tag("text", "step", x=(_LEFT + _RIGHT) / 2, y=_HEIGHT - 4, text_anchor="middle")]
    for tick in ticks:
        parts.append(tag("path", d=f"M{_LEFT} {y(tick):.1f}H{_RIGHT}", class_="grid" if tick else "zero"))
        parts.append(tag("text", number(tick, 5), x=_LEFT - 6, y=y(tick) + 4, text_anchor="end"))
    for tick in _ticks(first, last, whole=True):
        parts.append(tag("path", d=f"M{x(tick):.1f} {_TOP}V{_BOTTOM}", class_="grid"))
        parts.append(tag("text", f"{tick:,.0f}", x=x(tick), y=_BOTTOM + 16, text_anchor="middle"))
    parts += [_draw(curve, points, x, y, band=not gap) for curve, points in zip(curves, thinned, strict=True)]
    return tag("figure", tag("figcaption", title), tag("svg", *parts, viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img"))
