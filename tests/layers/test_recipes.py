"""What a recipe can say beyond its six specs."""

import dataclasses

import pytest
import torch
from cases import assert_near, decode
from traffic import observe

import megafp4 as mf


def run(layer, x, dy, *args):
    x = x.detach().requires_grad_()
    y = layer(x, *args)
    return y, *torch.autograd.grad(y, (x, layer.weight), dy)


@pytest.mark.parametrize("overrides", [[], ["input.tensor_scale=row"]])
def test_qat_is_a_plain_linear_on_the_decoded_operands(device, overrides):
    recipe = mf.load_recipe("qat", overrides)
    assert recipe.input.scale_rule == "max"
    layer = mf.nn.Linear(48, 40, bias=False, recipe=recipe, device=device)
    x, dy = torch.randn(21, 48).to(device), torch.randn(21, 40).to(device)
    a, w, g = decode(mf.quantize(x, recipe.input)), decode(mf.quantize(layer.weight, recipe.weight)), dy.cpu().double()
    for found, expected in zip(run(layer, x, dy), (a @ w.T, g @ w, g.T @ a), strict=True):
        assert_near(found, expected)
    assert observe(lambda: layer(x)).saved_bytes < 0.3 * x.nbytes


@pytest.mark.parametrize("stepped", [False, True])
def test_backward_operands_can_be_made_from_the_forward_ones(stepped):
    nearest = [f"{operand}.rounding=nearest" for operand in ("gradient", "gradient_t")]
    recipe = mf.load_recipe("search", [*nearest, "backward_from=forward"])
    layer, splits = mf.nn.GroupedLinear(2, 48, 32, recipe=recipe), [5, 16]
    x, dy = torch.randn(21, 48), torch.randn(21, 32)
    twin = mf.nn.GroupedLinear(2, 48, 32, recipe=dataclasses.replace(recipe, input=None, weight=None))
    twin.weight.data = torch.stack([mf.quantize(matrix, recipe.weight).dequantize() for matrix in layer.weight])
    decoded_x = torch.cat([group.dequantize() for group in mf.split_quantize(x, splits, recipe.input)])
    expected = run(twin, decoded_x, dy, splits)
    for microbatch in range(2):
        with mf.step(0, microbatch) if stepped else torch.enable_grad():
            for ours, theirs in zip(run(layer, x, dy, splits), expected, strict=True):
                assert_near(ours, theirs)


def test_switching_to_high_precision():
    recipe = mf.load_recipe("search", ["high_precision_forward_from=5", "high_precision_from=8"])
    layer, x, dy = mf.nn.Linear(32, 16, bias=False, recipe=recipe), torch.randn(32, 32), torch.randn(32, 16)
    exact = (x @ layer.weight.T, dy @ layer.weight, dy.T @ x)

    def which_are_exact():
        return [torch.allclose(ours, theirs, atol=1e-5) for ours, theirs in zip(run(layer, x, dy), exact, strict=True)]

    for step, expected in ((4, [False] * 3), (5, [True, False, False]), (7, [True, False, False]), (8, [True] * 3)):
        with mf.step(step):
            assert which_are_exact() == expected
        assert which_are_exact() == expected


def test_choosing_layers():
    recipe = mf.load_recipe("search", ["include=[mlp]", "exclude=[layers.3]", "exclude_first=2", "exclude_last=3"])
    chosen = [
        (index, part)
        for index in range(8)
        for part in ("attention", "mlp")
        if recipe.for_layer(f"layers.{index}.{part}.fc", index, 8).enabled
    ]
    assert chosen == [(2, "mlp"), (4, "mlp")]
    with pytest.raises(ValueError, match="include pattern 'mlp' matches no layer"):
        recipe.check_patterns(["layers.3.attention"])
    with pytest.raises(ValueError, match="exclude_first must be a whole number"):
        mf.load_recipe("search", ["exclude_first=-1"])


def test_frozen_input_scales():
    layer, x = mf.nn.Linear(32, 16, bias=False, recipe="qat", name="fc"), torch.randn(8, 32)
    with mf.nn.record_input_amaxes(layer) as amaxes:
        layer(x * 3)
        layer(x)
    assert amaxes == {"fc": (x * 3).abs().max().item()}
    dynamic = layer(x)
    mf.nn.freeze_input_scales(layer, amaxes)
    weight = mf.quantize(layer.weight, layer.recipe.weight)
    for batch in (x, x[:1], x * 100):
        assert torch.equal(layer(batch), mf.gemm(mf.quantize(batch, layer.recipe.input, amax=amaxes["fc"]), weight))
    mf.nn.freeze_input_scales(layer, None)
    assert torch.equal(layer(x), dynamic)
    with pytest.raises(ValueError, match="positive value for fc"):
        mf.nn.freeze_input_scales(layer, {"other": 1.0})
