"""Every CPU speed target beside its peer, as a table and a plot. Each ratio comes from contenders that take turns."""

import argparse
from collections.abc import Callable, Iterator
from pathlib import Path

import kernel_targets
import layer_targets
import torch
from timing import Row, machine

import megafp4 as mf

GROUPS: dict[str, Callable[[], Iterator[Row]]] = {
    "quantize": kernel_targets.quantize,
    "gemm": kernel_targets.gemm,
    "linear": layer_targets.linear,
    "host": layer_targets.host_time,
    "training": layer_targets.training,
    "threads": kernel_targets.threads,
    "growth": layer_targets.growth,
}
HEADER = "| Work | Measured | Target | Met | Ours | Beside |\n|---|---|---|---|--:|--:|"


def line(row: Row) -> str:
    measured = f"{row.ratio:.2f}× {row.relation}"
    target = f"{'≥' if row.at_least else '≤'} {row.target:g}×"
    sizes = (
        f"{value:.3g} {row.unit}" if value < 1000 else f"{value:,.0f} {row.unit}" for value in (row.ours, row.peer)
    )
    return f"| {row.work} | {measured} | {target} | {'yes' if row.margin >= 1 else 'no'} | {' | '.join(sizes)} |"


def plot(rows: list[Row], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 0.27 * len(rows) + 1), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(
        range(len(rows)),
        [row.margin - 1 for row in rows],
        left=1,
        color=["C0" if row.margin >= 1 else "C3" for row in rows],
        tick_label=[row.work.replace("`", "") for row in rows],
    )
    axes.bar_label(bars, [f"{row.margin:.2f}" for row in rows], padding=3, fontsize=8)
    axes.axvline(1, color="0.2", linewidth=0.8)
    axes.use_sticky_edges = False
    axes.margins(x=0.1, y=0.01)
    axes.invert_yaxis()
    axes.tick_params(labelsize=8)
    axes.set_xlabel("Times better than the target")
    figure.suptitle(title, fontsize=9)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[*GROUPS, "overhead"], default=[*GROUPS, "overhead"])
    parser.add_argument("--backend", default="cpu", help="such as cpu:avx2")
    parser.add_argument("--plot", type=Path, help="write a PNG file here")
    options = parser.parse_args()
    torch.set_num_threads(1)
    rows = []
    with mf.use_backend(options.backend):
        title = f"{machine()}, {mf.backends.describe('cpu')}"
        print(f"{title}. These are CPU figures, on one core unless said.\n\n{HEADER}")
        for name in (name for name in GROUPS if name in options.only):
            torch.manual_seed(0)
            for row in GROUPS[name]():
                rows.append(row)
                print(line(row), flush=True)
        if "overhead" in options.only:
            print("", *layer_targets.overhead_table(), sep="\n")
    if options.plot and rows:
        plot(rows, title, options.plot)


if __name__ == "__main__":
    main()
