import pytest
import torch
from cases import block

import megafp4 as mf
from megafp4 import QuantSpec

RECIPE = mf.load_recipe("nvidia", ["gradient.rounding=nearest"])


def test_a_known_block():
    x = block(6, 0.1, -0.1, 0.2, -0.2)
    assert mf.tensor_stats(x, mf.quantize(x)) == pytest.approx({"underflows%": 25, "mse": 0.00625})


def test_padding_does_not_count_and_a_zero_scale_does():
    x = torch.tensor([[1e6] * 5, [1.0] * 5])
    assert mf.tensor_stats(x, mf.quantize(x)) == pytest.approx({"underflows%": 50, "mse": 0.5}, rel=0.02)


def test_a_rotated_operand_is_compared_with_the_rotated_input():
    x = torch.randn(128, 128)
    assert mf.tensor_stats(x, mf.quantize(x, QuantSpec(hadamard=True)))["mse"] == pytest.approx(9.06e-3, rel=0.05)


def test_rotated_padding_is_no_underflow():
    x = torch.tensor([[1e3]] + [[1e-9]] * 3)
    assert mf.tensor_stats(x, mf.quantize(x, QuantSpec(hadamard=True)))["underflows%"] == 75


def direct(parts, spec):
    x, decoded = torch.cat(parts), torch.cat([mf.quantize(part, spec).dequantize() for part in parts])
    return {
        "underflows%": 100 * ((decoded == 0) & (x != 0)).double().mean().item(),
        "mse": (decoded - x).square().mean().item(),
    }


def test_uneven_microbatches_merge_as_their_concatenation():
    layer = mf.nn.Linear(32, 16, recipe=RECIPE, name="fc")
    inputs = [(torch.randn(rows, 32) * (1 + rows)).requires_grad_() for rows in (3, 0, 50)]
    gradients = [torch.randn(len(x), 16) for x in inputs]
    with mf.stats.Collector(every=10) as collector:
        for step in (9, 10):
            assert collector.reduce() == {}
            for microbatch, (x, dy) in enumerate(zip(inputs, gradients, strict=True)):
                with mf.step(step, microbatch):
                    layer(x).backward(dy)
                    with collector.paused():
                        layer(x * 100)
    expected = {
        f"stats/fc/{tensor}/{name}": value
        for tensor, parts, spec in (
            ("activation", inputs, RECIPE.input),
            ("weight", [layer.weight], RECIPE.weight),
            ("gradient", gradients, RECIPE.gradient),
        )
        for name, value in direct(parts, spec).items()
    }
    assert collector.reduce() == pytest.approx(expected)


def test_experts_count_no_padding():
    layer, x = mf.nn.GroupedLinear(3, 32, 16, recipe=RECIPE, name="experts"), torch.randn(22, 32)
    with mf.stats.Collector() as collector:
        layer(x, [5, 0, 17])
    assert collector.reduce()["stats/experts/activation/mse"] == pytest.approx(
        direct(x.split([5, 17]), RECIPE.input)["mse"]
    )
