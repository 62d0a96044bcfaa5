"""Trains tiny_moe with the default recipe on one rank, then repeats the last steps from a checkpoint."""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

# Attention's backward pass adds with atomics, so on a GPU a run does not repeat bit for bit.
TOLERANCE = 0.05
SHRUNK = ["model.num_layers=2", "data.sequence_length=16", "train.global_batch_size=2", "validation.batches=1"]


def train(folder: Path, overrides: list[str], expected: str) -> list[dict[str, Any]]:
    """Passes the trainer's output on, and returns the run's rows. `expected` must start one of its lines."""
    command = [sys.executable, "-m", "megafp4.train", "model=tiny_moe", "wandb.mode=disabled", *overrides]
    seen = False
    with subprocess.Popen([*command, f"run.dir={folder}"], stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout:
            print(line, end="", flush=True)
            seen |= " ".join(line.split()).startswith(expected)
    if process.returncode:
        sys.exit(f"error: the trainer ended with status {process.returncode}")
    if not seen:
        sys.exit(f"error: the trainer did not print {expected!r}")
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the run and its tokens")
    parser.add_argument("--rehearse", action="store_true", help="run a smaller model on the CPU emulator")
    arguments = parser.parse_args()
    run, rehearse = arguments.folder / "run", arguments.rehearse
    saved, steps = (3, 5) if rehearse else (30, 50)
    overrides = [f"train.steps={steps}", f"checkpoint.every={saved}", f"data.cache_dir={arguments.folder / 'tokens'}"]
    overrides += [*SHRUNK, "train.backend=cuda_emulated"] if rehearse else []

    shutil.rmtree(run, ignore_errors=True)
    straight = train(run, overrides, "backend cuda")
    if any("skipped" in row for row in straight) or not straight[-1]["val_loss"] < straight[0]["loss"]:
        sys.exit("error: a step was not finite, or the loss did not fall")
    if not rehearse:
        speed = statistics.median(row["tokens_per_second"] for row in straight)
        print(f"The median step ran at {speed:,.0f} tokens/s. At this size that measures the host, not the kernels.")

    shutil.rmtree(run / f"checkpoints/step_{steps:08d}")
    resumed = train(run, overrides, "resumed from")
    if any("skipped" in row for row in resumed):
        sys.exit("error: a step of the resumed run was not finite")
    gap = max(abs(again["loss"] / first["loss"] - 1) for first, again in zip(straight, resumed, strict=True))
    print(f"The resumed run's losses {f'differ by up to {gap:.2%}' if gap else 'are bit-identical'}.")
    if gap > TOLERANCE:
        sys.exit(f"error: that is more than {TOLERANCE:.0%}")


if __name__ == "__main__":
    main()
