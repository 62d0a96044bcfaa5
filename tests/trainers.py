"""The trainer inside a test's own ranks."""

import json
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from megatron.core import parallel_state

from megafp4.recipe import recipe_from_dict
from megafp4.stats.sinks import JsonLinesSink
from megafp4.train.command.loading import load_config
from megafp4.train.config.layout import plan_layout
from megafp4.train.loop import Trainer
from megafp4.train.runtime.process_groups import start_model_parallel

SMALL = "model.num_layers=2 data.sequence_length=32 train.steps=4 validation.batches=2 checkpoint.every=2 stats.every=2"


def make_trainer(folder, overrides):
    small = SMALL.split()["train.from_pretrained" in overrides :]
    config = load_config([*small, *overrides.split(), f"run.dir={folder}"])
    recipe = recipe_from_dict(config.recipe)
    layout = plan_layout(config, dist.get_world_size(), recipe.enabled)
    parallel_state.destroy_model_parallel()
    start_model_parallel(layout, torch.device("cpu"), config.train.seed, timedelta(minutes=2))
    return Trainer(config, recipe, layout, torch.device("cpu"))


def run(trainer):
    trainer.resume()
    if dist.get_rank() == 0:
        with JsonLinesSink(trainer.folder / "metrics.jsonl") as sink:
            trainer.run([sink])
    else:
        trainer.run([])


def train_each(runs):
    for folder, overrides in runs:
        run(make_trainer(folder, overrides))


def read_rows(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def without_timings(row):
    varying = {"tokens_per_second", "step_seconds", "seconds_left", "tflops_per_rank", "mfu", "peak_memory_gib"}
    return {key: value for key, value in row.items() if key not in varying}


def assert_same_run(
    folder, expected_folder, tolerance, keys=("loss", "grad_norm", "val_loss", "balancing_loss"), first_step=1
):
    rows, expected_rows = read_rows(folder), read_rows(expected_folder)[first_step - 1 :]
    assert [row["step"] for row in rows] == list(range(first_step, 5))
    for row, expected in zip(rows, expected_rows, strict=True):
        for key in expected.keys() & keys:
            assert row[key] == pytest.approx(expected[key], rel=tolerance, abs=0), (folder.name, row["step"], key)


def branch_at_step_2(source, folder):
    (folder / "checkpoints").mkdir(parents=True)
    (folder / "checkpoints/step_00000002").symlink_to(source / "checkpoints/step_00000002")
