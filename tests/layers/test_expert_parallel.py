"""`MoELayer` under expert and expert-tensor parallelism, against the whole layer."""

import pytest
import torch
import torch.distributed as dist
from cases import assert_near
from ranks import run_ranks

import megafp4 as mf
from megafp4.moe import MoELayer, update_expert_biases

OPERANDS = ("input", "weight", "gradient", "weight_t", "gradient_t", "input_t")
ALL_RANDOM = mf.Recipe(**dict.fromkeys(OPERANDS, mf.QuantSpec("4over6", rounding="unbiased", hadamard=True)))


def make_groups(ep, tp):
    grid = torch.arange(ep * tp).view(ep, tp)
    return (dist.new_subgroups_by_enumeration(ranks.tolist())[0] for ranks in (grid.t(), grid))


def run(layer, x, dy):
    x = x.clone().requires_grad_(len(x) > 0)
    with mf.step(3, microbatch=1):
        y = layer(x)
    y.backward(dy)
    return y, torch.zeros_like(x) if x.grad is None else x.grad


def compare(ep, tp, recipes=("none", "nvidia", "fast", "qat", ALL_RANDOM)):
    ep_group, tp_group = make_groups(ep, tp)
    ep_rank, tp_rank = ep_group.rank(), tp_group.rank()
    uneven, one_rank_has_none = [50, 7, 30, 21][:ep], [0, 40, 0, 9][:ep] if ep > 1 else [0]
    for recipe in recipes:
        for tokens, idle_experts in ((uneven, False), (one_rank_has_none, False), (uneven, True)):
            layers = []
            for groups in ({}, {"ep_group": ep_group, "tp_group": tp_group}):
                torch.manual_seed(0)
                layers.append(MoELayer(48, 64, 4, 2, recipe=recipe, name="moe", **groups))
                if idle_experts:
                    layers[-1].router.weight.data[2:, 0] = -100
            whole, part = layers
            x, dy = torch.randn(sum(tokens), 48), torch.randn(sum(tokens), 48)
            x[:, 0] = 1
            # The router's own products then have no rounding that depends on the number of rows.
            x = (x * 8).round() / 8
            for layer in layers:
                layer.router.weight.data.mul_(64).round_().div_(64)

            expected = run(whole, x, dy)
            for ours, theirs in zip(
                run(part, x.split(tokens)[ep_rank], dy.split(tokens)[ep_rank]), expected, strict=True
            ):
                assert_near(ours, theirs.split(tokens)[ep_rank])
            fc1, fc2 = (linear.weight.grad.chunk(ep)[ep_rank] for linear in whole.experts.children())
            gate_and_up = torch.cat([half.chunk(tp, dim=1)[tp_rank] for half in fc1.chunk(2, dim=1)], dim=1)
            assert_near(part.experts.linear_fc1.weight.grad, gate_and_up)
            assert_near(part.experts.linear_fc2.weight.grad, fc2.chunk(tp, dim=2)[tp_rank])
            dist.all_reduce(part.router.weight.grad, group=ep_group)
            assert_near(part.router.weight.grad, whole.router.weight.grad)


def compare_with_a_bias_and_a_shared_expert(ep, tp):
    (ep_group, tp_group), layers = make_groups(ep, tp), []
    options = {"score_function": "sigmoid", "bias_update_rate": 0.001, "shared_ffn_hidden_size": 64}
    for groups in ({}, {"ep_group": ep_group, "tp_group": tp_group}):
        torch.manual_seed(0)
        layers.append(MoELayer(48, 64, 4, 2, recipe="none", **options, **groups))
    x, dy = torch.randn(2, 24 * ep, 48)
    for _ in range(2):
        found = run(layers[1], x.chunk(ep)[ep_group.rank()], dy.chunk(ep)[ep_group.rank()])
        for ours, theirs in zip(found, run(layers[0], x, dy), strict=True):
            assert_near(ours, theirs.chunk(ep)[ep_group.rank()])
        for layer in layers:
            update_expert_biases(layer)
        assert torch.equal(*(layer.router.expert_bias for layer in layers)) and layers[0].router.expert_bias.any()


def compare_layouts(layouts):
    for ep, tp in layouts:
        compare(ep, tp)
        compare_with_a_bias_and_a_shared_expert(ep, tp)
    for backend in ("reference", "cuda_emulated:sm_90") if dist.get_world_size() == 2 else ():
        with mf.use_backend(backend):
            compare(2, 1, ["nvidia"])

    torch.manual_seed(dist.get_rank())
    layer = MoELayer(32, 64, 4, 2, recipe="4over6", tp_group=dist.group.WORLD)
    return layer(torch.linspace(-1, 1, 320).sin().view(10, 32)).detach()


@pytest.mark.parametrize("layouts", [[(2, 1), (1, 2)], [(4, 1), (2, 2), (1, 4)]], ids=["2 ranks", "4 ranks"])
def test_sharded_experts_equal_the_whole_layer(layouts):
    first, *others = run_ranks(layouts[0][0], compare_layouts, layouts)
    assert all(torch.equal(output, first) for output in others), "ranks seeded differently must still route alike"
