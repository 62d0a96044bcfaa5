"""What a collector reports of layers, against plain float64 on the whole tensors."""

import itertools

import pytest
import torch
import torch.distributed as dist
from cases import awkward
from plain_statistics import plain_statistics
from ranks import run_ranks
from torch.utils.checkpoint import checkpoint

import megafp4 as mf
from megafp4 import QuantSpec
from megafp4.nn import operands

RECIPE = mf.Recipe(
    input=QuantSpec("4over6"),
    weight=QuantSpec("search", block=(16, 16)),
    gradient=QuantSpec(),
    weight_t=QuantSpec("search", block=(16, 16)),
    gradient_t=QuantSpec(hadamard=True),
    input_t=QuantSpec(hadamard=True),
)


def direct(prefix, inputs, weights, gradients, specs=(RECIPE.input, RECIPE.weight, RECIPE.gradient)):
    tensors = zip(("activation", "weight", "gradient"), (inputs, weights, gradients), specs, strict=True)
    return {
        f"stats/{prefix}/{tensor}/{name}": value
        for tensor, parts, spec in tensors
        if any(part.numel() for part in parts)
        for name, value in plain_statistics([(part, mf.quantize(part, spec)) for part in parts], spec).items()
    }


def close(expected):
    return pytest.approx(expected, rel=1e-9, abs=0)


def microbatches(sizes, in_features, out_features):
    inputs = [awkward(rows, in_features, seed=rows) * (1 + rows) for rows in sizes]
    return inputs, [awkward(rows, out_features, seed=rows + 1) for rows in sizes]


def leaf(x):
    return x.clone().requires_grad_()


def test_uneven_microbatches_merge_as_their_concatenation():
    layer = mf.nn.Linear(32, 16, recipe=RECIPE, name="fc")
    inputs, gradients = microbatches((3, 0, 50), 32, 16)
    with mf.stats.Collector(every=10) as collector:
        for step in (9, 10):
            assert collector.reduce() == {}
            for microbatch, (x, dy) in enumerate(zip(inputs, gradients, strict=True)):
                with mf.step(step, microbatch):
                    layer(leaf(x)).backward(dy)
                    with collector.paused():
                        layer(x * 100)
    assert collector.reduce() == close(direct("fc", inputs, [layer.weight], gradients))


def test_a_weight_counts_once_a_step_and_other_steps_cost_nothing(monkeypatch):
    layer, x, weights, calls = mf.nn.Linear(32, 16, recipe=RECIPE, name="fc"), torch.randn(4, 32), [], []
    kernel = operands.compare
    monkeypatch.setattr(operands, "compare", lambda *args: calls.append(step) or kernel(*args))
    with mf.stats.Collector(every=2) as collector, torch.no_grad():
        for step, count in ((2, 3), (3, 1), (4, 1)):
            weights.append(layer.weight.normal_(std=step).clone())
            for microbatch in range(count):
                with mf.step(step, microbatch):
                    layer(x)
    with mf.stats.Collector(every=0):
        layer(x)
    assert calls == [2] * 4 + [4] * 2
    assert collector.reduce() == close(direct("fc", [x], weights[::2], []))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_recomputed_tensor_counts_once(reentrant, transposed):
    spec, suffix = QuantSpec("4over6"), "_t" * transposed
    recipe = mf.Recipe(**{f"{role}{suffix}": spec for role in ("input", "weight", "gradient")})
    layer = mf.nn.GroupedLinear(1, 32, 16, recipe=recipe, name="fc")
    inputs, gradients = microbatches((20, 7), 32, 16)
    with mf.stats.Collector(every=1) as collector:
        with mf.step(1, 0):
            checkpoint(layer, leaf(inputs[0]), [20], use_reentrant=reentrant).backward(gradients[0])
        with mf.step(1, 1):
            layer(leaf(inputs[1]), [7]).backward(gradients[1])
    found = collector.reduce()
    assert found.pop("stats/fc/expert0/tokens") == 27
    del found["stats/fc/expert0/zero_weight_gradients%"]
    tensors = [[part.T if transposed else part for part in parts] for parts in (inputs, layer.weight, gradients)]
    assert found == close(direct("fc", *tensors, specs=[spec] * 3))


def test_statistics_change_no_number():
    results = []
    for every in (0, 1):
        torch.manual_seed(0)
        mf.manual_seed(0)
        layer, x = mf.nn.GroupedLinear(2, 32, 16, recipe="nvidia", name="fc"), leaf(torch.randn(20, 32))
        with mf.stats.Collector(every, per_expert=True) as collector:
            for _ in range(2):
                layer(x, [3, 17]).square().sum().backward()
                assert bool(collector.reduce()) == bool(every)
        results.append((x.grad, layer.weight.grad, torch.get_rng_state()))
    torch.testing.assert_close(*results, rtol=0, atol=0)


SPLITS = ([5, 0, 17, 0], [1, 0, 2, 30], [0, 0, 9, 1])


def expert_data():
    inputs, gradients = microbatches([sum(splits) for splits in SPLITS], 32, 64)
    # Some gradients are zero in every microbatch, and others in one alone.
    for index, (x, dy) in enumerate(zip(inputs, gradients, strict=True)):
        x[:, :3] = dy[:, 10 * index : 10 * index + 10] = 0
    return inputs, gradients


def experts_directly(per_expert):
    torch.manual_seed(0)
    layer = mf.nn.GroupedLinear(4, 32, 64, recipe=RECIPE, name="experts")
    inputs, gradients = expert_data()
    for x, dy, splits in zip(inputs, gradients, SPLITS, strict=True):
        layer(x, splits).backward(dy)
    xs, dys = (
        [part for whole, splits in zip(tensors, SPLITS, strict=True) for part in whole.split(splits)]
        for tensors in (inputs, gradients)
    )
    expected = direct("experts", xs, list(layer.weight), dys)
    for expert, (weight, gradient) in enumerate(zip(layer.weight, layer.weight.grad, strict=True)):
        prefix = f"experts/expert{expert}"
        expected[f"stats/{prefix}/tokens"] = sum(splits[expert] for splits in SPLITS)
        expected[f"stats/{prefix}/zero_weight_gradients%"] = 100 * (gradient == 0).double().mean().item()
        if per_expert:
            expected |= direct(prefix, xs[expert::4], [weight], dys[expert::4])
    return expected


@pytest.mark.parametrize("per_expert", [False, True])
@pytest.mark.parametrize("fused", [False, True])
def test_experts_over_uneven_microbatches(per_expert, fused):
    layer = mf.nn.GroupedLinear(4, 32, 64, recipe=RECIPE, name="experts")
    layer.core.fuse_main_grad, layer.weight.main_grad = fused, torch.zeros_like(layer.weight)
    with mf.stats.Collector(per_expert=per_expert) as collector:
        for x, dy, splits in zip(*expert_data(), SPLITS, strict=True):
            layer(leaf(x), splits).backward(dy)
    found = collector.reduce()
    assert found == close(experts_directly(per_expert))
    assert 9 < found["stats/experts/expert2/zero_weight_gradients%"] < 30
    assert found["stats/experts/expert1/zero_weight_gradients%"] == 100


def test_a_dropped_gradient_is_reported():
    layer = mf.nn.GroupedLinear(1, 16, 16, recipe="none", name="experts")
    with mf.stats.Collector() as collector:
        layer(torch.ones(3, 16), [3]).sum().backward()
    layer.zero_grad()
    with pytest.warns(UserWarning, match="call reduce before its gradient is set to None"):
        assert collector.reduce() == {"stats/experts/expert0/tokens": 3}


def shard(tensor, dim):
    return tensor if dim is None else tensor.chunk(2, dim)[dist.get_rank()]


def compare_tensor_parallel():
    inputs, gradients = microbatches((32, 96), 64, 96)
    torch.manual_seed(0)
    expected = direct("fc", inputs, [mf.nn.Linear(64, 96, recipe=RECIPE).weight], gradients)
    for column, sequence_parallel in itertools.product((True, False), repeat=2):
        kind = mf.nn.ColumnParallelLinear if column else mf.nn.RowParallelLinear
        torch.manual_seed(0)
        layer = kind(64, 96, recipe=RECIPE, name="fc", tp_group=dist.group.WORLD, sequence_parallel=sequence_parallel)
        tokens = 0 if sequence_parallel else None
        with mf.stats.Collector() as collector:
            for x, dy in zip(inputs, gradients, strict=True):
                layer(leaf(shard(x, tokens if column else 1))).backward(shard(dy, 1 if column else tokens))
        assert collector.reduce() == close(expected), (column, sequence_parallel)

    for split in ("column", "row"):
        torch.manual_seed(0)
        plan = mf.nn.Plan(split, dist.group.WORLD)
        layer = mf.nn.GroupedLinear(4, 32, 64, recipe=RECIPE, name="experts", plan=plan)
        with mf.stats.Collector(per_expert=True) as collector:
            for x, dy, splits in zip(*expert_data(), SPLITS, strict=True):
                x, dy = (x, shard(dy, 1)) if split == "column" else (shard(x, 1), dy)
                layer(leaf(x), splits).backward(dy)
        assert collector.reduce() == close(experts_directly(True)), split


def compare_data_parallel():
    torch.manual_seed(0)
    layer = mf.nn.GroupedLinear(4, 32, 64, recipe=RECIPE, name="experts")
    # One rank has two microbatches, and the other has one.
    own = list(zip(*expert_data(), SPLITS, strict=True))[dist.get_rank() :: 2]
    with mf.stats.Collector(per_expert=True) as collector:
        for x, dy, splits in own:
            layer(leaf(x), splits).backward(dy)
    dist.all_reduce(layer.weight.grad)
    assert collector.reduce() == close(experts_directly(True))


def compare_expert_parallel():
    torch.manual_seed(0)
    first = 2 * dist.get_rank()
    plan = mf.nn.Plan(first_expert=first, total_experts=4)
    layer = mf.nn.GroupedLinear(2, 32, 64, recipe=RECIPE, name="experts", plan=plan)
    with mf.stats.Collector(per_expert=True) as collector:
        for x, dy, splits in zip(*expert_data(), SPLITS, strict=True):
            rows = slice(sum(splits[:first]), sum(splits[: first + 2]))
            layer(leaf(x[rows]), splits[first : first + 2]).backward(dy[rows])
    assert collector.reduce() == close(experts_directly(True))


@pytest.mark.parametrize("compare", [compare_tensor_parallel, compare_data_parallel, compare_expert_parallel])
def test_two_ranks_equal_the_whole_tensors(compare):
    run_ranks(2, compare)
