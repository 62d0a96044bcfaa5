"""The report's sections. Each public function takes the runs, and returns the HTML elements of one section."""

from __future__ import annotations

import heapq
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from megafp4.report.colours import Scale
from megafp4.report.comparison import label
from megafp4.report.curves import Curve, chart
from megafp4.report.heat_maps import Panel, heat_maps
from megafp4.report.markup import Markup, number, table, tag
from megafp4.report.runs import CURVE_TITLES, Run
from megafp4.report.statistics import TENSORS, Statistics, layer_order
from megafp4.stats.keys import StatisticKey

_MEANINGS = {
    "snr_db": "signal-to-noise ratio in dB; lower is worse",
    "underflows%": "non-zero elements that decode to zero",
    "clipped%": "elements beyond their block's range",
    "zero_scale_blocks%": "blocks whose scale is zero",
    "mse": "mean squared error",
    "amax": "largest magnitude",
    "rescaled_blocks%": "blocks that left the max rule's scale",
}
_ZERO_GRADIENTS = "zero_weight_gradients%"
_WORST = 3


def _in_order(statistics: set[str]) -> list[str]:
    return [name for name in _MEANINGS if name in statistics] + sorted(statistics - set(_MEANINGS))


def losses(runs: Sequence[Run]) -> list[Markup]:
    """Return the charts of training and validation loss, and of how far each of `runs` is from the first."""
    charts, gaps = [], []
    for title, curves in (
        ("Training loss", [Curve(position, run.name, run.loss) for position, run in enumerate(runs)]),
        ("Validation loss", [Curve(position, run.name, run.val_loss) for position, run in enumerate(runs)]),
    ):
        charts.append(chart(title, curves))
        base = curves[0].values
        differences = [
            Curve(
                curve.run, curve.name, {step: loss - base[step] for step, loss in curve.values.items() if step in base}
            )
            for curve in curves[1:]
        ]
        if any(curve.values for curve in differences):
            gaps.append(chart(f"{title} minus that of {runs[0].name}", differences, gap=True))
    note = "A long run is drawn as a mean within a band of its extremes. × marks a loss that was not finite."
    return [tag("h2", "Loss"), tag("p", note), tag("div", *charts, *gaps, class_="charts")]


def training(runs: Sequence[Run]) -> list[Markup]:
    """Return the charts of the gradient norm, the learning rate, the speed and the balancing loss, where logged."""
    charts = [
        chart(title, [Curve(position, run.name, run.curves.get(key, {})) for position, run in enumerate(runs)])
        for key, title in CURVE_TITLES.items()
        if any(run.curves.get(key) for run in runs)
    ]
    return [tag("h2", "Training"), tag("div", *charts, class_="charts")] if charts else []


def _worst_cell(statistic: str, entries: list[tuple[StatisticKey, float]]) -> Markup:
    if statistic == "snr_db":
        # An exact tensor's ratio is infinite, and logged as null too.
        ranked = [(-value, key, value) for key, value in entries if not math.isnan(value)]
    else:
        ranked = [(math.inf if math.isnan(value) else value, key, value) for key, value in entries if value != 0]
    lines = [
        tag(
            "div",
            tag("b", number(value)),
            tag("span", key.layer + ("" if key.expert is None else f", expert {key.expert}")),
        )
        for _, key, value in heapq.nlargest(_WORST, ranked, key=lambda entry: entry[0])
    ]
    return tag("div", *lines) if lines else tag("i", "all 0" if entries and statistic != "snr_db" else "")


def _worst_table(statistics: Statistics, experts: bool) -> Markup | None:
    cells: defaultdict[tuple[str, str], list[tuple[StatisticKey, float]]] = defaultdict(list)
    for key, row in statistics.index.items():
        tensor = "weight" if key.statistic == _ZERO_GRADIENTS else key.tensor
        # A block that left the max scale is no fault.
        if tensor and (key.expert is not None) == experts and key.statistic != "rescaled_blocks%":
            cells[key.statistic, tensor].append((key, float(statistics.late[row])))
    rows = [
        (name, *(_worst_cell(name, cells[name, tensor]) for tensor in TENSORS))
        for name in _in_order({name for name, _ in cells})
    ]
    return table(("", *TENSORS), rows, "worst") if rows else None


def worst_layers(runs: Sequence[Run]) -> list[Markup]:
    """Return tables of the worst layers and experts by each statistic, for those `runs` that logged any."""
    parts: list[Markup] = []
    for kind in ("layers", "experts"):
        for position, run in enumerate(runs):
            if worst := _worst_table(run.statistics, experts=kind == "experts"):
                opened = {} if parts else {"open": ""}
                parts.append(tag("details", tag("summary", *label(position, run), f": {kind}"), worst, **opened))
    note = f"The worst {_WORST} by each statistic, averaged over the last fifth of the steps that logged it."
    return [tag("h2", "Worst layers"), tag("p", note), *parts] if parts else []


class _Grid(NamedTuple):
    """One statistic of one tensor. Both arrays are [layers, columns of steps]."""

    means: np.ndarray
    not_finite: np.ndarray


def _by_step(statistics: Statistics, name: str) -> tuple[list[str], dict[str, _Grid]]:
    """Return the layers that logged the statistic `name`, and its grid for each of the tensors that has one."""
    keys = [key for key in statistics.index if key.statistic == name and key.expert is None and key.tensor]
    layers, grids = sorted({key.layer for key in keys}, key=layer_order), {}
    for tensor in TENSORS:
        rows = np.array(
            [statistics.index.get(StatisticKey(layer, None, tensor, name), -1) for layer in layers], dtype=int
        )
        if (logged := rows[:, None] >= 0).any():
            means = np.where(logged, statistics.means[rows], np.nan)
            grids[tensor] = _Grid(means, logged & statistics.not_finite[rows])
    return layers, grids


def layers_by_step(runs: Sequence[Run]) -> list[Markup]:
    """Return heat maps of each statistic by layer and step, on colour scales that all `runs` share."""
    names = {key.statistic for run in runs for key in run.statistics.index if key.expert is None and key.tensor}
    parts: list[Markup] = []
    for name in _in_order(names):
        by_run = [_by_step(run.statistics, name) for run in runs]
        scales = {
            tensor: Scale.covering((grids[tensor].means for _, grids in by_run if tensor in grids), name == "snr_db")
            for tensor in TENSORS
            if any(tensor in grids for _, grids in by_run)
        }
        figures = []
        for position, (run, (layers, grids)) in enumerate(zip(runs, by_run, strict=True)):
            steps = run.statistics.steps
            panels = [
                Panel(tensor, grid.means, scales[tensor], "step", steps, grid.not_finite)
                for tensor, grid in grids.items()
            ]
            if panels:
                figures.append(heat_maps(label(position, run), layers, panels))
        summary = tag("summary", tag("b", name), f": {_MEANINGS[name]}" if name in _MEANINGS else "")
        parts.append(tag("details", summary, *figures, **({} if parts else {"open": ""})))
    note = "The runs share each colour scale. Grey was not logged, and cyan not finite. Point at a row for its range."
    return [tag("h2", "Layers by step"), tag("p", note if parts else "These runs logged no statistics."), *parts]


def _relative(tokens: np.ndarray) -> np.ndarray:
    """Return `tokens`, [layers, experts, ...], as multiples of an even share among the experts that were logged."""
    total, experts = np.nansum(tokens, 1, keepdims=True), np.isfinite(tokens).sum(1, keepdims=True)
    return np.divide(tokens * experts, total, out=np.full_like(tokens, np.nan), where=total > 0)


def _expert_panels(statistics: Statistics) -> tuple[list[str], list[Panel]]:
    keys = [key for key in statistics.index if key.expert is not None and key.tensor is None]
    layers = sorted({key.layer for key in keys}, key=layer_order)
    experts = sorted({key.expert for key in keys if key.expert is not None})

    def rows_of(name: str) -> np.ndarray:
        rows = [
            [statistics.index.get(StatisticKey(layer, expert, None, name), -1) for expert in experts]
            for layer in layers
        ]
        return np.array(rows, dtype=int)

    def late(rows: np.ndarray) -> np.ndarray:
        return np.where(rows >= 0, statistics.late[rows], np.nan)

    # Linears side by side that have the same tokens belong to the same experts, and share a row.
    tokens, alike = rows_of("tokens"), defaultdict(list)
    for row, layer in enumerate(layers):
        alike[layer.rpartition(".")[0] or layer, late(tokens[row]).tobytes()].append(row)
    names = [parent if len(linears) > 1 else layers[linears[0]] for (parent, _), linears in alike.items()]

    panels = []
    if ((rows := tokens[[linears[0] for linears in alike.values()]]) >= 0).any():
        busiest = np.fmax.reduce(_relative(np.where(rows[..., None] >= 0, statistics.means[rows], np.nan)), axis=1)
        panels.append(
            Panel("tokens ÷ even share", _relative(late(rows)), Scale(0, 2, diverging=True), "expert", experts)
        )
        scale = Scale.covering([busiest, np.array([1.0, 2.0])])
        panels.append(Panel("busiest expert ÷ even share", busiest, scale, "step", statistics.steps))
    if ((rows := rows_of(_ZERO_GRADIENTS)) >= 0).any():
        zeros = np.array([np.fmax.reduce(late(rows[linears])) for linears in alike.values()])
        panels.append(Panel(_ZERO_GRADIENTS, zeros, Scale(0.1, 100, logarithmic=True), "expert", experts))
    return names, panels


def expert_load(runs: Sequence[Run]) -> list[Markup]:
    """Return heat maps of the experts' tokens and zero gradients, for those `runs` that have experts."""
    figures = []
    for position, run in enumerate(runs):
        layers, panels = _expert_panels(run.statistics)
        if panels:
            figures.append(heat_maps(label(position, run), layers, panels))
    note = "The maps by expert average the last fifth of the logged steps. Dark blue is an idle expert."
    note += " Zero gradients are those of the expert's linear that has more."
    return [tag("h2", "Expert load"), tag("p", note), *figures] if figures else []
