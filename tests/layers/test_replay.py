"""Layers in a CUDA graph, as the emulator records and replays one."""

import contextlib

import pytest
import torch

import megafp4 as mf
from megafp4.backends.cuda.emulated_graph import EmulatedGraph
from megafp4.moe import MoELayer
from megafp4.nn.owners import projections_in

pytestmark = pytest.mark.emulator
RANDOM = mf.load_recipe("fast", ["input.rounding=unbiased_fast", "weight.rounding=unbiased_fast"])


class Loop:
    """A model that trains on buffers which keep their addresses."""

    def __init__(self, kind, recipe="fast", compiled=False):
        torch.manual_seed(0)
        options = {"recipe": recipe, "name": "layer", "dtype": torch.bfloat16}
        self.model = mf.nn.Linear(32, 48, **options) if kind == "dense" else MoELayer(32, 32, 3, 2, **options)
        self.run = torch.compile(self.model, fullgraph=True, backend="aot_eager") if compiled else self.model
        self.x = torch.randn(32, 32).bfloat16().requires_grad_()
        self.weights = [each.weight for each in projections_in(self.model)]
        for core, weight, _ in projections_in(self.model):
            core.fuse_main_grad, weight.main_grad = True, torch.zeros(weight.shape)

    def passes(self):
        y = self.run(self.x)
        return y.detach(), *torch.autograd.grad(y, self.x, y.detach().cos())

    def three_steps(self, passes, stepped, held):
        found, generator = [], torch.Generator().manual_seed(1)
        for step in (1, 2, 3):
            self.x.data.normal_(generator=generator)
            with self.blocks(step, stepped, held):
                found += [each.clone() for each in passes()]
            for weight in self.weights:
                found.append(weight.main_grad.clone())
                weight.data -= 0.01 * weight.main_grad
        return found

    @contextlib.contextmanager
    def blocks(self, step, stepped, held):
        holding = mf.hold_weights(self.model) if held else contextlib.nullcontext()
        with mf.step(step, 7) if stepped else contextlib.nullcontext(), holding:
            yield

    def captured(self, stepped, held):
        graph = EmulatedGraph()
        with self.blocks(0, stepped, held), graph.capture():
            results = self.passes()
        return lambda: graph.replay() or results


@pytest.fixture(autouse=True)
def forget_captures(monkeypatch):
    """Once a layer has been captured, no held weight is ever freed."""
    monkeypatch.setattr(mf.clock.state, "has_captured", False)


@pytest.mark.parametrize(
    ("kind", "recipe", "sm", "stepped", "held", "compiled"),
    [
        ("dense", "fast", 90, True, True, False),
        ("dense", "fast", 100, False, False, True),
        ("dense", RANDOM, 120, False, False, False),
        ("moe", "fast", 100, True, True, False),
        pytest.param("dense", RANDOM, 90, True, False, True, marks=pytest.mark.slow),
        pytest.param("moe", "fast", 90, False, True, True, marks=pytest.mark.slow),
        pytest.param("moe", "nvidia", 120, True, False, False, marks=pytest.mark.slow),
    ],
)
def test_three_replayed_steps_give_the_bytes_of_three_eager_ones(kind, recipe, sm, stepped, held, compiled):
    torch.compiler.reset()
    with mf.use_backend(f"cuda_emulated:sm_{sm}"):
        eager, replayed = Loop(kind, recipe), Loop(kind, recipe, compiled)
        for loop in (eager, replayed):
            with loop.blocks(0, stepped, held):
                loop.passes()
        expected = eager.three_steps(eager.passes, stepped, held)
        found = replayed.three_steps(replayed.captured(stepped, held), stepped, held)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_a_replay_reads_the_held_weight_and_draws_its_own_steps_noise():
    with mf.use_backend("cuda_emulated"):
        loop = Loop("dense")
        loop.passes()
        replay, results = loop.captured(stepped=True, held=True), []
        loop.model.weight.data.zero_()  # no refresh follows
        for step in (1, 2, 1):
            with mf.step(step):
                results.append(replay()[1].clone())
    assert results[0].any() and torch.equal(results[0], results[2]) and not torch.equal(results[0], results[1])


def enters_a_step(loop):
    with mf.step(1):
        loop.passes()


@pytest.mark.parametrize(
    ("recipe", "work", "message"),
    [
        ("fast", enters_a_step, r"enter mf\.step before capturing"),
        ("fast", lambda loop: loop.passes()[0].sum().item(), "would wait for the device"),
        (mf.load_recipe("fast", ["high_precision_from=5"]), Loop.passes, "switch to high precision"),
    ],
)
def test_what_a_replay_could_not_repeat_is_refused(recipe, work, message):
    with mf.use_backend("cuda_emulated"):
        loop = Loop("dense", recipe)
        loop.passes()
        with pytest.raises(RuntimeError, match=message), EmulatedGraph().capture():
            work(loop)


def test_a_collector_says_that_a_graph_records_nothing():
    with mf.use_backend("cuda_emulated"):
        loop = Loop("dense")
        loop.passes()
        with mf.stats.Collector(every=1) as collector:
            loop.captured(stepped=True, held=False)()
    with pytest.warns(UserWarning, match="CUDA graph"):
        assert not collector.reduce()
