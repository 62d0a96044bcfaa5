"""The learning rate at each step."""

import math

import pytest
import torch

from megafp4.train.command.loading import load_config
from megafp4.train.model.optimizer import build_scheduler, set_learning_rate


def rates(steps, *overrides):
    """Asked for from last to first, since a resumed run has not gone through the earlier steps."""
    config = load_config(["recipe=none", "optimizer.lr=1", *overrides]).optimizer
    adam = torch.optim.AdamW([torch.zeros(1)])
    scheduler, found = build_scheduler(config, adam, steps), []
    for step in range(steps, 0, -1):
        found.insert(0, set_learning_rate(scheduler, step))
        assert (adam.param_groups[0]["lr"], adam.param_groups[0]["weight_decay"]) == (found[0], config.weight_decay)
    return found


@pytest.mark.parametrize(
    ("schedule", "after_warm_up"),
    [
        ("cosine", [0.1 + 0.45 * (1 + math.cos(math.pi * step / 6)) for step in range(1, 7)]),
        ("wsd", [1, 1, 1, 0.7, 0.4, 0.1]),
        ("linear", [0.85, 0.7, 0.55, 0.4, 0.25, 0.1]),
        ("constant", [1] * 6),
    ],
)
def test_each_schedule(schedule, after_warm_up):
    decay = ["optimizer.decay_share=0.375"] if schedule == "wsd" else []
    found = rates(8, f"optimizer.schedule={schedule}", "optimizer.warmup_share=0.25", *decay)
    assert found == pytest.approx([0.5, 1, *after_warm_up], rel=1e-15)


def test_a_run_of_one_step():
    assert rates(1, "optimizer.warmup_share=0.9") == [1]
    assert rates(1, "optimizer.schedule=wsd") == [0.1]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("schedule=step", "cosine, wsd, linear or constant"),
        ("schedule=wsd decay_share=0.95", "add up to at most 1"),
        ("decay_share=0.5", "optimizer.decay_share needs optimizer.schedule=wsd"),
    ],
)
def test_a_bad_schedule_is_refused(overrides, message):
    with pytest.raises(ValueError, match=message):
        load_config([f"optimizer.{each}" for each in overrides.split()])
