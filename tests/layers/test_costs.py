"""What a layer's step launches and allocates. Times are the benchmarks' business."""

import pytest
import torch
from cases import assert_near
from traffic import count_launches

import megafp4 as mf
from megafp4.backends import products


@pytest.mark.parametrize("experts", [None, 2, 40])
def test_a_microbatch_launches_seven_kernels_however_many_experts(experts):
    if experts:
        layer, splits = mf.nn.GroupedLinear(experts, 32, 32, recipe="4over6"), [[80 // experts] * experts]
    else:
        layer, splits = mf.nn.Linear(32, 32, bias=False, recipe="4over6"), []
    x, dy = torch.randn(80, 32, requires_grad=True), torch.randn(80, 32)

    def run():
        torch.autograd.grad(layer(x, *splits), (x, layer.weight), dy)

    with mf.step(0), mf.hold_weights(layer):
        run()
        ours, theirs = count_launches(run)
    assert (sorted(ours), theirs) == (["amax"] * 2 + ["encode"] * 2 + ["gemm"] * 3, [])
    with mf.step(0):  # the weight's amax, and each of its layouts in the pass that needs it
        assert len(count_launches(run)[0]) == 10


def test_the_fast_recipe_reads_each_tensor_once_even_where_its_amax_is_recorded():
    layer, x = mf.nn.Linear(32, 32, bias=False, recipe="fast"), torch.randn(80, 32, requires_grad=True)
    layer.core.input_scale.tracking = True
    with mf.step(0), mf.hold_weights(layer):
        ours, _ = count_launches(lambda: layer(x).sum().backward())
    assert sorted(ours) == ["encode"] * 2 + ["gemm"] * 3 + ["narrow_scales"] * 2
    assert layer.core.input_scale.largest == x.abs().max()


@pytest.mark.parametrize(
    "recipe", [("qat", []), ("4over6", ["input=null", "weight_t=null"]), ("4over6", ["weight=null", "gradient=null"])]
)
@pytest.mark.parametrize("splits", [None, [70, 0, 130]])
def test_an_operand_beside_a_high_precision_one_is_decoded_in_slabs(monkeypatch, recipe, splits):
    recipe = mf.load_recipe(*recipe)
    layer = mf.nn.GroupedLinear(3, 48, 80, recipe=recipe) if splits else mf.nn.Linear(48, 80, recipe=recipe)
    x, dy = torch.randn(200, 48, requires_grad=True), torch.randn(200, 80)

    decoded, dequantize = [], products.dequantize
    monkeypatch.setattr(products, "dequantize", lambda *args: decoded.append(dequantize(*args)) or decoded[-1])

    def run():
        decoded.clear()
        with mf.step(0):
            y = layer(x, splits) if splits else layer(x)
            return y, *torch.autograd.grad(y, (x, layer.weight), dy), max(map(torch.numel, decoded))

    *whole, largest = run()
    assert largest >= 48 * 80
    monkeypatch.setattr(products, "_SLAB_ELEMENTS", 32 * 48)
    *in_slabs, largest = run()
    assert 0 < largest <= 32 * 48
    for found, expected in zip(in_slabs, whole, strict=True):
        assert_near(found, expected)
