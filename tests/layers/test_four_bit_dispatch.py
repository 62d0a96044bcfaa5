"""Under `fast`, a token and its gradient are quantized once, and travel to their experts in 4 bits."""

import contextlib
import copy

import pytest
import torch
import torch.distributed as dist
from cases import assert_near
from ranks import run_ranks
from torch.utils.checkpoint import checkpoint
from traffic import observe

import megafp4 as mf
from megafp4.moe import MoELayer


def results(layer, x, dy, step=0, call=lambda layer, x: layer(x)):
    x = x.clone().requires_grad_()
    with mf.step(step):
        y = call(layer, x)
        return y, *torch.autograd.grad(y, [x, *layer.parameters()], dy)


def sending_floats(layer):
    """A hook on the experts must see their rows, so with one those travel as floats."""
    layer = copy.deepcopy(layer)
    layer.experts.register_forward_pre_hook(lambda *_: None)
    return layer


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_output_is_that_of_tokens_quantized_at_their_experts(device, dirty_memory, dtype):
    layer = MoELayer(48, 32, 5, 2, recipe="fast", name="moe", dtype=dtype, device=device)
    x = (torch.randn(37, 48) * torch.logspace(-4, 1, 37)[:, None]).to(device, dtype)
    x[:, 0], layer.router.weight.data[1, 0] = 1, -100  # an empty expert
    with mf.nn.record_input_amaxes(layer) as ours, mf.nn.record_input_amaxes(plain := sending_floats(layer)) as theirs:
        assert torch.equal(layer(x), plain(x))
    assert ours == theirs
    for each in (layer, plain):
        mf.nn.freeze_input_scales(each, {name: amax / 4 for name, amax in ours.items()})
    assert torch.equal(layer(x), plain(x))


def test_every_backend_gives_the_references_gradients(native_device, grouped_tolerance):
    layer, (x, dy) = MoELayer(48, 32, 4, 2, recipe="fast", name="moe"), torch.randn(2, 40, 48)
    with mf.use_backend("reference"):
        expected = results(layer, x, dy)
    found = results(layer.to(native_device), x.to(native_device), dy.to(native_device))
    for ours, theirs in zip(found, expected, strict=True):
        # A product that is rounded to bfloat16 flips some codes of what follows.
        assert (ours.cpu() - theirs).norm() <= (0.12 if grouped_tolerance > 1e-5 else 1e-5) * theirs.norm()


def test_a_token_is_quantized_once_however_many_experts_it_visits():
    layer, x = MoELayer(32, 16, 8, 4, recipe="fast"), torch.randn(24, 32, requires_grad=True)
    backend, rows = mf.backends.get_backend(x.device), []
    encode = backend.encode
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(backend, "encode", lambda x, *rest: (rows.append(len(x)), encode(x, *rest)))
        layer(x).sum().backward()
    assert rows.count(24) == 2 and 24 * 4 not in rows


def squared_bias_over_chance(recipe, draws=300):
    """For each gradient, beside a layer that quantizes both layouts from the floats. Without a bias, it is about 1."""
    layers = [MoELayer(32, 16, 3, 2, recipe=each, name="moe") for each in (recipe, "fast")]
    layers[1].load_state_dict(layers[0].state_dict())
    layers[1] = sending_floats(layers[1])
    # These tokens are their own 4-bit values, so that only the gradient's way differs.
    x, dy = torch.randint(-4, 5, (48, 32)).float(), torch.randn(48, 32) * torch.logspace(-2, 0, 48)[:, None]
    x[:, ::16] = 6
    pairs = [[results(layer, x, dy, step)[1:] for layer in layers] for step in range(draws)]
    errors = [torch.stack([ours[index] - theirs[index] for ours, theirs in pairs]) for index in range(4)]
    return [float(each.mean(dim=0).square().sum() / each.var(dim=0).sum() * draws) for each in errors]


def test_the_gradients_stay_unbiased():
    assert max(squared_bias_over_chance("fast")) < 1.6
    assert min(squared_bias_over_chance(mf.load_recipe("fast", ["gradient.rounding=nearest"]), draws=60)) > 5


@pytest.mark.parametrize("frozen", [(), ("router", "linear_fc1"), ("linear_fc2",), ("linear_fc1", "linear_fc2")])
def test_frozen_parts_leave_the_other_gradients_as_they_are(frozen):
    layer, (x, dy) = MoELayer(32, 32, 4, 2, recipe="fast", name="moe"), torch.randn(2, 40, 32)
    expected = dict(zip(dict(layer.named_parameters()), results(layer, x, dy)[2:], strict=True))
    for name, parameter in layer.named_parameters():
        parameter.requires_grad_(not any(part in name for part in frozen))
    with mf.step(0):
        layer(x).backward(dy)
    for name, parameter in layer.named_parameters():
        if parameter.requires_grad:
            assert_near(parameter.grad, expected[name])


@pytest.mark.filterwarnings("ignore:.*zero_weight_gradients")
def test_statistics_change_nothing_and_compare_with_the_floats(device):
    layer = MoELayer(64, 64, 4, 2, recipe="fast", name="moe", dtype=torch.bfloat16, device=device)
    x, dy = torch.randn(2, 40, 64, device=device).bfloat16()
    expected, statistics = results(layer, x, dy), []
    for each in (layer, sending_floats(layer)):
        with mf.stats.Collector(every=1, per_expert=True) as collector:
            found = results(each, x, dy)
        statistics.append(collector.reduce())
        assert each is not layer or all(map(torch.equal, found, expected))
    assert statistics[0].keys() == statistics[1].keys()
    for key in (key for key in statistics[0] if "/activation/" in key):
        assert statistics[0][key] == pytest.approx(statistics[1][key], nan_ok=True), key
    key = "stats/moe.experts.linear_fc2/gradient/mse"
    assert statistics[0][key] == pytest.approx(statistics[1][key], rel=0.2)


def test_a_switch_to_high_precision_sends_floats_from_that_step_on():
    recipe = mf.load_recipe("fast", ["high_precision_forward_from=1", "high_precision_from=2"])
    layer, (x, dy) = MoELayer(32, 32, 4, 2, recipe=recipe), torch.randn(2, 40, 32)
    plain = MoELayer(32, 32, 4, 2, recipe="none")
    plain.load_state_dict(layer.state_dict())
    expected = results(plain, x, dy)
    equal = [list(map(torch.equal, results(layer, x, dy, step), expected)) for step in range(3)]
    assert equal == [[False] * 5, [True] + [False] * 4, [True] * 5]


def on_two_ranks():
    torch.manual_seed(0)
    group, rank = dist.group.WORLD, dist.get_rank()
    layers = [
        MoELayer(256, 96, 8, 4, recipe=recipe, name="moe", ep_group=group, dtype=torch.bfloat16)
        for recipe in ("fast", "none")
    ]
    layers[1].load_state_dict(layers[0].state_dict())  # the bytes depend on where the router sends the tokens
    x, dy = torch.randn(2, 64 + 7 * rank, 256, generator=torch.Generator().manual_seed(rank)).bfloat16()
    x.requires_grad_()
    sent = [sum(event.bytes for event in observe(lambda each=each: each(x)).collectives()) for each in layers]

    expected = results(layers[0], x.detach(), dy)
    recomputed = results(layers[0], x.detach(), dy, call=lambda layer, x: checkpoint(layer, x, use_reentrant=False))
    assert all(map(torch.equal, recomputed, expected))
    # Only one rank asks for statistics, so the other must learn from it that floats are wanted too.
    with mf.stats.Collector(every=1) if rank == 0 else contextlib.nullcontext():
        assert all(map(torch.equal, results(layers[0], x.detach(), dy), expected))
    check_recompute_sends_floats_only_on_a_step_with_statistics(layers[0], x)

    # So too where only one rank has a hook that wants to see its rows.
    if rank == 0:
        layers[0].experts.linear_fc1.register_forward_hook(lambda *_: None)
    found = results(layers[0], x.detach(), dy)
    assert torch.equal(found[0], expected[0])
    for ours, theirs in zip(found, expected, strict=True):  # the noise is other, and the transposed operands' source
        assert (ours - theirs).float().norm() <= 0.4 * theirs.float().norm()
    return sent[0] / sent[1]


def check_recompute_sends_floats_only_on_a_step_with_statistics(layer, x):
    def sent(step, reentrant):
        def forward():
            with mf.step(step):
                return checkpoint(layer, x, use_reentrant=reentrant)

        return sum(event.bytes for event in observe(forward).collectives())

    for reentrant in (False, True):
        plain = sent(1, reentrant)
        with mf.stats.Collector(every=2) as collector:
            assert sent(2, reentrant) > sent(3, reentrant) == plain
        assert collector.reduce()["stats/moe.experts.linear_fc2/gradient/mse"] > 0


def test_under_expert_parallelism_it_sends_at_most_70_percent_of_bfloat16s_bytes():
    assert max(run_ranks(2, on_two_ranks)) <= 0.7
