"""The error of each scale rule, and the bias of each rounding."""

import dataclasses
import math

import pytest
import torch
from cases import assert_same_bytes, awkward, block, decode

import megafp4 as mf
from megafp4 import QuantSpec

DRAWS = 2048
# Spelled out so that these tests need no PyYAML.
FAST_INPUT = QuantSpec("search4", "integer_mse", tensor_scale="pow2")
FAST_GRADIENT = QuantSpec(rounding="unbiased_fast", tensor_scale="pow2")


def test_search_reaches_its_error_on_gaussian_data():
    x = torch.randn(2048, 2048)
    assert (mf.quantize(x, QuantSpec("search")).dequantize() - x).square().mean() <= 6.65e-3


def test_four_candidates_come_near_it():
    x = torch.randn(2048, 2048)
    assert (mf.quantize(x, FAST_INPUT).dequantize() - x).square().mean() <= 6.85e-3


@pytest.mark.parametrize("amax", [1e-25, 0.7, 1536.0, 1537.0, 3e38])
def test_a_power_of_two_is_the_smallest_that_leaves_room(device, amax):
    scale = mf.quantize(block(amax).to(device), FAST_INPUT).tensor_scale.item()
    assert math.frexp(scale)[0] == 0.5 and 768 < amax / scale <= 1536


@pytest.mark.parametrize("options", [{}, {"error": "mae"}, {"fast_math": True}, {"scale_ceiling": 448}])
def test_no_block_is_worse_under_search_than_under_4over6(device, options):
    x = torch.cat([awkward(48, 256), torch.randn(16, 256)])
    search, four_over_six = (
        (decode(mf.quantize(x.to(device), QuantSpec(rule, **options))) - x).abs().view(-1, 16)
        for rule in ("search", "4over6")
    )
    power = 1 if "error" in options else 2
    # The kernels compare errors in float32, and this in float64.
    assert (search.pow(power).sum(1) <= four_over_six.pow(power).sum(1) * (1 + 1e-4) + 1e-12).all()
    assert search.pow(power).sum() < four_over_six.pow(power).sum()


def largest_bias(round_rows, dtype=torch.float32):
    """Over the elements of some hard blocks, the largest distance of the mean from the input, in standard errors."""
    row = torch.cat([block(6, 4.6), block(3.1, -0.2), block(1e-5, 3e-6), torch.randn(1, 48).clamp(-5, 5)], dim=1)
    row = row.to(dtype).float()
    decoded = round_rows(row.repeat(DRAWS, 1)).double()
    # An element that rarely rounds up may never do so here, and so show no spread: allow for a few such draws.
    largest = row.view(-1, 16).abs().amax(1).clamp(min=1e-4).repeat_interleave(16)
    standard_error = decoded.std(0) / DRAWS**0.5 + largest / 6 / DRAWS
    return ((decoded.mean(0) - row[0]).abs() / standard_error).max()


@pytest.mark.parametrize("rule", ["max", "4over6", "search"])
@pytest.mark.parametrize("tile", [(1, 16), (16, 16)])
def test_unbiased_rounding_has_no_bias(device, rule, tile):
    spec = QuantSpec(rule, rounding="unbiased", block=tile)
    assert largest_bias(lambda x: mf.quantize(x.to(device), spec).dequantize().cpu()) < 4.5


@pytest.mark.parametrize("options", [{}, {"tensor_scale": "tensor"}, {"rounding": "unbiased"}])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_fast_recipes_rounding_has_no_bias(device, options, dtype):
    spec = dataclasses.replace(FAST_GRADIENT, **options)
    assert largest_bias(lambda x: mf.quantize(x.to(device, dtype), spec).dequantize().cpu(), dtype) < 4.5


def test_nor_has_it_in_tiles():
    # A tile's rows share the noise of its scale, so each draw is a tile of its own.
    spec = dataclasses.replace(FAST_GRADIENT, block=(16, 16))
    assert largest_bias(lambda x: mf.quantize(x.repeat_interleave(16, dim=0), spec).dequantize()[::16]) < 4.5


@pytest.mark.parametrize("size", [2.0**-15, 2.0**-17, 2.0**-19])
def test_a_scale_that_is_rounded_again_keeps_its_mean(size):
    """These blocks decode exactly under their wide scale of 13/8 × size, so all error comes from narrowing it."""
    small = block(6, -3, 1.5) * 13 / 8 * size
    x = torch.cat([block(6), small], dim=1).repeat(8 * DRAWS, 1)

    def bias(rounding):
        decoded = (
            mf.quantize(x, QuantSpec(rounding=rounding, tensor_scale="pow2", scale_ceiling=256))
            .dequantize()[:, 16]
            .double()
        )
        return (decoded.mean() - small[0, 0]).abs() / (decoded.std() / len(x) ** 0.5 + small[0, 0] * 1e-4)

    assert bias("unbiased_fast") < 4.5 < bias("nearest")


def test_that_check_fails_biased_roundings():
    def best_of_two_draws(x):
        first, second = (
            mf.quantize(x, QuantSpec(rounding="unbiased"), seed=seed).dequantize().view(-1, 16) for seed in (0, 1)
        )
        errors = [(draw - x.view(-1, 16)).square().sum(1, keepdim=True) for draw in (first, second)]
        return torch.where(errors[0] <= errors[1], first, second).view(x.shape)

    assert largest_bias(best_of_two_draws) > 10
    assert largest_bias(lambda x: mf.quantize(x, QuantSpec(rounding="stochastic")).dequantize()) > 10


@pytest.mark.parametrize("rule", ["4over6", "search"])
def test_candidates_that_nearly_tie_are_decided_as_the_reference_does(native_device, rule):
    """The CPU kernels go by estimates of the errors where those are far enough apart."""
    spec, (low, high) = QuantSpec(rule), torch.randn(2, 1024, 16).clamp(-2, 2)
    low[:, 0] = high[:, 0] = torch.rand(1024) + 2

    def reference(x):
        with mf.use_backend("reference"):
            return mf.quantize(x, spec, amax=5.0)

    # Bisection ends on two neighbouring blocks that choose different scales.
    first_choice = reference(low).scales.float()
    for _ in range(26):
        middle = (low + high) / 2
        same = reference(middle).scales.float() == first_choice
        low, high = torch.where(same, middle, low), torch.where(same, high, middle)
    # One close call sends its whole vector to the exact errors, so each block fills a vector.
    x = torch.cat([low, high]).repeat(1, 16)
    assert_same_bytes(mf.quantize(x.to(native_device), spec, amax=5.0), reference(x))
