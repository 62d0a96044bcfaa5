"""Times whole steps of a dense and an MoE model of about 1B parameters on one GPU, beside the plan's estimate."""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
from pathlib import Path

from megafp4.recipe import recipe_from_dict
from megafp4.train.command.loading import load_config
from megafp4.train.config.layout import plan_layout
from megafp4.train.plan.sizes import count_parameters
from megafp4.train.plan.speed import step_seconds

MODELS = {
    "dense": "model=dense_8b model.num_layers=16 model.hidden_size=2048 model.ffn_hidden_size=8192"
    " model.num_attention_heads=16 model.vocab_size=32768",
    "MoE": "model=moe_30b_a3b model.num_layers=6 model.num_experts=32 model.vocab_size=32768",
}
BATCH = "data.sequence_length=2048 train.micro_batch_size=4 train.global_batch_size=8"
SHRUNK = {"dense": "model=tiny_dense model.num_layers=1", "MoE": "model=tiny_moe model.num_layers=1"}
SHRUNK_BATCH = "data.sequence_length=16 train.global_batch_size=2 train.backend=cuda_emulated"
ONLY_STEPS = "checkpoint.every=0 validation.every=0 stats.every=0 wandb.mode=disabled"
# The first compile and capture.
WARM_UP_STEPS, TIMED_STEPS = 4, 8


def measured_seconds(folder: Path, overrides: list[str]) -> float:
    shutil.rmtree(folder, ignore_errors=True)
    subprocess.run([sys.executable, "-m", "megafp4.train", *overrides, f"run.dir={folder}"], check=True)
    rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    if any("skipped" in row for row in rows):
        sys.exit("error: a step was not finite")
    return statistics.median(row["step_seconds"] for row in rows[WARM_UP_STEPS:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the runs and their tokens")
    parser.add_argument("--rehearse", action="store_true", help="run tiny models on the CPU emulator")
    arguments = parser.parse_args()
    models, batch = (SHRUNK, SHRUNK_BATCH) if arguments.rehearse else (MODELS, BATCH)
    lines = ["| Model | Parameters | Recipe | Measured ms | Estimated ms on a B200 |", "|---|--:|---|--:|--:|"]
    for name, model in models.items():
        for recipe in ("fast", "none"):
            overrides = (
                f"{model} {batch} {ONLY_STEPS} recipe={recipe} train.steps={WARM_UP_STEPS + TIMED_STEPS}".split()
            )
            overrides.append(f"data.cache_dir={arguments.folder / 'tokens'}")
            config, seconds = load_config(overrides), measured_seconds(arguments.folder / "run", overrides)
            estimate = step_seconds(config, recipe_from_dict(config.recipe), plan_layout(config, 1, recipe != "none"))
            figures = (
                f"{count_parameters(config.model):,}",
                recipe,
                "not timed" if arguments.rehearse else f"{seconds * 1e3:.1f}",
                f"{estimate * 1e3:.1f}",
            )
            lines.append(f"| {name} | {' | '.join(figures)} |")
            print("\n".join(lines), flush=True)  # the step may run out of time before the last


if __name__ == "__main__":
    main()
