"""The trainer inside a test's own ranks."""

import json
from datetime import timedelta

import torch
import torch.distributed as dist
from megatron.core import parallel_state

from megafp4.recipe import recipe_from_dict
from megafp4.stats.sinks import JsonLinesSink
from megafp4.train.config import load_config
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
