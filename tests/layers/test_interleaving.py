"""Calls, updates, evaluations, recomputes and moves in a random order, against layers that cache nothing."""

import copy
import random

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import megafp4 as mf

RECIPES = [
    mf.load_recipe("fast"),
    mf.load_recipe("nvidia", ["weight.rounding=stochastic", "input.rounding=stochastic"]),
    mf.load_recipe("qat"),
    mf.load_recipe("4over6", ["backward_from=forward", "high_precision_forward_from=6"]),
]


class Story:
    def __init__(self, seed):
        self.random, self.recipe = random.Random(seed), RECIPES[seed % len(RECIPES)]
        self.splits = self.random.choice([(), ([7, 13],)])
        options = {"bias": False, "recipe": self.recipe, "name": "layer"}
        self.layer = mf.nn.GroupedLinear(2, 32, 32, **options) if self.splits else mf.nn.Linear(32, 32, **options)
        self.step, self.pending, self.compared = 0, [], 0

    def uncached(self, x, weight):
        """A new core for each call, and a weight that is no leaf."""
        return mf.nn.LinearCore("layer", self.recipe)(x, weight * 1, None, *self.splits)

    def same(self, found, expected):
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
        self.compared += 1

    def call(self):
        weight, reentrant = self.layer.weight, self.random.choice([None, False, True])
        x = torch.randn(20, 32).to(weight.dtype).requires_grad_(reentrant or self.random.random() < 0.7)
        twin_x, twin_weight = (each.detach().clone().requires_grad_(each.requires_grad) for each in (x, weight))
        with mf.step(self.step, self.random.randrange(3)):
            if reentrant is None:
                y = self.layer(x, *self.splits)
            else:
                y = checkpoint(self.layer, x, *self.splits, use_reentrant=reentrant)
            expected = self.uncached(twin_x, twin_weight)
        self.same(y, expected)
        self.pending += [(y, x, expected, twin_x, twin_weight)] * y.requires_grad

    def backward(self):
        if self.pending:
            y, x, expected, twin_x, twin_weight = self.pending.pop(self.random.randrange(len(self.pending)))
            self.layer.zero_grad()
            for output in (y, expected):
                output.backward(torch.ones_like(y).cumsum(1).sin())
            self.same((x.grad, self.layer.weight.grad), (twin_x.grad, twin_weight.grad))

    def evaluate(self):
        x = torch.randn(20, 32).to(self.layer.weight.dtype)
        with self.random.choice([torch.no_grad, torch.inference_mode])(), mf.step(self.step):
            self.same(self.layer(x, *self.splits), self.uncached(x, self.layer.weight))

    def next_step(self):
        self.step += 1

    def change(self):
        """No graph may be waiting for the old weight."""
        while self.pending:
            self.backward()
        layer, weight = self.layer, self.layer.weight
        values = torch.randn_like(weight)
        match self.random.choice(["optimizer", "load", "swap", "drop", "data", "freeze", "move", "copy", "replace"]):
            case "optimizer" if weight.requires_grad:
                weight.grad = values
                torch.optim.AdamW([weight], lr=0.1, fused=True).step()
            case "load":
                layer.load_state_dict({"weight": values})
            case "swap":
                weight.data.copy_(values)
                layer.train(not layer.training)
            case "drop":
                weight.data.copy_(values)
                mf.drop_cached_weights(layer)
            case "data":
                weight.data.copy_(values)
                self.step += weight.requires_grad
            case "freeze":
                layer.requires_grad_(not weight.requires_grad)
            case "move":
                layer.to(torch.bfloat16 if weight.dtype == torch.float32 else torch.float32)
            case "copy":
                self.layer = copy.deepcopy(layer)
            case "replace":
                layer.weight = torch.nn.Parameter(values)


@pytest.mark.parametrize("seed", range(12))
def test_a_layer_equals_one_that_caches_nothing(seed):
    story = Story(seed)
    actions = [story.call] * 4 + [story.backward, story.change] * 3 + [story.evaluate] * 2 + [story.next_step]
    for _ in range(150):
        story.random.choice(actions)()
    assert story.compared > 60
