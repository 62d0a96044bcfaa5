import copy

import pytest
import torch
import torch.nn.functional as F
from cases import assert_near

import megafp4 as mf
from megafp4.moe import MoELayer, update_expert_biases
from megafp4.moe.dispatch import Dispatch


def plain_moe(layer, x):
    """Every expert on every token, masked. Returns the output and the Switch Transformer loss."""
    probabilities = (x @ layer.router.weight.T).softmax(-1)
    top = probabilities.topk(layer.router.top_k, dim=-1)
    mask = torch.zeros_like(probabilities).scatter(-1, top.indices, 1.0)
    weights = probabilities * mask / top.values.sum(-1, keepdim=True)
    gate, up = torch.einsum("th,efh->tef", x, layer.experts.linear_fc1.weight).chunk(2, dim=-1)
    out = torch.einsum("te,tef,ehf->th", weights, F.silu(gate) * up, layer.experts.linear_fc2.weight)
    return out, layer.num_experts * (mask.sum(0) / mask.sum() * probabilities.mean(0)).sum()


def test_against_a_plain_mixture():
    layer = MoELayer(32, 24, 4, 2, recipe="none", aux_loss_coeff=0.5)
    x = torch.randn(50, 32, requires_grad=True)
    found, (expected, balance) = layer(x.view(5, 10, 32)), plain_moe(layer, x)
    assert_near(found.view(50, 32), expected)
    assert_near(layer.aux_loss, balance)
    inputs = (x, *layer.parameters())
    ours = torch.autograd.grad(found.square().sum(), inputs)
    for gradient, theirs in zip(
        ours, torch.autograd.grad(expected.square().sum() + 0.5 * balance, inputs), strict=True
    ):
        assert_near(gradient, theirs)


@pytest.mark.parametrize("recipe", ["nvidia", "4over6"])
def test_it_learns(recipe):
    layer = MoELayer(32, 64, 4, 2, recipe=recipe)
    x = torch.randn(128, 32)
    target, optimizer, losses = x.roll(1, dims=1).tanh(), torch.optim.Adam(layer.parameters(), 1e-2), []
    for step in range(40):
        optimizer.zero_grad()
        with mf.step(step):
            losses.append(F.mse_loss(layer(x), target))
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.15 * losses[0]


def test_no_tokens():
    layer = MoELayer(32, 32, 4, 2, recipe="4over6")
    layer(torch.zeros(0, 32)).sum().backward()
    assert all(not parameter.grad.any() for parameter in layer.parameters())


def test_autocast_and_copies():
    layer, x = MoELayer(32, 32, 4, 2, recipe="4over6"), torch.randn(20, 32)
    with torch.autocast("cpu", torch.bfloat16):
        y = layer(x)
        assert y.dtype == torch.bfloat16
        assert torch.equal(copy.deepcopy(layer)(x), y)
    y.sum().backward()
    assert layer.experts.linear_fc1.weight.grad.any()


DEEPSEEK = {"score_function": "sigmoid", "bias_update_rate": 0.01, "routed_scale": 2.5, "shared_ffn_hidden_size": 48}


def test_a_sigmoid_router_with_a_bias_and_a_shared_expert_equal_deepseeks():
    from transformers import DeepseekV3Config
    from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3MoE

    sizes = {"hidden_size": 32, "moe_intermediate_size": 24, "n_routed_experts": 6, "num_experts_per_tok": 3}
    theirs = DeepseekV3MoE(DeepseekV3Config(**sizes, n_shared_experts=2, n_group=1, topk_group=1))
    ours = MoELayer(32, 24, 6, 3, recipe="none", aux_loss_coeff=0, **DEEPSEEK)
    ours.router.expert_bias.normal_(std=0.2)
    gate, up = ours.shared_expert.linear_fc1.weight.chunk(2)
    theirs.load_state_dict(
        {
            "gate.weight": ours.router.weight,
            "gate.e_score_correction_bias": ours.router.expert_bias,
            "experts.gate_up_proj": ours.experts.linear_fc1.weight,
            "experts.down_proj": ours.experts.linear_fc2.weight,
            "shared_experts.gate_proj.weight": gate,
            "shared_experts.up_proj.weight": up,
            "shared_experts.down_proj.weight": ours.shared_expert.linear_fc2.weight,
        }
    )
    x = torch.randn(2, 25, 32, requires_grad=True)
    found, expected = (
        (y := layer(x), *torch.autograd.grad(y.square().sum(), (x, router.weight)))
        for layer, router in ((ours, ours.router), (theirs, theirs.gate))
    )
    for pair in zip(found, expected, strict=True):
        assert_near(*pair)


def test_the_bias_evens_out_the_load_and_stays_in_float32():
    layer = MoELayer(32, 16, 8, 2, recipe="none", score_function="sigmoid", bias_update_rate=0.01).bfloat16()
    x, busiest = (torch.randn(512, 32) + torch.randn(32)).bfloat16(), []
    for _ in range(80):
        busiest.append(layer.router(x).experts.flatten().bincount().max() / 128)
        update_expert_biases(layer)
    assert busiest[0] > 2 and busiest[-1] < 1.25
    bias = layer.router.expert_bias.clone()
    with torch.no_grad():
        layer(x)
    layer.eval()(x)
    update_expert_biases(layer)
    assert bias.dtype == torch.float32 and torch.equal(layer.half().state_dict()["router.expert_bias"], bias)


def test_the_balancing_loss_follows_a_loss_scaler():
    x, gradients = torch.randn(50, 32), []
    for scaler in (torch.amp.GradScaler("cpu", enabled=False), torch.amp.GradScaler("cpu", init_scale=4096)):
        torch.manual_seed(0)
        layer = MoELayer(32, 24, 4, 2, recipe="none", aux_loss_coeff=10, aux_loss_scale=scaler.scale)
        scaler.scale(layer(x).square().mean()).backward()
        scaler.unscale_(torch.optim.SGD(layer.parameters()))
        gradients.append(layer.router.weight.grad)
    assert_near(*gradients)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"score_function": "relu"}, ValueError, "'softmax' or 'sigmoid'"),
        ({"bias_update_rate": -1}, ValueError, "bias_update_rate must be finite"),
        ({"routed_scale": "2"}, TypeError, "routed_scale must be a number"),
        ({"shared_ffn_hidden_size": 0}, ValueError, "shared_ffn_hidden_size must be at least 1"),
        ({"aux_loss_scale": 4096}, TypeError, "a function of the loss"),
        ({}, ValueError, "no router with a bias"),
    ],
)
def test_bad_options_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        update_expert_biases(MoELayer(32, 32, 4, 2, recipe="fast", **options))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_bias_works_after_a_state_is_assigned_to_a_meta_layer(dtype):
    source, layer = (MoELayer(32, 32, 4, 2, recipe="none", device=device, **DEEPSEEK) for device in ("cpu", "meta"))
    layer.load_state_dict({key: value.to(dtype) for key, value in source.state_dict().items()}, assign=True)
    x = torch.randn(25, 32, dtype=dtype)
    for each in (source.to(dtype), layer):
        each(x)
        update_expert_biases(each)
    torch.testing.assert_close(layer.router.expert_bias, source.router.expert_bias, rtol=0, atol=0)
    assert layer.router.expert_bias.any()


def test_a_frozen_router_keeps_no_tokens():
    layer, x = MoELayer(32, 32, 4, 2, recipe="qat"), torch.randn(20, 32, requires_grad=True)
    layer.router.requires_grad_(False)
    residual = x.clone()
    residual += layer(residual)
    assert_near(*(torch.autograd.grad(y.sum(), x)[0] for y in (residual, x + layer(x))))


def test_a_16_bit_input_may_be_changed_in_place_afterwards():
    layer, x = MoELayer(32, 32, 4, 2, recipe="fast", dtype=torch.bfloat16), torch.randn(20, 32).bfloat16()
    with mf.step(0):
        expected = torch.autograd.grad((x + layer(x)).sum(), layer.router.weight)
        x += layer(x)
    assert torch.equal(*expected, *torch.autograd.grad(x.sum(), layer.router.weight))


def test_moving_rows_has_a_second_derivative_and_refuses_too_few():
    dispatch = Dispatch(torch.rand(8, 4).topk(2).indices, 4, None)
    x, weights = torch.randn(8, 16, requires_grad=True), torch.rand(8, 2)
    y = dispatch.through(lambda rows, _, row_weights: rows**3 * row_weights[:, None], x, weights)
    (first,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    torch.testing.assert_close(torch.autograd.grad(first.sum(), x)[0], 6 * x * weights.sum(1, keepdim=True))
    with pytest.raises(ValueError, match="16 rows"):
        dispatch.to_tokens(torch.ones(3, 16))
