import copy

import pytest
import torch
import torch.nn.functional as F
from cases import assert_near

import megafp4 as mf
from megafp4.moe import MoELayer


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
