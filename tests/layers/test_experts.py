"""The one forward pass of all experts: what it quantizes, what it saves, and its gradients."""

import dataclasses
import itertools

import pytest
import torch
import torch.nn.functional as F
from cases import assert_near, decode
from traffic import observe

import megafp4 as mf
from megafp4.moe import MoELayer, SwiGLUExperts

SPLITS = [17, 0, 23]
NEAREST = mf.load_recipe("4over6", [f"{operand}.rounding=nearest" for operand in ("gradient", "gradient_t")])


def experts_and_tensors(recipe, device="cpu"):
    experts = SwiGLUExperts(3, 48, 32, recipe=recipe, name="experts").to(device)
    x, weights, dy = (tensor.to(device) for tensor in (torch.randn(40, 48), torch.rand(40), torch.randn(40, 48)))
    weights[::7] = 0
    return experts, x.requires_grad_(), weights.requires_grad_(), dy


def results(experts, x, weights, dy):
    y = experts(x, SPLITS, weights)
    inputs = [tensor for tensor in (x, weights, *experts.parameters()) if tensor is not None and tensor.requires_grad]
    return y, *torch.autograd.grad(y, inputs, dy)


def hooked(experts):
    """A hook makes it call its linears one by one, and leave the gradients to autograd."""
    experts.linear_fc2.register_forward_hook(lambda *_: None)
    return experts


@pytest.mark.parametrize("recipe", ["none", "qat"])
def test_where_the_backward_pass_is_exact_it_equals_autograds(recipe):
    for wanted in itertools.product([False, True], repeat=4):
        experts, x, weights, dy = experts_and_tensors(recipe)
        for tensor, flag in zip((x, weights, *experts.parameters()), wanted, strict=True):
            tensor.requires_grad_(flag)
        if any(wanted):
            found = results(experts, x, weights, dy)
            for ours, theirs in zip(found, results(hooked(experts), x, weights, dy), strict=True):
                assert_near(ours, theirs)


@pytest.mark.parametrize("recipe", ["fast", "nvidia", mf.load_recipe("fast", ["backward_from=forward"])])
def test_without_weights_it_equals_its_two_linears(device, recipe):
    experts, x, _, dy = experts_and_tensors(recipe, device)
    with mf.step(0):
        torch.testing.assert_close(results(experts, x, None, dy), results(hooked(experts), x, None, dy), rtol=0, atol=0)


def test_the_second_linear_quantizes_the_unweighted_activation_and_gradient(device, dirty_memory, grouped_tolerance):
    experts, x, weights, dy = experts_and_tensors(NEAREST, device)
    y, _, d_weights, _, d_second = results(experts, x, weights, dy)
    gate, up = experts.linear_fc1(x, SPLITS).detach().chunk(2, dim=-1)

    def values(tensor, operand):
        return decode(mf.quantize(tensor, getattr(NEAREST, operand), operand.endswith("_t")))

    for expert, rows in ((0, slice(17)), (2, slice(17, 40))):
        hidden, weight, factor = (
            (F.silu(gate) * up)[rows],
            experts.linear_fc2.weight[expert],
            weights[rows, None].detach(),
        )
        assert_near(y[rows], factor.cpu() * (values(hidden, "input") @ values(weight, "weight").T), grouped_tolerance)
        d_hidden = values(dy[rows], "gradient") @ values(weight, "weight_t").T
        assert_near(d_weights[rows], (hidden.cpu() * d_hidden).sum(dim=1), 2 * grouped_tolerance)
        expected = values(dy[rows], "gradient_t") @ values(hidden * factor, "input_t").T
        assert_near(d_second[expert], expected, grouped_tolerance)
    assert d_weights[::7].all(), "a row whose weight is 0 still tells the router what it would have added"


@pytest.mark.parametrize("recipe", ["fast", "nvidia", "4over6", "search"])
def test_what_a_layer_saves_for_each_routed_token_and_hidden_unit(recipe):
    layer = MoELayer(256, 96, 32, 8, recipe=recipe, dtype=torch.bfloat16)
    x = torch.randn(512, 256, dtype=torch.bfloat16, requires_grad=True)
    assert observe(lambda: layer(x)).saved_bytes / (512 * 8 * 256) <= 2.8


def test_a_lone_transposed_input_has_statistics():
    recipe = dataclasses.replace(mf.load_recipe("none"), input_t=mf.QuantSpec())
    experts, *tensors = experts_and_tensors(recipe)
    with mf.stats.Collector(every=1) as collector:
        experts(tensors[0], SPLITS, tensors[1]).sum().backward()
    assert {f"stats/experts.linear_fc{index}/activation/mse" for index in (1, 2)} <= set(collector.reduce())


def test_bad_arguments_are_refused():
    experts, x, weights, _ = experts_and_tensors("fast")
    for arguments, error, message in (
        ((x, SPLITS, weights[:-1]), ValueError, r"row_weights must be \[40\]"),
        ((x[:, :32], SPLITS), ValueError, "must have 48 features"),
        ((x, [17, 23]), ValueError, "must have 3 entries"),
        ((x, None), TypeError, "m_splits must be a list"),
        (([1.0], SPLITS), TypeError, "x must be a Tensor"),
    ):
        with pytest.raises(error, match=message):
            experts(*arguments)
    assert torch.equal(experts(x.view(2, 20, 48), SPLITS).view(40, 48), experts(x, SPLITS))


@pytest.mark.parametrize(("x_scale", "dy_scale"), [(10, 4096), (0.3, 1e-4)])
def test_the_routers_gradient_is_not_held_to_float16s_range(x_scale, dy_scale):
    experts, x, weights, dy = experts_and_tensors("none")
    (expected,) = torch.autograd.grad(experts(x * x_scale, SPLITS, weights), weights, dy * dy_scale)
    with torch.autocast("cpu", torch.float16):
        y = experts(x * x_scale, SPLITS, weights)
    (found,) = torch.autograd.grad(y, weights, (dy * dy_scale).half())
    assert (found - expected).norm() < 3e-3 * expected.norm()


def test_a_second_derivative_for_the_router_is_refused():
    layer, x = MoELayer(32, 32, 4, 2, recipe="qat"), torch.randn(20, 32)
    (gradient,) = torch.autograd.grad(layer(x).square().sum(), layer.router.weight, create_graph=True)
    assert torch.equal(gradient, *torch.autograd.grad(layer(x).square().sum(), layer.router.weight))
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(gradient.square().sum(), layer.router.weight)
