"""The HTML page that holds the report's sections."""

from __future__ import annotations

from collections.abc import Sequence

from megafp4.report import comparison, sections
from megafp4.report.runs import Run

# The policy makes the browser refuse scripts and the network, whatever the page holds.
_HEAD = """<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; img-src data:">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>megafp4 report</title>
<style>
body { font: 14px/1.45 system-ui, sans-serif; color: #1c2026; background: #fff; max-width: 1180px;
  margin: 24px auto; padding: 0 20px; overflow-wrap: anywhere }
h1 { font-size: 22px }
h2 { font-size: 18px; margin: 32px 0 4px }
p, i { color: #59616c; margin: 4px 0 12px }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { text-align: left; vertical-align: top; padding: 5px 14px 5px 0; border-bottom: 1px solid #e3e6ea }
.runs td:not(:first-child, :last-child) { white-space: nowrap }
.runs th, .runs td:first-child { white-space: nowrap }
.settings { table-layout: fixed }
.worst { table-layout: fixed; font-size: 11px; margin-bottom: 12px }
.worst th:first-child { width: 145px }
.worst div div { display: flex }
.worst b { flex: 0 0 66px }
summary { cursor: pointer; padding: 5px 0 }
figure { margin: 8px 0 }
figcaption { font-weight: 600 }
.charts { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(420px, 100%), 1fr)); gap: 0 20px }
text { font-size: 11px; fill: #424a54 }
.heading { font-size: 12px; font-weight: 600 }
.charts img { width: 100% }
.swatch { display: inline-block; width: 22px; margin: 0 6px 3px 0 }
.zero { stroke: #7c858f }
.map { overflow-x: auto }
.map > svg { min-width: 900px }
.map image { image-rendering: pixelated }
.map rect { fill: transparent }
.map rect:hover { stroke: #1c2026 }
</style>
</head>
<body>
<h1>megafp4 report</h1>
"""


def render(runs: Sequence[Run]) -> str:
    """Build the report: the runs' settings and curves, statistics by layer and step, expert load and worst layers.

    Args:
        runs: One or more runs from `read_runs`. The losses of the others are compared with those of the first.

    Returns:
        The text of an HTML page, which has no scripts and needs no other file.
    """
    if not runs:
        raise ValueError("runs must hold at least one run")
    order = (
        *(comparison.overview, comparison.differing_settings),
        *(sections.losses, sections.training, sections.layers_by_step, sections.expert_load, sections.worst_layers),
    )
    return _HEAD + "\n".join(part for section in order for part in section(runs)) + "\n</body>\n</html>\n"
