"""The lines that describe a run and its progress."""

import itertools
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from megafp4.train.config.layout import ParallelLayout
from megafp4.train.data.tokens.files import Listing
from megafp4.train.runtime.printing import say, say_fact


def say_layout(layout: ParallelLayout) -> None:
    """Print the sizes of `layout`'s kinds of parallelism, and of its microbatches."""
    text = f"tp={layout.tp} pp={layout.pp} dp={layout.dp} ep={layout.ep}"
    if layout.cp > 1:
        text += f" cp={layout.cp}"
    if layout.virtual_stages > 1:
        text += f" virtual_stages={layout.virtual_stages}"
    if layout.expert_tp != layout.tp:
        text += f" expert_tp={layout.expert_tp}"
    if layout.sequence_parallel:
        text += ", sequence parallel"
    say_fact("layout", f"{text}, microbatches of {layout.micro_batch_size}")


def say_precisions(in_nvfp4: Mapping[str, bool]) -> None:
    """Print which layers are quantized and which are not. `in_nvfp4` tells it for the name of each linear."""
    quantized = _fold_layers([name for name, enabled in in_nvfp4.items() if enabled])
    others = _fold_layers([name for name, enabled in in_nvfp4.items() if not enabled])
    others.append("embedding, norms, routers, output layer")
    for label, lines in (("NVFP4", quantized or ["no layers"]), ("high precision", others)):
        for number, line in enumerate(lines):
            say_fact("" if number else label, line)


def say_progress(row: Mapping[str, Any], steps: int) -> None:
    """Print the progress line for one step's `row` of metrics, in a run of `steps` steps."""
    balancing = f"  balancing {row['balancing_loss']:.3f}" if "balancing_loss" in row else ""
    mfu = f"  MFU {row['mfu']:.1%}" if "mfu" in row else ""
    line = (
        f"step {row['step']:>{len(str(steps))}}/{steps}  loss {row['loss']:.4f}{balancing}  lr {row['lr']:.2e}  "
        f"grad norm {row['grad_norm']:.2f}  {_short(row['tokens_seen'])} tokens  {row['step_seconds']:.2f} s/step  "
        f"{row['tokens_per_second']:,.0f} tokens/s  {row['tflops_per_rank']:.3g} TFLOP/s{mfu}  "
        f"{row['peak_memory_gib']:.1f} GiB  {timedelta(seconds=round(row['seconds_left']))} left"
    )
    if "val_loss" in row:
        line += f"  validation loss {row['val_loss']:.4f}"
    if row.get("skipped"):
        line += f"  skipped: not finite, first in {row['first_non_finite']}"
    say(line)


def say_files(corpora: list[tuple[str, str | None, Listing]]) -> None:
    """Print the files that each corpus of `list_corpora` uses, and those that it leaves out."""
    for _, path, listing in corpora:
        say_fact("files", f"{path}: " * (len(corpora) > 1) + listing.describe_files())
        for line in listing.describe_left_out():
            say_fact("left out", line)


def _short(count: int) -> str:
    thousands = min((len(str(count)) - 1) // 3, 4)
    return f"{count / 1000**thousands:.1f}{' kMBT'[thousands]}" if thousands else str(count)


def _fold_layers(names: list[str]) -> list[str]:
    """Fold `decoder.layers.0.x`, `decoder.layers.1.x` and so on into `decoder.layers.{0-3}.x`."""
    indices_by_path: dict[str, list[int]] = {}
    for name in names:
        index, _, path = name.removeprefix("decoder.layers.").partition(".")
        indices_by_path.setdefault(path, []).append(int(index))
    return [f"decoder.layers.{{{_ranges(indices)}}}.{path}" for path, indices in indices_by_path.items()]


def _ranges(indices: list[int]) -> str:
    groups = itertools.groupby(enumerate(sorted(indices)), key=lambda pair: pair[1] - pair[0])
    runs = [[index for _, index in group] for _, group in groups]
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
