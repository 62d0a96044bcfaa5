"""Sharded layers on real processes against the unsharded layer."""

import itertools
import math

import pytest
import torch
import torch.distributed as dist
from cases import assert_near
from ranks import run_ranks

import megafp4 as mf

OPERANDS = ("input", "weight", "gradient", "weight_t", "gradient_t", "input_t")
RECIPES = [
    mf.load_recipe("none"),
    mf.load_recipe("nvidia"),
    mf.load_recipe("4over6"),
    mf.load_recipe("fast"),
    mf.load_recipe("fast", ["backward_from=forward", "weight_t.rounding=unbiased_fast", "gradient.tensor_scale=row"]),
    mf.Recipe(**dict.fromkeys(OPERANDS, mf.QuantSpec("4over6", rounding="unbiased", hadamard=True))),
    mf.Recipe(**dict.fromkeys(OPERANDS, mf.QuantSpec(rounding="stochastic", tensor_scale="row"))),
    mf.Recipe(**dict.fromkeys(OPERANDS, mf.QuantSpec(rounding="stochastic", block=(16, 16)))),
    mf.Recipe(input=mf.QuantSpec(), weight_t=mf.QuantSpec(), gradient_t=mf.QuantSpec(tensor_scale="none")),
    mf.load_recipe("qat", ["input.tensor_scale=row"]),
    mf.load_recipe("search", ["backward_from=forward", "weight_t.rounding=unbiased", "input_t.rounding=unbiased"]),
]


def shard(tensor, dim):
    return tensor if dim is None else tensor.chunk(dist.get_world_size(), dim)[dist.get_rank()]


def forward_and_backward(layer, x, dy):
    x = x.clone().requires_grad_()
    with mf.stats.Collector() as collector:
        y = layer(x)
        y.backward(dy)
    return (y, x.grad, layer.weight.grad, layer.bias.grad), collector


def compare_layers():
    alone = dist.new_subgroups(1)[0]
    for recipe, column, sequence_parallel in itertools.product(RECIPES, (True, False), (True, False)):
        torch.manual_seed(0)
        whole = mf.nn.Linear(128, 192, recipe=recipe, name="fc")
        kind = mf.nn.ColumnParallelLinear if column else mf.nn.RowParallelLinear
        torch.manual_seed(0)
        part = kind(128, 192, recipe=recipe, name="fc", tp_group=dist.group.WORLD, sequence_parallel=sequence_parallel)
        tokens = 0 if sequence_parallel else None
        x_dim, y_dim, weight_dim, bias_dim = (tokens, -1, 0, 0) if column else (-1, tokens, 1, None)
        assert torch.equal(part.weight, shard(whole.weight, weight_dim))
        part.bias.data.copy_(shard(whole.bias, bias_dim))
        x, dy = torch.randn(32, 2, 128) * torch.rand(32, 1, 1), torch.randn(32, 2, 192)
        # Nothing may depend on a rank's own seed.
        torch.manual_seed(dist.get_rank())
        expected, direct = forward_and_backward(whole, x, dy)
        found, sharded = forward_and_backward(part, shard(x, x_dim), shard(dy, y_dim))
        for ours, theirs, dim in zip(found, expected, (y_dim, x_dim, weight_dim, bias_dim), strict=True):
            assert_near(ours, shard(theirs, dim))
        assert sharded.reduce() == pytest.approx(direct.reduce(alone))


@pytest.mark.parametrize("ranks", [2, 4])
def test_sharded_layers_equal_the_unsharded_layer(ranks):
    run_ranks(ranks, compare_layers)


def share_amaxes():
    rank, world = dist.get_rank(), dist.group.WORLD
    torch.manual_seed(rank)
    mf.manual_seed(rank)
    for backend in ("reference", "cpu", "cpu:portable", "cuda_emulated:sm_90", "cuda_emulated:sm_100"):
        with mf.use_backend(backend):
            rotated = mf.quantize(torch.arange(16.0)[None], mf.QuantSpec(hadamard=True), seed=rank).codes
            dist.broadcast(of_first_rank := rotated.clone(), 0)
            assert torch.equal(rotated, of_first_rank)
            x = torch.full((1, 16), [6.0, 1.0][rank])
            assert mf.quantize(x, group=world).scales.float().item() == [448, 72][rank]
            groups = mf.split_quantize(x, [rank, 1 - rank], group=world)
            assert [group.tensor_scale.item() for group in groups] == pytest.approx([1 / 2688, 1 / 448])
            for poisoned in (0, 1):
                x = torch.full((1, 16), math.nan if rank == poisoned else 1.0)
                assert mf.quantize(x, group=world).dequantize().isnan().all()
    with pytest.raises(ValueError, match="would cut a block of 16: use a multiple of 32, such as 32 or 64"):
        mf.nn.ColumnParallelLinear(32, 48, recipe="nvidia", tp_group=world)
    layer = mf.nn.ColumnParallelLinear(32, 32, recipe="nvidia", tp_group=world, sequence_parallel=True)
    with pytest.raises(ValueError, match="8 tokens on each rank"):
        layer(torch.ones(8, 32))
    layer = mf.nn.RowParallelLinear(32, 32, recipe=RECIPES[4], tp_group=world, sequence_parallel=True)
    with pytest.raises(ValueError, match="17 tokens on each rank"):
        layer(torch.ones(34, 16))
    layer(torch.ones(0, 16, requires_grad=True)).sum().backward()
    assert not layer.weight.grad.any()
    with pytest.raises(ValueError, match="the same rows"):
        mf.quantize(torch.ones(rank, 16), mf.QuantSpec(tensor_scale="row"), group=world)


def test_amaxes_are_shared_and_cut_blocks_refused():
    run_ranks(2, share_amaxes)
