"""Trains each recipe on paired seeds, dense and MoE, and reports the validation loss's gap to high precision.

A seed fixes the initial weights and the data order, so a run differs from its baseline by the recipe alone.
Finished runs are kept, so the same command continues a study, and a larger --seeds extends it.
"""

import argparse
import contextlib
import json
import math
import multiprocessing
import os
import shutil
import statistics
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple


def _search(backward_from: str, rounding: str, rotate_data_gradient: bool = False) -> str:
    return (
        f"recipe=search recipe.backward_from={backward_from} "
        f"recipe.weight_t.rounding={rounding} recipe.input_t.rounding={rounding} "
        f"recipe.gradient.hadamard={rotate_data_gradient} recipe.weight_t.hadamard={rotate_data_gradient}"
    )


MODELS = ("tiny_dense", "tiny_moe")
BASELINE = "none"
SEARCH = "search, backward from originals"
RECIPES = {
    BASELINE: "recipe=none",
    "nvidia": "recipe=nvidia",
    "4over6": "recipe=4over6",
    "fast": "recipe=fast",
    SEARCH: _search("original", "nearest"),
    "search, backward from forward": _search("forward", "unbiased"),
    "search, data gradient rotated": _search("original", "nearest", rotate_data_gradient=True),
    "search, forward rotated": _search("original", "nearest")
    + " recipe.input.hadamard=true recipe.weight.hadamard=true",
    # No contender, since two of its GEMMs are in high precision: it shows what a perfect backward pass would leave.
    "search, exact backward": "recipe=qat recipe.input.scale_rule=search",
}
# Two layers, so that no recipe leaves one out.
SETTINGS = (
    "model.num_layers=2 data.sequence_length=64 train.global_batch_size=16 validation.every=1000000 "
    "validation.batches=48 stats.every=0 checkpoint.every=0 wandb.mode=disabled run.print_every=100"
)


class Run(NamedTuple):
    root: Path
    model: str
    recipe: str
    seed: int
    steps: int

    @property
    def folder(self) -> Path:
        return self.root / f"{self.model}-{self.recipe.replace(',', '').replace(' ', '_')}-{self.steps}-{self.seed}"

    def validation_loss(self) -> float | None:
        try:
            return json.loads((self.folder / "metrics.jsonl").read_text().splitlines()[-1]).get("val_loss")
        except (OSError, IndexError, ValueError):
            return None


def train(run: Run) -> None:
    from megafp4.train.command.rank import main

    shutil.rmtree(run.folder, ignore_errors=True)
    run.folder.mkdir(parents=True)
    overrides = f"model={run.model} {RECIPES[run.recipe]} {SETTINGS} train.steps={run.steps} train.seed={run.seed}"
    with (run.folder / "log.txt").open("w") as log, contextlib.redirect_stdout(log):
        if main([*overrides.split(), f"run.dir={run.folder}"]):
            raise RuntimeError(f"{run.folder} failed")
    print(f"{run.folder.name}: {run.validation_loss():.4f}", flush=True)


def mean_and_error(values: list[float]) -> tuple[float, float]:
    return statistics.mean(values), statistics.stdev(values) / math.sqrt(len(values))


def gaps_in_percent(runs: list[Run]) -> dict[tuple[str, str], list[float]]:
    gaps: dict[tuple[str, str], list[float]] = {}
    for run in runs:
        loss, baseline = run.validation_loss(), run._replace(recipe=BASELINE).validation_loss()
        if loss is None or baseline is None:
            raise SystemExit(f"{run.folder} or its baseline has no finite validation loss")
        if run.recipe != BASELINE:
            gaps.setdefault((run.recipe, run.model), []).append(100 * (loss / baseline - 1))
    return gaps


def table(gaps: dict[tuple[str, str], list[float]]) -> str:
    pooled = {recipe: [gap for model in MODELS for gap in gaps[recipe, model]] for recipe, _ in gaps}
    titles = ["Recipe", *MODELS, "Both", "Minus `nvidia`, paired", "Minus `search`, paired", "Share of `nvidia`'s gap"]
    lines = [f"| {' | '.join(titles)} |", "|---|" + "--:|" * (len(titles) - 1)]
    for recipe, both in pooled.items():
        paired = (
            [ours - theirs for ours, theirs in zip(both, pooled[other], strict=True)] for other in ("nvidia", SEARCH)
        )
        columns = [*(gaps[recipe, model] for model in MODELS), both, *paired]
        cells = ["{:.2f}% ± {:.2f}".format(*mean_and_error(column)) for column in columns]
        lines.append(f"| {recipe} | {' | '.join(cells)} | {sum(both) / sum(pooled['nvidia']):.2f} |")
    return "\n".join(lines) + "\n"


def plot(gaps: dict[tuple[str, str], list[float]], path: Path) -> None:
    from matplotlib.figure import Figure

    recipes = list(dict.fromkeys(recipe for recipe, _ in gaps))
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    for axes, model in zip(figure.subplots(1, len(MODELS), sharex=True, sharey=True), MODELS, strict=True):
        for row, recipe in enumerate(recipes):
            mean, error = mean_and_error(gaps[recipe, model])
            axes.plot(gaps[recipe, model], [row] * len(gaps[recipe, model]), "o", color="0.7", markersize=4)
            axes.errorbar(mean, row, xerr=error, fmt="s", color="C0", capsize=4)
        axes.axvline(0, color="0.3", linewidth=0.8)
        axes.set(title=model, yticks=range(len(recipes)), yticklabels=recipes, ylim=(len(recipes) - 0.5, -0.5))
    figure.supxlabel("Validation loss above high precision, % (each seed; mean ± standard error)", fontsize=10)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/study"))
    parser.add_argument("--seeds", type=int, default=5, help="5 take about an hour on 2 cores")
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--variants", action="store_true", help="also train the four other forms of search")
    options = parser.parse_args()
    if options.seeds < 2:
        parser.error("a spread needs --seeds 2 or more")
    runs = [
        Run(options.out, model, recipe, seed, options.steps)
        for seed in range(options.seeds)
        for model in reversed(MODELS)
        for recipe in RECIPES
        if options.variants or recipe == SEARCH or not recipe.startswith("search")
    ]
    os.environ["OMP_NUM_THREADS"] = "1"
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "torch._dynamo"])
    with ProcessPoolExecutor(options.jobs, context, max_tasks_per_child=1) as pool:
        list(pool.map(train, [run for run in runs if run.validation_loss() is None]))
    gaps = gaps_in_percent(runs)
    (options.out / "study.md").write_text(table(gaps), encoding="utf-8")
    plot(gaps, options.out / "study.png")
    print(f"\n{table(gaps)}\nThe table and the plot are in {options.out}")


if __name__ == "__main__":
    main()
