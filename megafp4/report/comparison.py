"""The tables that compare the runs: where each has got to, and the settings in which they differ."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence

from megafp4.report.curves import swatch
from megafp4.report.markup import Markup, number, table, tag
from megafp4.report.runs import Run

_LAST_STEPS = 10
# These say where and how a run is logged, and differ between most runs.
_UNLISTED = ("run.", "wandb.")


def label(position: int, run: Run) -> tuple[str, str]:
    """Return a sample of the line of `run`, which is at `position` in the report, and its name."""
    return swatch(position), run.name


def _last(curve: dict[int, float], count: int = 1) -> str:
    values = list(curve.values())[-count:]
    finite = [value for value in values if math.isfinite(value)]
    return f"{sum(finite) / len(finite):.4f}" if finite else "not finite" if values else "none"


def _gap(run: Run, first: Run) -> str:
    """Return how far `run` is above `first` at the last steps that both logged: in validation loss, if they can."""
    for name, ours, theirs, count in (
        ("validation", run.val_loss, first.val_loss, 1),
        ("training", run.loss, first.loss, _LAST_STEPS),
    ):
        # Step 0 is the validation before any training.
        steps = [step for step in ours if step and math.isfinite(ours[step] + theirs.get(step, math.nan))][-count:]
        if steps and (base := sum(theirs[step] for step in steps)):
            return f"{sum(ours[step] for step in steps) / base - 1:+.2%} in {name}, at step {steps[-1]:,}"
    return "no step in common"


def overview(runs: Sequence[Run]) -> list[Markup]:
    """Return the table of `runs`: each one's last step, final losses, gap to the first, speed, and anything amiss."""
    rows = []
    for position, run in enumerate(runs):
        bad = [step for step, loss in run.loss.items() if math.isnan(loss)]
        notes = [f"losses that are not finite: {len(bad):,}, the first at step {bad[0]:,}"] if bad else []
        notes += ["the last line is cut short, and left out"] * run.cut_short
        notes += ["no statistics"] * (not run.statistics.index)
        speeds = list(filter(math.isfinite, run.curves.get("tokens_per_second", {}).values()))
        cells = {
            "Run": tag("span", *label(position, run)),
            "Last step": f"{max(run.loss):,}" if run.loss else "none",
            f"Loss, last {_LAST_STEPS}": _last(run.loss, _LAST_STEPS),
            "Validation loss": _last(run.val_loss),
            **({"Gap to the first": _gap(run, runs[0]) if position else ""} if len(runs) > 1 else {}),
            "Median tokens/s": number(statistics.median(speeds)) if speeds else "none",
            "Notes": "; ".join(notes),
        }
        rows.append(list(cells.values()))
    return [table(list(cells), rows, "runs")]


def differing_settings(runs: Sequence[Run]) -> list[Markup]:
    """Return the table of the settings whose values are not the same in all `runs` that recorded theirs."""
    known = [run for run in runs if run.settings]
    if len(known) < 2:
        return []
    # A setting that an older run lacks is no difference. A recipe's operand that is null has no options.
    names = dict.fromkeys(name for run in known for name in run.settings if not name.startswith(_UNLISTED))
    rows = [
        [name, *(run.settings.get(name, "") for run in known)]
        for name in names
        if len({run.settings[name] for run in known if name in run.settings}) > 1
    ]
    headings = ["", *(run.name for run in known)]
    # Two recipes differ in many options, which their names sum up.
    folds = any(name == "recipe.name" for name, *_ in rows)
    options = [row for row in rows if folds and row[0].startswith("recipe.") and row[0] != "recipe.name"]
    others = [row for row in rows if row not in options]
    parts = [table(headings, others, "settings") if others else tag("p", "None.")]
    if options:
        parts.append(tag("details", tag("summary", "The recipes' options"), table(headings, options, "settings")))
    return [tag("h2", "Settings that differ"), *parts]
