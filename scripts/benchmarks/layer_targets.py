"""The targets of layers and of whole training steps, and what a layer's step costs beside its kernels."""

import contextlib
import cProfile
import io
import itertools
import pstats
import tempfile
from collections.abc import Callable, Iterator
from datetime import timedelta
from functools import partial

import torch
from timing import Row, best_ms, uneven_splits
from traffic import count_launches

import megafp4 as mf

# Two layers, so that no recipe leaves one out.
_MOE = (
    "model=tiny_moe model.num_layers=2 model.hidden_size=1024 model.ffn_hidden_size=1024 model.num_experts=8 "
    "model.num_attention_heads=16 model.head_dim=64 data.sequence_length=256 train.global_batch_size=16"
)


def _layer_step(layer: torch.nn.Module, tokens: int, *splits: list[int]) -> Callable[[], object]:
    """Forward and backward as a step's only microbatch, so that the weight is quantized every time."""
    out_features, in_features = layer.weight.shape[-2:]
    x, dy = torch.randn(tokens, in_features, requires_grad=True), torch.randn(tokens, out_features)
    steps = itertools.count()

    def run() -> object:
        with mf.step(next(steps)):
            return torch.autograd.grad(layer(x, *splits), (x, layer.weight), dy)

    return run


def linear() -> Iterator[Row]:
    layers = [mf.nn.Linear(2048, 2048, recipe=recipe) for recipe in ("4over6", "fast", "search")]
    steps = (_layer_step(layer, 2048) for layer in (*layers, torch.nn.Linear(2048, 2048)))
    four_over_six, fast, search, plain = best_ms(*steps, rounds=9)
    work = "`Linear` forward and backward, 2048³"
    yield Row(f"{work}, `4over6`", four_over_six, plain, "as fast as `torch.nn.Linear`", 1.2, at_least=True)
    yield Row(f"{work}, `fast`", fast, search, "as fast as `search`", 1.15, at_least=True)


def _in_own_loops(*steps: Callable[[], object]) -> list[float]:
    """The microseconds a step, in the best of 25 loops of 200. Taking turns at each step would cool the caches."""

    def loop(step: Callable[[], object]) -> None:
        for _ in range(200):
            step()

    return [5 * time for time in best_ms(*(partial(loop, step) for step in steps), rounds=25)]


def _plain_step(layer: torch.nn.Module, tokens: int, *splits: list[int]) -> Callable[[], object]:
    x, dy = torch.randn(tokens, 16, requires_grad=True), torch.randn(tokens, 16)
    return lambda: layer(x, *splits).backward(dy)


def host_time() -> Iterator[Row]:
    """Layers so small that their kernels take no time."""
    layers = mf.nn.Linear(16, 16, recipe="fast"), torch.nn.Linear(16, 16)
    ours, plain = _in_own_loops(*(_plain_step(layer, 16) for layer in layers))
    work = "Host time: `Linear` forward and backward, 16³, `fast`"
    yield Row(work, ours, plain, "`torch.nn.Linear`'s", 3, unit="µs")


def training() -> Iterator[Row]:
    from megafp4.recipe import recipe_from_dict
    from megafp4.train.command.loading import load_config
    from megafp4.train.command.rank import prepare_megatron
    from megafp4.train.config.layout import plan_layout

    prepare_megatron()
    from megafp4.train.loop import Trainer
    from megafp4.train.runtime.process_groups import process_groups

    device, steps = torch.device("cpu"), itertools.count(1)

    def step(trainer: Trainer, collector: mf.stats.Collector | None = None) -> None:
        with collector or contextlib.nullcontext():
            trainer.train_step(number := next(steps))
        if collector and collector.due(number):
            collector.reduce()

    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        configs = [load_config([*_MOE.split(), f"run.dir={folder}", *recipe]) for recipe in ([], ["recipe=none"])]
        layout = plan_layout(configs[0], 1, nvfp4=True)
        with process_groups(layout, device, 0, timedelta(minutes=1)):
            ours, plain = (Trainer(config, recipe_from_dict(config.recipe), layout, device) for config in configs)
            every, never = mf.stats.Collector(every=1, per_expert=True), mf.stats.Collector(every=10**9)
            contenders = (
                partial(step, plain),
                partial(step, ours),
                partial(step, ours, every),
                partial(step, ours, never),
            )
            none, nvfp4, measured, skipped = best_ms(*contenders, rounds=3)
    work = f"Training step, MoE of hidden size 1024, `{configs[0].recipe['name']}`"
    yield Row(work, nvfp4, none, "as fast as `recipe=none`", 1.4, at_least=True)
    yield Row("That step with statistics, each expert's too", measured, nvfp4, "its time without", 1.1)
    yield Row("That step when it skips them (2% is noise)", skipped, nvfp4, "its time without", 1.02)


def _peak_mib(run: Callable[[], object]) -> float:
    with torch.profiler.profile(profile_memory=True) as profile:
        run()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = (event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
    return max(itertools.accumulate(changes)) / 2**20


def growth() -> Iterator[Row]:
    def experts(count: int, tokens: int) -> Callable[[], object]:
        layer = mf.nn.GroupedLinear(count, 1024, 1024, recipe="4over6")
        return _layer_step(layer, tokens, uneven_splits(count, tokens))

    runs = experts(8, 2048), experts(8, 20480), experts(80, 20480)
    times, peaks = best_ms(*runs, rounds=6), [_peak_mib(run) for run in runs]
    for index, work in ((1, "Ten times the tokens"), (2, "Ten times the experts, each as busy")):
        yield Row(f"{work}: time", times[index], times[0], "the time", 10)
        yield Row(f"{work}: memory", peaks[index], peaks[0], "the peak", 10, unit="MiB")


def overhead_table() -> Iterator[str]:
    """Layers so small that the kernels take no time."""
    linear, grouped = (partial(kind, recipe="fast") for kind in (mf.nn.Linear, mf.nn.GroupedLinear))
    stepped, held, steps = _plain_step(linear(16, 16), 16), linear(16, 16), itertools.count()
    held.core.hold_weight(held.weight)

    def in_step() -> None:
        with mf.step(next(steps)):
            stepped()

    layers = {
        "`torch.nn.Linear`": _plain_step(torch.nn.Linear(16, 16), 16),
        "`Linear`": _plain_step(linear(16, 16), 16),
        "`Linear`, entering `mf.step` each time": in_step,
        "`Linear`, with its weight held": _plain_step(held, 16),
        "`torch.nn.Linear` without a bias": _plain_step(torch.nn.Linear(16, 16, bias=False), 16),
        "`Linear` without a bias": _plain_step(linear(16, 16, bias=False), 16),
        "`GroupedLinear`, 4 experts": _plain_step(grouped(4, 16, 16), 16, [4] * 4),
        "`GroupedLinear`, 40 experts": _plain_step(grouped(40, 16, 16), 160, [4] * 40),
    }
    runs = list(layers.values())
    yield "| Forward and backward | µs | Python calls | Our kernels | PyTorch's kernels |\n|---|--:|--:|--:|--:|"
    for name, run, time in zip(layers, runs, _in_own_loops(*runs), strict=True):
        profile = cProfile.Profile()
        profile.runcall(run)
        calls, (ours, theirs) = pstats.Stats(profile).total_calls, count_launches(run)
        yield f"| {name} | {time:.0f} | {calls} | {len(ours)} | {len(theirs)} |"
